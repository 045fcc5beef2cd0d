// Streams, events, launches and capture.

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <map>
#include <thread>
#include <utility>

#include "fake.h"

namespace {

constexpr size_t kQueueDepth = 256;  // A launch beyond it blocks, as on a GPU.

// Never destroyed, since the device's thread runs until the process ends.
struct State {
  std::mutex mutex;
  std::condition_variable progress, has_task;
  std::deque<CUstream_st> streams;
  std::map<CUcontext, CUstream> legacy_streams;
  std::once_flag started;
  bool has_news = false;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

fake::VirtualTime* simulation = nullptr;
std::atomic<long> green_launches = 0;
std::atomic<long> resources = 0;
std::atomic<long> fills = 0;
std::atomic<size_t> filled = 0;
thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local CUstream per_thread_stream = nullptr;

void run_in_real_time() {
  constexpr std::chrono::microseconds kGatePoll(100);
  prctl(PR_SET_TIMERSLACK, 1000);
  // This thread is the GPU, which no signal handler can hold up.
  sigset_t sent;
  sigfillset(&sent);
  for (const int fault : {SIGBUS, SIGSEGV}) sigdelset(&sent, fault);
  pthread_sigmask(SIG_BLOCK, &sent, nullptr);
  while (true) {
    const fake::Nanos next = fake::run_streams();
    fake::Lock lock = fake::lock();
    const auto has_news = [] { return std::exchange(state().has_news, false); };
    const bool may_be_gated = std::ranges::any_of(state().streams, [](const CUstream_st& stream) {
      return !stream.tasks.empty() && !stream.front_ends;
    });
    const fake::Nanos longest = may_be_gated ? kGatePoll : fake::Nanos(std::chrono::hours(1));
    state().has_task.wait_for(lock, std::min(next - fake::now(), longest), has_news);
  }
}

void wait(fake::Lock& lock, const std::function<bool()>& is_ready) {
  if (!simulation) return state().progress.wait(lock, is_ready);
  while (!is_ready()) {
    lock.unlock();
    simulation->pass();
    lock.lock();
  }
}

// The lock is held.
CUstream make_stream(bool is_blocking, int priority) {
  if (!simulation) std::call_once(state().started, [] { std::thread(run_in_real_time).detach(); });
  fake::count_resource(1);
  return &state().streams.emplace_back(fake::current(), priority, is_blocking);
}

// The legacy stream and the blocking ones wait for each other.
void order_with_legacy(CUstream stream) {
  CUstream legacy = state().legacy_streams[stream->context];
  for (CUstream_st& other : state().streams) {
    const bool is_pair =
        (stream == legacy) != (&other == legacy) && other.context == stream->context;
    if (!is_pair || !other.is_blocking || !stream->is_blocking || other.tasks.empty()) continue;
    stream->tasks.push_back(
        {.is_ready = [&other, goal = other.issued] { return other.finished >= goal; }});
  }
}

// Says whether it has finished the stream's front task.
bool run_front(CUstream_st& stream, fake::Lock& lock) {
  if (stream.tasks.empty()) return false;
  const fake::Task& task = stream.tasks.front();
  if (!stream.front_ends) {
    if (task.is_ready && !task.is_ready()) return false;
    stream.front_ends =
        task.duration.count() > 0 ? fake::reserve_device(task.duration) : fake::now();
  }
  if (*stream.front_ends > fake::now()) return false;
  lock.unlock();
  if (task.action) task.action();
  if (task.ends_call) fake::count_unfinished(-1);
  lock.lock();
  stream.finished += task.ends_call;
  stream.front_ends.reset();
  stream.tasks.pop_front();
  state().progress.notify_all();
  return true;
}

CUresult wait_for_stream(CUstream given, bool blocks) {
  CUstream stream = fake::resolve(given);
  if (fake::breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  fake::Lock lock = fake::lock();
  if (stream->capture)
    return stream->capture_is_broken = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const uint64_t goal = stream->issued;
  if (blocks) wait(lock, [&] { return stream->finished >= goal; });
  return stream->finished >= goal ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // namespace

long fake_green_launches() { return green_launches.exchange(0); }

long fake_resources() { return resources; }
void fake::count_resource(long change) { resources += change; }

fake::Lock fake::lock() { return Lock(state().mutex); }

fake::Nanos fake::now() {
  return simulation ? simulation->now() : std::chrono::steady_clock::now().time_since_epoch();
}

fake::VirtualTime* fake::virtual_time() { return simulation; }

void fake::use_virtual_time(VirtualTime* time) {
  simulation = time;
  state().streams.clear();
  state().legacy_streams.clear();
}

fake::Nanos fake::run_streams() {
  Lock held = lock();
  Nanos next;
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    next = Nanos::max();
    for (size_t i = 0; i < state().streams.size(); ++i) {
      has_moved |= run_front(state().streams[i], held);
      next = std::min(next, state().streams[i].front_ends.value_or(next));
    }
  }
  return next;
}

CUstream fake::resolve(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return stream;
  const Lock held = lock();
  CUstream& made =
      stream == CU_STREAM_PER_THREAD ? per_thread_stream : state().legacy_streams[current()];
  return made ? made : made = make_stream(true, 0);
}

CUresult fake::enqueue(CUstream given, std::vector<CUgraphNode_st> nodes) {
  if (!current() && !given) return CUDA_ERROR_INVALID_CONTEXT;
  CUstream stream = resolve(given);
  Lock held = lock();
  if (CUgraph graph = stream->capture) {
    for (CUgraphNode_st& node : nodes) {
      CUgraphNode last = graph->nodes.empty() ? nullptr : &graph->nodes.back();
      CUgraphNode added = &graph->nodes.emplace_back(std::move(node));
      if (last) graph->edges.emplace_back(last, added);
      // What Sluice enqueues for itself has no place in the program's graph.
      stream->capture_is_broken |= added->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP ||
                                   added->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD;
    }
    return CUDA_SUCCESS;
  }
  wait(held, [&] { return stream->issued - stream->finished < kQueueDepth; });
  order_with_legacy(stream);
  for (CUgraphNode_st& node : nodes) stream->tasks.push_back(std::move(node.task));
  stream->tasks.push_back({.ends_call = true});
  count_unfinished(1);
  state().has_news = true;
  if (++stream->issued - stream->finished == 1) state().has_task.notify_one();
  return CUDA_SUCCESS;
}

void fake_enqueue(CUstream stream, fake::Task task) {
  fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_HOST, std::move(task)}});
}

void fake::synchronise(CUcontext context) {
  Lock held = lock();
  for (size_t i = 0; i < state().streams.size(); ++i) {
    const CUstream_st& stream = state().streams[i];
    const uint64_t goal = stream.issued;
    if (stream.context == context) wait(held, [&] { return stream.finished >= goal; });
  }
}

bool fake::breaks_capture() {
  if (thread_capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return false;
  const Lock held = lock();
  bool broke = false;
  for (CUstream_st& stream : state().streams) {
    if (stream.capture && stream.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      broke = stream.capture_is_broken = true;
    }
  }
  return broke;
}

CUgraphNode_st fake::kernel_node(const CUDA_KERNEL_NODE_PARAMS& launch) {
  const auto given = *static_cast<FakeKernelArguments*>(launch.kernelParams[0]);
  FakeKernelArguments seen = given;
  Nanos duration = std::chrono::microseconds(given.microseconds);
  if (launch.func && launch.func->module) {
    // The blocks must be one run of the whole grid.
    const long blocks = long{launch.gridDimX} * launch.gridDimY * launch.gridDimZ;
    seen.payload[15] = blocks;
    if (launch.func->module->is_copy) {
      const auto* range = static_cast<const uint32_t*>(launch.kernelParams[1]);
      const uint32_t *grid = range + 3, *first = range + 6;
      const bool is_run = (launch.gridDimY == 1 || launch.gridDimX == grid[0]) &&
                          (launch.gridDimZ == 1 || launch.gridDimY == grid[1]);
      seen.payload[14] = is_run ? first[0] + grid[0] * (first[1] + long{grid[1]} * first[2]) : -1;
      duration = duration * blocks / (long{grid[0]} * grid[1] * grid[2]);
    }
  }
  const auto run = [seen] {
    if (seen.body) seen.body(seen);
  };
  return {CU_GRAPH_NODE_TYPE_KERNEL, {run, duration}, launch, given};
}

fake::Task fake::wait_task(CUdeviceptr address, uint32_t value, unsigned flags) {
  return {.is_ready = [=] {
    const uint32_t word = *reinterpret_cast<std::atomic<uint32_t>*>(address);
    return flags == CU_STREAM_WAIT_VALUE_AND ? (word & value) != 0 : word >= value;
  }};
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  const fake::Lock lock = fake::lock();
  return *stream = make_stream(flags == CU_STREAM_DEFAULT, priority), CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx, unsigned, int priority) {
  const fake::Lock lock = fake::lock();
  (*stream = make_stream(false, priority))->is_green = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) { return fake::count_resource(-1), CUDA_SUCCESS; }
CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return *priority = stream->priority, CUDA_SUCCESS;
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, CUDA_SUCCESS;
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return *context = fake::resolve(stream)->context, CUDA_SUCCESS;
}
CUresult cuStreamQuery(CUstream stream) {
  FAKE_MAY_FAIL();
  return wait_for_stream(stream, false);
}
CUresult cuStreamSynchronize(CUstream stream) { return wait_for_stream(stream, true); }
CUresult cuCtxSynchronize() { return fake::synchronise(fake::current()), CUDA_SUCCESS; }

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  FAKE_MAY_FAIL();
  return fake::enqueue(stream,
                       {{CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, fake::wait_task(address, value, flags)}});
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  const auto write = [=] { *reinterpret_cast<std::atomic<uint32_t>*>(address) = value; };
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, {write}}});
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**) {
  if (x == 0) return CUDA_ERROR_INVALID_VALUE;
  green_launches += fake::resolve(stream)->is_green;
  return fake::enqueue(stream,
                       {fake::kernel_node({function, x, y, z, threads, 1, 1, 0, parameters})});
}

extern "C" CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned x, unsigned y, unsigned z,
                                        unsigned threads, unsigned, unsigned, unsigned,
                                        CUstream stream, void** parameters, void**) {
  return cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream ? stream : CU_STREAM_PER_THREAD,
                        parameters, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, 1, 1, 0, config->hStream, parameters, nullptr);
}

CUresult cuMemsetD8(CUdeviceptr, unsigned char, size_t) {
  return fake::enqueue(nullptr, {{CU_GRAPH_NODE_TYPE_MEMSET}});
}

// A nanosecond a byte.
CUresult cuMemsetD32Async(CUdeviceptr start, unsigned, size_t count, CUstream stream) {
  const auto note = [=] {
    fills = filled.exchange(start + 4 * count) == start && fills >= 0 ? fills + 1 : -1;
  };
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_MEMSET, {note, fake::Nanos(4 * count)}}});
}

long fake_fills(size_t bytes) { return filled.exchange(0) == bytes ? fills.exchange(0) : -1; }

CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream stream) {
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_MEMCPY}});
}

// As CUDA 13 and 12.8 declare it.
extern "C" CUresult cuMemcpyBatchAsync_v2(CUdeviceptr*, CUdeviceptr*, size_t*, size_t,
                                          CUmemcpyAttributes*, size_t*, size_t, CUstream stream) {
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_MEMCPY}});
}
#undef cuMemcpyBatchAsync
extern "C" CUresult cuMemcpyBatchAsync(CUdeviceptr*, CUdeviceptr*, size_t*, size_t,
                                       CUmemcpyAttributes*, size_t*, size_t, size_t*,
                                       CUstream stream) {
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_MEMCPY}});
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  FAKE_MAY_FAIL();
  static auto* const events = new std::deque<CUevent_st>;
  const fake::Lock lock = fake::lock();
  return *event = &events->emplace_back(), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  FAKE_MAY_FAIL();
  const auto recording = std::make_shared<std::optional<fake::Nanos>>();
  if (const fake::Lock lock = fake::lock(); true) event->last = recording;
  const auto complete = [recording] {
    const fake::Lock lock = fake::lock();
    *recording = fake::now();
  };
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_EVENT_RECORD, {complete}}});
}

CUresult cuEventQuery(CUevent event) {
  FAKE_MAY_FAIL();
  if (fake::breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const fake::Lock lock = fake::lock();
  return !event->last || *event->last ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const fake::Lock lock = fake::lock();
  *milliseconds = std::chrono::duration<float, std::milli>(**end->last - **start->last).count();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  const auto recording = (fake::lock(), event->last);
  const auto is_done = [recording] { return !recording || *recording; };
  return fake::enqueue(stream, {{CU_GRAPH_NODE_TYPE_WAIT_EVENT, {.is_ready = is_done}}});
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, thread_capture_mode), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const fake::Lock lock = fake::lock();
  stream->capture = new CUgraph_st;
  stream->capture_mode = mode;
  stream->capture_is_broken = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const fake::Lock lock = fake::lock();
  *graph = std::exchange(stream->capture, nullptr);
  return stream->capture_is_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream given, CUstreamCaptureStatus* status) {
  if (!fake::current()) return CUDA_ERROR_INVALID_CONTEXT;
  CUstream stream = fake::resolve(given);
  const fake::Lock lock = fake::lock();
  *status = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
