// How a client's work is made to wait: by gates in its streams, or else on the host.

#include "share/engine/client.h"
#include "support/log.h"

namespace sluice::share {
namespace {

// A held thread may own the GIL, or be the autograd thread that a higher client needs.
constexpr Nanos kLongestHold = 10ms;
constexpr size_t kMostHeldInFlight = 48;
constexpr int kMostHardwareQueues = 32;

}  // namespace

bool Client::is_held_on_host() const { return surroundings_.has_thread_clients || !gates_work_; }

CUdeviceptr Client::gate_address(const Context& context) {
  if (is_held_on_host()) return 0;
  if (const CUdeviceptr known = gate_address_) return known;

  const DriverScope scope(context.handle);
  Slot* page = gate_page_;
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  const CUresult pinned = SLUICE_CU(cuMemHostRegister, page, sizeof(Slot), kFlags);
  CUdeviceptr address = 0;
  if ((pinned != CUDA_SUCCESS && pinned != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) ||
      SLUICE_CU(cuMemHostGetDevicePointer, &address, &page->gate, 0U) != CUDA_SUCCESS) {
    if (gates_work_.exchange(false)) {
      log::warn(
          "the driver can't pin the state folder, which should be on tmpfs; "
          "launches are held on the host, which costs throughput");
    }
    return 0;
  }
  gate_context_ = context.handle;
  return gate_address_ = address;
}

// Truncating the state file takes the pinned page out of it. Gates that are already in a queue
// still wait on that page, and only the GPU can write to it now. New ones get a new page.
void Client::replace_gates() {
  const std::lock_guard polling(polling_);
  if (!gate_address_) return;
  log::warn("the state file was damaged while in use, and is being repaired");

  const DriverScope scope(gate_context_);
  // A new stream may land behind a gate in its hardware queue, but not all of these will.
  for (int queue = 0; queue < kMostHardwareQueues; ++queue) {
    CUstream stream = nullptr;
    SLUICE_CU_CHECK(cuStreamCreateWithPriority, &stream, unsigned{CU_STREAM_NON_BLOCKING}, 0);
    SLUICE_CU_CHECK(cuStreamWriteValue32, stream, gate_address_.load(), kAdmitAll, 0U);
  }
  gate_page_ = &seat_.roster().own_slot_elsewhere();
  gate_address_ = 0;
}

void Client::yield_before(Lane& lane, WorkClass work, std::optional<WorkClass> gate) {
  const CUdeviceptr word = gate_address(lane.context);
  if (!word) return hold_on_host(work);
  if (!gate) return;

  seat_.slot().gates.fetch_add(1, std::memory_order_relaxed);
  const CUresult result =
      SLUICE_CU(cuStreamWaitValue32, lane.stream, word, *gate, CU_STREAM_WAIT_VALUE_AND);
  if (result == CUDA_ERROR_NOT_SUPPORTED && gates_work_.exchange(false)) {
    log::warn("this driver has no stream gates; launches are held on the host");
  }
}

// With no gates, all that is issued will run, so little may be in flight.
void Client::hold_on_host(WorkClass work) {
  const Nanos allowance = seat_.has_higher() ? gate_interval() : kTurn / 4;
  for (const Nanos deadline = now() + kLongestHold; now() < deadline;) {
    if (!(seat_.slot().gate & work)) {
      std::this_thread::sleep_for(10us);
      continue;
    }
    if (const Lock lock(mutex_);
        activity_.in_flight() <= allowance && activity_.pending() <= kMostHeldInFlight) {
      return;
    }
    poll();
    std::this_thread::yield();
  }
}

}  // namespace sluice::share
