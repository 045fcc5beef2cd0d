// A CUDA program for the fake driver that does as it is told: one command a line on standard
// input, one answer a line on standard output.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>

#include "../fake/fake.h"
#include "buffers.h"
#include "convolve.h"
#include "multiply.h"
#include "ranks.h"
#include "sluice/share.h"

namespace {

using Words = std::istringstream;
using Clock = std::chrono::steady_clock;
using Launch = decltype(&cuLaunchKernel);

std::atomic<long> finished = 0;
std::atomic<long> tally = 0;
std::atomic<long> disorders = 0;
std::atomic<bool> looping = false;
std::atomic<int> loops = 0;

CUcontext context = nullptr;
Launch launch_function = cuLaunchKernel;
CUgraphExec exec = nullptr;
CUgraph graph = nullptr;
thread_local CUstream stream = nullptr;
thread_local unsigned blocks = 64;

// Each thread numbers its kernels, which must then run in that order.
struct Sequence {
  long issued = 0;
  std::atomic<long> done = 0;
};
thread_local Sequence* sequence = nullptr;

void count(const FakeKernelArguments& kernel) {
  auto* own = reinterpret_cast<Sequence*>(kernel.payload[0]);
  if (own && ++own->done != kernel.payload[1]) ++disorders;
  tally += kernel.payload[2];
  ++finished;
}

template <class T = long>
T next(Words& words) {
  T value{};
  words >> value;
  return value;
}

template <class Function>
Function* preloaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

CUresult launch(int microseconds, bool numbered = true, long weight = 0) {
  static auto& sequences = *new std::deque<Sequence>;  // Kernels may outlast `main`.
  static std::mutex mutex;
  if (const std::lock_guard lock(mutex); !sequence) sequence = &sequences.emplace_back();
  FakeKernelArguments kernel{microseconds, count, {0, 0, weight}};
  if (numbered)
    kernel.payload[0] = reinterpret_cast<long>(sequence), kernel.payload[1] = ++sequence->issued;

  thread_local int named = -1;
  thread_local CUfunction function = nullptr;
  if (std::exchange(named, microseconds) != microseconds) {
    cuModuleGetFunction(&function, nullptr, ("sleep_" + std::to_string(microseconds)).c_str());
  }
  void* parameters[] = {&kernel};
  return launch_function(function, blocks, 1, 1, 128, 1, 1, 0, stream, parameters, nullptr);
}

long launch_many(Words& words) {
  const int microseconds = next<int>(words);
  long result = 0;
  for (long left = next(words); left > 0; --left) result |= launch(microseconds);
  return result;
}

long choose_launch(Words& words) {
  const auto way = next<std::string>(words);
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* found = dlsym(driver, "cuLaunchKernel");
  if (way != "dlsym") {
    // As the CUDA runtime does: it asks the resolver for itself first.
    auto* resolve =
        reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, "cuGetProcAddress_v2"));
    resolve("cuGetProcAddress", reinterpret_cast<void**>(&resolve), CUDA_VERSION, 0, nullptr);
    const int flags = way == "per-thread" ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0;
    resolve("cuLaunchKernel", &found, CUDA_VERSION, flags, nullptr);
  }
  launch_function = reinterpret_cast<Launch>(found);
  return found == nullptr;
}

// Of kernels that each add `weight` to the tally.
CUresult capture(CUgraph* captured, int microseconds, long kernels, long weight) {
  CUstream before = stream;
  cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  for (long i = 0; i < kernels; ++i) {
    launch(microseconds, false, weight);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return cuStreamEndCapture(std::exchange(stream, before), captured);
}

long make_graph(Words& words) {
  const int microseconds = next<int>(words);
  const CUresult result = capture(&graph, microseconds, next(words), 1);
  return result ? result : cuGraphInstantiate(&exec, graph, 0);
}

long update_graph(Words& words) {
  CUgraph other = nullptr;
  capture(&other, 10, static_cast<long>(graph->nodes.size()), next(words));
  CUgraphExecUpdateResultInfo report{};
  const CUresult result = cuGraphExecUpdate(exec, other, &report);
  cuGraphDestroy(other);
  return result;
}

long update_first_node(Words& words) {
  FakeKernelArguments kernel{10, count, {0, 0, next(words)}};
  void* parameters[] = {&kernel};
  const CUDA_KERNEL_NODE_PARAMS node{.kernelParams = parameters};
  return cuGraphExecKernelNodeSetParams(exec, &graph->nodes.front(), &node);
}

long wait_across_streams(Words&) {
  CUstream other = nullptr;
  CUevent event = nullptr;
  cuStreamCreateWithPriority(&other, CU_STREAM_NON_BLOCKING, 0);
  cuEventCreate(&event, 0);
  launch(100);
  cuEventRecord(event, stream);
  cuStreamWaitEvent(stream = other, event, 0);
  return launch(100);
}

CUmemGenericAllocationHandle last_handle = 0;
CUdeviceptr last_mapping = 0;
std::atomic<uint32_t> word = 0;

CUresult allocate_in(const std::string& way, size_t bytes, CUdeviceptr& made) {
  const CUmemAllocationProp on_device{.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  if (way == "plain") return cuMemAlloc(&made, bytes);
  if (way == "pooled") return cuMemAllocAsync(&made, bytes, stream);
  if (way == "virtual") return cuMemCreate(&made, bytes, &on_device, 0);
  if (way == "mapped" || way == "handled")
    return buffers::map(made, bytes, last_handle, way == "mapped");
  if (CUarray array = nullptr; way == "array") {
    const CUDA_ARRAY_DESCRIPTOR sizes{bytes >> 10, 1024, CU_AD_FORMAT_UNSIGNED_INT8, 1};
    const CUresult result = cuArrayCreate(&array, &sizes);
    return made = reinterpret_cast<CUdeviceptr>(array), result;
  }
  const CUmemPoolProps place{.location = {way == "own-pool" ? CU_MEM_LOCATION_TYPE_DEVICE
                                                            : CU_MEM_LOCATION_TYPE_HOST_NUMA}};
  CUmemoryPool pool = nullptr;
  cuMemPoolCreate(&pool, &place);
  return cuMemAllocFromPoolAsync(&made, bytes, pool, stream);
}

// Gives the address or handle, or minus the error. Kernels count in a buffer that `is_used`.
long allocate(Words& words, bool is_used) {
  const auto way = next<std::string>(words);
  const size_t bytes = next<size_t>(words) << 20;
  CUdeviceptr made = 0;
  if (const CUresult failure = allocate_in(way, bytes, made)) return -failure;
  if (is_used) buffers::all[made] = {bytes};
  return static_cast<long>(made);
}

long map_handle(Words& words) {
  cuMemAddressReserve(&last_mapping, 4096, 0, 0, 0);
  return cuMemMap(last_mapping, 4096, 0, next(words), 0);
}

// Moves a buffer of one handle to a new address.
long remap(Words& words) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  auto buffer = buffers::all.extract(next(words));
  const size_t bytes = buffer.mapped().bytes;
  if (cuMemUnmap(buffer.key(), bytes) || cuMemAddressReserve(&buffer.key(), bytes, 0, 0, 0))
    return 1;
  const CUdeviceptr start = buffers::all.insert(std::move(buffer)).position->first;
  return cuMemMap(start, bytes, 0, last_handle, 0) || cuMemSetAccess(start, bytes, &access, 1);
}

long size_at(Words& words) {
  size_t bytes = 0;
  return cuMemGetAddressRange(nullptr, &bytes, next(words)) ? -1 : static_cast<long>(bytes >> 20);
}

long export_handle(Words&) {
  int file = -1;
  return cuMemExportToShareableHandle(&file, last_handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      0);
}

long share_buffer(Words& words) {
  const long start = next(words);
  return buffers::share(start, next<std::string>(words));
}

long device_memory(Words&) {
  size_t total = 0;
  return cuDeviceTotalMem(&total, 0) ? -1 : static_cast<long>(total >> 20);
}

long capture_allocation(Words& words) {
  CUstream own = nullptr;
  CUdeviceptr made = 0;
  cuStreamCreateWithPriority(&own, CU_STREAM_NON_BLOCKING, 0);
  cuStreamBeginCapture(own, CU_STREAM_CAPTURE_MODE_GLOBAL);
  cuMemAllocAsync(&made, next<size_t>(words) << 20, own);
  cuMemFreeAsync(made, own);
  cuStreamEndCapture(own, &graph);
  return cuGraphInstantiate(&exec, graph, 0);
}

long multiply(Words& words) {
  const auto layout = next<std::string>(words);
  const int m = next<int>(words), n = next<int>(words);
  matmul::Matrices matrices(layout, m, n, next<int>(words));
  return matrices.multiply(), matrices.checksum();
}

// With a bias, and with an attribute of the operation or of A's layout set to a value.
long multiply_lt(Words& words) {
  const auto owner = next<std::string>(words);
  const int attribute = next<int>(words);
  matmul::Matrices matrices("NN", 130, 250, 40);
  return matrices.multiply_lt(owner == "layout", attribute, next(words)), matrices.checksum();
}

// Gives the number of nodes. Later captures update the first one's executable, or give -1.
long capture_multiply(Words&) {
  static matmul::Matrices matrices("NN", 1000, 2100, 1);
  CUstream own = nullptr;
  cuStreamCreateWithPriority(&own, CU_STREAM_NON_BLOCKING, 0);
  cublasSetStream(nullptr, own);
  cuStreamBeginCapture(own, CU_STREAM_CAPTURE_MODE_GLOBAL);
  matrices.multiply();
  cublasSetStream(nullptr, nullptr);
  CUgraphExecUpdateResultInfo report{};
  if (cuStreamEndCapture(own, &graph) ||
      (exec ? cuGraphExecUpdate(exec, graph, &report) : cuGraphInstantiate(&exec, graph, 0)))
    return -1;
  return std::ssize(graph->nodes);
}

CUfunction loaded_kernel = nullptr;

// The module's image is gone as soon as it has been loaded.
long load_module(Words& words) {
  std::stringstream image;
  image << std::ifstream(next<std::string>(words)).rdbuf();
  CUmodule module = nullptr;
  cuModuleLoadData(&module, image.str().data());
  return cuModuleGetFunction(&loaded_kernel, module, "k");
}

// The last two run the graph that the one before them made, with the kernel of their own launch.
enum class Way : uint8_t { kStream, kGraph, kChild, kNewKernel, kNewChild };

// Runs the loaded kernel, and gives the number of slices. They must cover its grid in order.
long launch_grid(Words& words, Way way) {
  static std::atomic<long> next_block = 0, launches = 0;
  const auto visit = [](const FakeKernelArguments& kernel) {
    if (next_block.fetch_add(kernel.payload[15]) != kernel.payload[14]) ++disorders;
    if (kernel.payload[0] != launches) ++disorders;
    ++tally;
  };
  FakeKernelArguments kernel{next<int>(words), visit, {++launches}};
  const unsigned x = next<unsigned>(words), y = next<unsigned>(words), z = next<unsigned>(words);
  void* parameters[] = {&kernel};
  const CUDA_KERNEL_NODE_PARAMS launch{loaded_kernel, x, y, z, 128, 1, 1, 0, parameters};
  CUgraph alone = nullptr;
  CUgraphNode node = nullptr;
  cuGraphCreate(&alone, 0);
  cuGraphAddKernelNode(&node, alone, nullptr, 0, &launch);
  if (way == Way::kGraph) cuGraphClone(&graph, alone);
  if (way == Way::kChild)
    cuGraphCreate(&graph, 0), cuGraphAddChildGraphNode(&node, graph, nullptr, 0, alone);
  if (way == Way::kGraph || way == Way::kChild) cuGraphInstantiate(&exec, graph, 0);
  if (way == Way::kNewKernel) cuGraphExecKernelNodeSetParams(exec, &graph->nodes.front(), &launch);
  if (way == Way::kNewChild) cuGraphExecChildGraphNodeSetParams(exec, &graph->nodes.front(), alone);
  cuGraphDestroy(alone);

  if (way == Way::kStream) {
    cuLaunchKernel(loaded_kernel, x, y, z, 128, 1, 1, 0, nullptr, parameters, nullptr);
  } else {
    cuGraphLaunch(exec, nullptr);
  }
  cuCtxSynchronize();
  if (next_block.exchange(0) != long{x} * y * z) ++disorders;
  return tally.exchange(0);
}

long fill(Words& words) {
  const auto count = next<size_t>(words);
  cuMemsetD32Async(0, 7, count, stream);
  cuCtxSynchronize();
  const long fills = fake_fills(4 * count);
  return disorders += fills < 0, fills;
}

// Makes, uses and destroys a green context, with its last kernels unfinished.
long use_green_context(Words&) {
  CUgreenCtx green = nullptr;
  CUcontext handle = nullptr;
  cuGreenCtxCreate(&green, nullptr, 0, 0);
  cuCtxFromGreenCtx(&handle, green);
  cuCtxSetCurrent(handle);
  for (int i = 0; i < 3; ++i) launch(5000, false);
  cuCtxSetCurrent(context);
  return cuGreenCtxDestroy(green);
}

// As a crash reporter does, or with no handler as a program that leaves signals to one thread.
long take_over_bus_errors(Words& words) {
  sigset_t all;
  sigfillset(&all);
  if (next<std::string>(words) == "block") return pthread_sigmask(SIG_BLOCK, &all, nullptr);
  return std::signal(SIGBUS, [](int) { std::_Exit(3); }) != SIG_DFL;
}

// The child stays for a minute.
long fork_child(Words&) {
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(sleep(60)));
  return child;
}

// As Python does after Ctrl-C.
long handle_interrupts(Words&) {
  std::signal(SIGINT, [](int) {
    std::signal(SIGINT, SIG_DFL);
    std::thread([] { kill(getpid(), SIGINT); }).detach();
  });
  return 0;
}

// As crash reporters do: once, and then the signal is raised again.
long report_crashes(Words&) {
  struct sigaction action{};
  action.sa_handler = [](int signal) { raise(signal); };
  action.sa_flags = SA_RESETHAND;
  return sigaction(SIGBUS, &action, nullptr);
}

long run_line(const std::string& line);

// Repeats commands, separated by semicolons, on a thread of its own. Those before a "|" run once.
long start_loop(Words& words) {
  std::string script;
  std::getline(words, script);
  looping = true;
  ++loops;
  std::thread([script] {
    cuCtxSetCurrent(context);
    const size_t bar = script.find('|');
    if (bar != script.npos) run_line(script.substr(0, bar));
    while (looping) run_line(script.substr(bar + 1));
    --loops;
  }).detach();
  return 0;
}

long stop_loops(Words&) {
  looping = false;
  while (loops > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return cuCtxSynchronize();
}

long use_device(long device) {
  cuDevicePrimaryCtxRetain(&context, static_cast<int>(device));
  return cuCtxSetCurrent(context);
}

long memory_info(bool total) {
  size_t sizes[2];
  cuMemGetInfo(&sizes[0], &sizes[1]);
  return static_cast<long>(sizes[total] >> 20);
}

long own_stream_priority(Words&) {
  int priority = 1;
  auto* own =
      static_cast<CUstream>(preloaded<decltype(sluice_client_stream)>("sluice_client_stream")());
  if (own) cuStreamGetPriority(own, &priority);
  return priority;
}

long microseconds_taken(Words& words) {
  std::string script;
  std::getline(words, script, '\0');
  for (char& letter : script) letter = letter == ',' ? ';' : letter;
  const auto start = Clock::now();
  run_line(script);
  return std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start).count();
}

using Action = long (*)(Words&);

const std::map<std::string, Action> kCommands = {
    {"launch", launch_many},
    {"via", choose_launch},
    {"blocks", [](Words& w) -> long { return blocks = next<unsigned>(w); }},
    {"device", [](Words& w) { return use_device(next(w)); }},
    {"reset", [](Words&) { return cuDevicePrimaryCtxReset(0) + use_device(0); }},
    {"stream",
     [](Words&) -> long { return cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0); }},
    {"destroy-stream",
     [](Words&) -> long { return cuStreamDestroy(std::exchange(stream, nullptr)); }},
    {"cross", wait_across_streams},
    {"copy",
     [](Words&) -> long {
       return cuMemcpyDtoDAsync(0, 0, 1 << 20, stream) | cuMemsetD8(0, 0, 64);
     }},
    {"sync", [](Words&) -> long { return cuCtxSynchronize(); }},
    {"sync-stream", [](Words&) -> long { return cuStreamSynchronize(stream); }},
    {"sleep", [](Words& w) -> long { return usleep(next<unsigned>(w)); }},
    {"time", microseconds_taken},
    {"finished", [](Words&) -> long { return finished; }},
    {"unfinished", [](Words&) -> long { return sequence->issued - sequence->done; }},
    {"disorders", [](Words&) -> long { return disorders; }},
    {"confined", [](Words&) -> long { return fake_green_launches(); }},
    {"tally", [](Words&) -> long { return tally.exchange(0); }},
    {"loop", start_loop},
    {"stop", stop_loops},
    {"graph", make_graph},
    {"replay", [](Words&) -> long { return cuGraphLaunch(exec, stream); }},
    {"update-graph", update_graph},
    {"update-node", update_first_node},
    {"allocate", [](Words& w) { return allocate(w, false); }},
    {"buffer", [](Words& w) { return allocate(w, true); }},
    {"touch", [](Words& w) -> long { return buffers::touch(next<int>(w), stream); }},
    {"wrong", [](Words&) -> long { return buffers::wrong; }},
    {"faults", [](Words&) { return fake_faults(); }},
    {"remap", remap},
    {"wait-for-word",
     [](Words&) -> long {
       return cuStreamWaitValue32(stream, reinterpret_cast<CUdeviceptr>(&word), 1, 0);
     }},
    {"write-word", [](Words&) -> long { return word = 1, cuMemsetD8(0, 0, 64); }},
    {"size-at", size_at},
    {"export", export_handle},
    {"share", share_buffer},
    {"read-shared", [](Words& w) { return buffers::read_shared(next<std::string>(w)); }},
    {"graph-allocate", capture_allocation},
    {"begin-capture",
     [](Words&) -> long { return cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL); }},
    {"end-capture", [](Words&) -> long { return cuStreamEndCapture(stream, &graph); }},
    {"destroy-array",
     [](Words& w) -> long { return cuArrayDestroy(reinterpret_cast<CUarray>(next(w))); }},
    {"device-memory", device_memory},
    {"free", [](Words& w) -> long { return cuMemFree(next(w)); }},
    {"free-async", [](Words& w) -> long { return cuMemFreeAsync(next(w), stream); }},
    {"release", [](Words& w) -> long { return cuMemRelease(next(w)); }},
    {"map", map_handle},
    {"unmap", [](Words&) -> long { return cuMemUnmap(last_mapping, 4096); }},
    {"free-memory", [](Words&) { return memory_info(false); }},
    {"total-memory", [](Words&) { return memory_info(true); }},
    {"multiply", multiply},
    {"multiply-lt", multiply_lt},
    {"multiply-wrongly", [](Words&) { return matmul::multiply_wrongly(); }},
    {"capture-multiply", capture_multiply},
    {"convolve-with", [](Words& w) { return convolution::run(24, 8, false, next<int>(w)); }},
    {"load", load_module},
    {"grid", [](Words& w) { return launch_grid(w, Way::kStream); }},
    {"grid-graph", [](Words& w) { return launch_grid(w, Way::kGraph); }},
    {"grid-child", [](Words& w) { return launch_grid(w, Way::kChild); }},
    {"grid-new-kernel", [](Words& w) { return launch_grid(w, Way::kNewKernel); }},
    {"grid-new-child", [](Words& w) { return launch_grid(w, Way::kNewChild); }},
    {"fill", fill},
    {"green", use_green_context},
    {"resources", [](Words&) { return fake_resources(); }},
    {"bus-errors", take_over_bus_errors},
    {"abort", [](Words&) -> long { std::abort(); }},
    {"raise", [](Words& w) -> long { return raise(next<int>(w)); }},
    {"convolve",
     [](Words& w) {
       const long images = next(w);
       return convolution::run(images, next(w));
     }},
    {"convolve-overridden", [](Words&) { return convolution::run(24, 8, true); }},
    {"all-reduce", [](Words& w) { return ranks::all_reduce(next(w), stream); }},
    {"broadcast", [](Words& w) { return ranks::broadcast(next(w), stream); }},
    {"join", ranks::join},
    {"join-all", ranks::join_all},
    {"split", ranks::split},
    {"abort-ranks", ranks::abort},
    {"group", [](Words&) -> long { return ncclGroupStart(); }},
    {"end-group", [](Words&) -> long { return ncclGroupEnd(); }},
    {"spinning", [](Words&) { return fake_spinning_collectives(); }},
    {"collectives", [](Words&) { return fake_finished_collectives(); }},
    {"fork", fork_child},
    {"report-crashes", report_crashes},
    {"handle-interrupts", handle_interrupts},
    {"client",
     [](Words& w) -> long {
       return preloaded<decltype(sluice_client_begin)>("sluice_client_begin")(next<int>(w),
                                                                              "thread");
     }},
    {"end-client",
     [](Words&) -> long { return preloaded<decltype(sluice_client_end)>("sluice_client_end")(); }},
    {"stream-priority", own_stream_priority},
    {"declare",
     [](Words& w) -> long {
       return preloaded<decltype(sluice_declare_cost)>("sluice_declare_cost")(next<double>(w),
                                                                              1000),
              0;
     }},
    {"shortest-slice-time",
     [](Words&) -> long {
       return std::lround(1e6 * preloaded<decltype(sluice_shortest_slice_seconds)>(
                                    "sluice_shortest_slice_seconds")());
     }},
    {"slice-time",
     [](Words&) -> long {
       return std::lround(
           1e6 * preloaded<decltype(sluice_slice_seconds)>("sluice_slice_seconds")(stream));
     }},
};

// Gives the last command's answer.
long run_line(const std::string& line) {
  long answer = 0;
  Words commands(line);
  for (std::string command;
       std::getline(commands, command, line.starts_with("loop") ? '\n' : ';');) {
    Words words(command);
    answer = kCommands.at(next<std::string>(words))(words);
  }
  return answer;
}

}  // namespace

int main() {
  usleep(1);  // ThreadSanitizer can lose a signal that arrives during a thread's first sleep.
  cuInit(0);
  use_device(0);
  for (std::string line; std::getline(std::cin, line);)
    std::cout << run_line(line) << '\n' << std::flush;
  looping = false;
  while (loops > 0) usleep(1000);
}
