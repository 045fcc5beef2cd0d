#pragma once

#include <cuda.h>

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

// A libcuda.so.1 with no GPU behind it, in which a kernel only takes time. That is real time, and a
// thread runs the streams, unless a test links the driver and gives it a virtual clock.
//
// FAKE_CUDA_COUNT    how many devices there are, up to 8; by default 2
// FAKE_CUDA_DEVICE   a file: processes that name the same one take turns on the device
// FAKE_CUDA_FAIL     NAME=CODE,...: those functions fail
// FAKE_CUDA_NEWER    a function for which cuGetProcAddress gives an unknown version
// FAKE_CUDA_MPS      a file: freeing waits for all processes' work, and an unclean end shows
// FAKE_CUDA_MEMORY   a file: processes that name the same one share one total of memory
// FAKE_CUDA_TOTAL    that total in MiB, of which a context takes one; by default 16 GiB, and none
// FAKE_CUDA_FLAKY    a seed: one in 16 of the calls that move memory fails
// FAKE_CUDA_NAME     what the devices are called

// A kernel's one parameter.
struct FakeKernelArguments {
  int microseconds;
  void (*body)(const FakeKernelArguments&);  // Runs as the kernel ends. May be null.
  long payload[16];  // For a kernel of a loaded module, the driver sets the last two to its range.
};

// Since it was last asked.
extern "C" [[gnu::visibility("default")]] long fake_green_launches();
// The fills since it was last asked, or -1 if they were not one run of that many bytes from 0.
extern "C" [[gnu::visibility("default")]] long fake_fills(size_t bytes);
// The failures that FAKE_CUDA_FLAKY has caused.
extern "C" [[gnu::visibility("default")]] long fake_faults();
// The streams that have not been destroyed, and the pages that are pinned.
extern "C" [[gnu::visibility("default")]] long fake_resources();

namespace fake {

using Nanos = std::chrono::nanoseconds;

// What a stream does: it waits until `is_ready`, occupies the device, and then acts.
struct Task {
  std::function<void()> action;
  Nanos duration{};
  std::function<bool()> is_ready;
  bool ends_call = false;  // A graph's launch is many tasks.
};

}  // namespace fake

// For what a fake library's kernel does beyond taking time.
extern "C" [[gnu::visibility("default")]] void fake_enqueue(CUstream stream, fake::Task task);

struct CUctx_st {
  int device;
  int references = 0;
  bool is_destroyed = false;  // To use it then ends the process, as it may with the real driver.
};

struct CUmod_st {
  bool is_copy;  // Any module but the first is taken for one of Sluice's rewritten copies.
};

struct CUfunc_st {
  std::string name;
  CUmodule module = nullptr;
};

struct CUevent_st {
  std::shared_ptr<std::optional<fake::Nanos>> last;  // When its last recording completed.
};

struct CUgraphNode_st {
  CUgraphNodeType type;
  fake::Task task;
  CUDA_KERNEL_NODE_PARAMS kernel{};
  FakeKernelArguments arguments{};
  std::array<void*, 1> parameters{};
  CUdeviceptr address = 0;  // Of an allocation or a free.
  size_t bytes = 0;
  CUgraphNode origin = nullptr;  // In a clone or an executable.
  std::shared_ptr<CUgraph_st> child;
  CUgraphNode parent = nullptr;  // In an executable: the node whose child it comes from.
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
  std::deque<fake::Task> tasks;
  std::optional<fake::Nanos> front_ends;  // Once the front task has started.
  uint64_t issued = 0;                    // Calls.
  uint64_t finished = 0;

  CUgraph capture = nullptr;
  CUstreamCaptureMode capture_mode{};
  bool capture_is_broken = false;
};

namespace fake {

struct VirtualTime {
  std::function<Nanos()> now;
  std::function<void()> pass;  // To the next event. It calls `run_streams`.
  bool is_under_mps = false;
  const char* failures = nullptr;    // As in FAKE_CUDA_FAIL.
  Nanos device_busy_until{};         // All contexts take turns on it.
  std::map<std::string, int> calls;  // Of the functions that may be made to fail.
};

// Null goes back to real time. Either way, all streams are forgotten.
void use_virtual_time(VirtualTime* time);
VirtualTime* virtual_time();
// Does all that is due, and gives the time at which the next kernel ends.
Nanos run_streams();

using Lock = std::unique_lock<std::mutex>;

// One lock guards everything in a process.
Lock lock();
Nanos now();

CUresult injected_failure(const char* function);
CUcontext current();
CUstream resolve(CUstream stream);
void count_resource(long change);
// Takes memory for the process's context, once. False if there is none.
bool charge_context();

// Queues the nodes' tasks as one call, or adds the nodes to the stream's capture.
CUresult enqueue(CUstream stream, std::vector<CUgraphNode_st> nodes);
void synchronise(CUcontext context);
// A call that isn't allowed during a global-mode capture: it breaks the capture and fails.
bool breaks_capture();

CUgraphNode_st kernel_node(const CUDA_KERNEL_NODE_PARAMS& launch);
Task wait_task(CUdeviceptr address, uint32_t value, unsigned flags);
// When a kernel that is ready now will end.
Nanos reserve_device(Nanos duration);

// Counts this process's unfinished calls where other processes can see them.
void count_unfinished(int change);
void wait_for_all_processes();

// For the fake libraries, which launch through the driver's exports.
void launch(const char* name, unsigned x, unsigned z, CUstream stream,
            FakeKernelArguments arguments);

}  // namespace fake

#define FAKE_MAY_FAIL() \
  if (const CUresult injected = fake::injected_failure(__func__)) return injected
