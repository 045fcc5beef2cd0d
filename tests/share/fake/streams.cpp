// Streams, events, launches and capture.

#include <sys/prctl.h>

#include <atomic>
#include <map>
#include <thread>
#include <utility>

#include "fake.h"

namespace {

constexpr size_t kQueueDepth = 256;  // A launch beyond it blocks, as on a GPU.

// Never destroyed, since stream threads run until the process ends.
struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::deque<CUstream_st> streams;
  std::map<CUcontext, CUstream> legacy_streams;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

std::atomic<long> green_launches = 0;
thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local CUstream per_thread_stream = nullptr;

void serve(CUstream stream) {
  prctl(PR_SET_TIMERSLACK, 1000);
  fake::Lock lock = fake::lock();
  while (true) {
    stream->has_task.wait(lock, [&] { return !stream->tasks.empty(); });
    const std::function<void()> task = std::move(stream->tasks.front());
    lock.unlock();
    task();
    fake::count_unfinished(-1);
    lock.lock();
    stream->tasks.pop_front();
    ++stream->finished;
    state().progress.notify_all();
  }
}

// The lock is held.
CUstream make_stream(bool is_blocking, int priority) {
  CUstream stream = &state().streams.emplace_back();
  stream->context = fake::current();
  stream->is_blocking = is_blocking;
  stream->priority = priority;
  std::thread(serve, stream).detach();
  return stream;
}

void push(CUstream stream, std::function<void()> task) {
  fake::count_unfinished(1);
  stream->tasks.push_back(std::move(task));
  ++stream->issued;
  stream->has_task.notify_one();
}

// The legacy stream and the blocking ones wait for each other.
void order_with_legacy(CUstream stream) {
  CUstream legacy = state().legacy_streams[stream->context];
  for (CUstream_st& other : state().streams) {
    const bool is_pair =
        (stream == legacy) != (&other == legacy) && other.context == stream->context;
    if (!is_pair || !other.is_blocking || !stream->is_blocking || other.tasks.empty()) continue;
    push(stream, [&other, goal = other.issued] {
      fake::Lock lock = fake::lock();
      fake::wait(lock, [&] { return other.finished >= goal; });
    });
  }
}

CUresult wait_for_stream(CUstream given, bool blocks) {
  CUstream stream = fake::resolve(given);
  if (fake::breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  fake::Lock lock = fake::lock();
  if (stream->capture)
    return stream->capture_is_broken = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const uint64_t goal = stream->issued;
  if (blocks) fake::wait(lock, [&] { return stream->finished >= goal; });
  return stream->finished >= goal ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

}  // namespace

long fake_green_launches() { return green_launches.exchange(0); }

fake::Lock fake::lock() { return Lock(state().mutex); }

void fake::wait(Lock& lock, const std::function<bool()>& is_ready) {
  state().progress.wait(lock, is_ready);
}

CUstream fake::resolve(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return stream;
  const Lock held = lock();
  CUstream& made =
      stream == CU_STREAM_PER_THREAD ? per_thread_stream : state().legacy_streams[current()];
  return made ? made : made = make_stream(true, 0);
}

CUresult fake::enqueue(CUstream given, CUgraphNode_st node) {
  if (!current() && !given) return CUDA_ERROR_INVALID_CONTEXT;
  CUstream stream = resolve(given);
  Lock held = lock();
  if (CUgraph graph = stream->capture) {
    CUgraphNode last = graph->nodes.empty() ? nullptr : &graph->nodes.back();
    CUgraphNode added = &graph->nodes.emplace_back(std::move(node));
    if (last) graph->edges.emplace_back(last, added);
    // What Sluice enqueues for itself has no place in the program's graph.
    if (added->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP ||
        added->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD) {
      stream->capture_is_broken = true;
    }
    return CUDA_SUCCESS;
  }
  wait(held, [&] { return stream->tasks.size() < kQueueDepth; });
  order_with_legacy(stream);
  push(stream, std::move(node.task));
  return CUDA_SUCCESS;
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

std::function<void()> fake::kernel_task(void** parameters) {
  return [arguments = *static_cast<FakeKernelArguments*>(parameters[0])] {
    if (arguments.microseconds > 0) occupy_device(arguments.microseconds);
    if (arguments.body) arguments.body(arguments);
  };
}

std::function<void()> fake::wait_task(CUdeviceptr address, uint32_t value, unsigned flags) {
  return [=] {
    const auto& word = *reinterpret_cast<std::atomic<uint32_t>*>(address);
    while (flags == CU_STREAM_WAIT_VALUE_AND ? !(word & value) : word < value) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  };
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

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return *priority = stream->priority, CUDA_SUCCESS;
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, CUDA_SUCCESS;
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return *context = fake::resolve(stream)->context, CUDA_SUCCESS;
}
CUresult cuStreamQuery(CUstream stream) { return wait_for_stream(stream, false); }
CUresult cuStreamSynchronize(CUstream stream) { return wait_for_stream(stream, true); }
CUresult cuCtxSynchronize() { return fake::synchronise(fake::current()), CUDA_SUCCESS; }

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  FAKE_MAY_FAIL();
  return fake::enqueue(stream,
                       {CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, fake::wait_task(address, value, flags)});
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  const auto write = [=] { *reinterpret_cast<std::atomic<uint32_t>*>(address) = value; };
  return fake::enqueue(stream, {CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, write});
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**) {
  if (x == 0) return CUDA_ERROR_INVALID_VALUE;
  green_launches += fake::resolve(stream)->is_green;
  return fake::enqueue(stream, {CU_GRAPH_NODE_TYPE_KERNEL,
                                fake::kernel_task(parameters),
                                {function, x, y, z, threads, 1, 1}});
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
  return fake::enqueue(nullptr, {CU_GRAPH_NODE_TYPE_MEMSET, [] {}});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream stream) {
  return fake::enqueue(stream, {CU_GRAPH_NODE_TYPE_MEMCPY, [] {}});
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  FAKE_MAY_FAIL();
  static auto* const events = new std::deque<CUevent_st>;
  const fake::Lock lock = fake::lock();
  return *event = &events->emplace_back(), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto recording = std::make_shared<CUevent_st::Recording>();
  if (const fake::Lock lock = fake::lock(); true) event->last = recording;
  return fake::enqueue(stream, {CU_GRAPH_NODE_TYPE_EVENT_RECORD, [recording] {
                                  const fake::Lock lock = fake::lock();
                                  *recording = {true, std::chrono::steady_clock::now()};
                                }});
}

CUresult cuEventQuery(CUevent event) {
  FAKE_MAY_FAIL();
  if (fake::breaks_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const fake::Lock lock = fake::lock();
  return !event->last || event->last->is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const fake::Lock lock = fake::lock();
  *milliseconds =
      std::chrono::duration<float, std::milli>(end->last->time - start->last->time).count();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  const auto recording = (fake::lock(), event->last);
  return fake::enqueue(stream, {CU_GRAPH_NODE_TYPE_WAIT_EVENT, [recording] {
                                  fake::Lock lock = fake::lock();
                                  fake::wait(lock,
                                             [&] { return !recording || recording->is_done; });
                                }});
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
