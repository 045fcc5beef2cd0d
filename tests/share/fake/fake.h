#pragma once

#include <cuda.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

// A libcuda.so.1 with no GPU behind it. Each stream is a thread, and a kernel is a sleep.
//
// FAKE_CUDA_DEVICE   a file: processes that name the same one take turns on the device
// FAKE_CUDA_FAIL     NAME=CODE,...: those functions fail
// FAKE_CUDA_NEWER    a function for which cuGetProcAddress gives an unknown version
// FAKE_CUDA_MPS      a file: freeing waits for all processes' work, and an unclean end shows

// A kernel's one parameter.
struct FakeKernelArguments {
  int microseconds;
  void (*body)(const FakeKernelArguments&);  // Runs as the kernel ends. May be null.
  long payload[16];
};

// Since it was last asked.
extern "C" [[gnu::visibility("default")]] long fake_green_launches();

struct CUctx_st {
  int device;
  int references = 0;
};

struct CUfunc_st {
  std::string name;
};

struct CUevent_st {
  struct Recording {
    bool is_done = false;
    std::chrono::steady_clock::time_point time;
  };
  std::shared_ptr<Recording> last;
};

struct CUgraphNode_st {
  CUgraphNodeType type;
  std::function<void()> task;
  CUDA_KERNEL_NODE_PARAMS kernel{};
  CUgraphNode origin = nullptr;  // In a clone or an executable.
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::pair<CUgraphNode, CUgraphNode>> edges;
};

struct CUstream_st {
  CUcontext context;
  int priority = 0;
  bool is_blocking = true;
  bool is_green = false;
  std::deque<std::function<void()>> tasks;  // The front one is running.
  uint64_t issued = 0;
  uint64_t finished = 0;
  std::condition_variable has_task;

  CUgraph capture = nullptr;
  CUstreamCaptureMode capture_mode{};
  bool capture_is_broken = false;
};

namespace fake {

using Lock = std::unique_lock<std::mutex>;

// One lock guards everything in a process.
Lock lock();
// Until `is_ready`, which is asked whenever a task ends.
void wait(Lock& lock, const std::function<bool()>& is_ready);

CUresult injected_failure(const char* function);
CUcontext current();
CUstream resolve(CUstream stream);

// Queues the node's task, or adds the node to the stream's capture.
CUresult enqueue(CUstream stream, CUgraphNode_st node);
void synchronise(CUcontext context);
// A call that isn't allowed during a global-mode capture: it breaks the capture and fails.
bool breaks_capture();

std::function<void()> kernel_task(void** parameters);
std::function<void()> wait_task(CUdeviceptr address, uint32_t value, unsigned flags);
void occupy_device(int microseconds);

// Counts this process's unfinished tasks where other processes can see them.
void count_unfinished(int change);
void wait_for_all_processes();

// For the fake libraries, which launch through the driver's exports.
void launch(const char* name, unsigned x, unsigned z, CUstream stream,
            FakeKernelArguments arguments);

}  // namespace fake

#define FAKE_MAY_FAIL() \
  if (const CUresult injected = fake::injected_failure(__func__)) return injected
