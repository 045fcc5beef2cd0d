// What a client does on the program's own thread, around each operation.

#include <algorithm>

#include "share/engine/client.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr Nanos kMarkerInterval = 2ms;
constexpr Nanos kLeastWeight = 15us;  // So that tiny and unknown operations bring markers too.
// A held thread may own the GIL, or be the autograd thread that a higher client needs.
constexpr Nanos kLongestHold = 10ms;
constexpr int kLenientSpacing = 10;  // While nobody is in a hurry to stop us.
constexpr size_t kMostHeldInFlight = 48;

}  // namespace

Ticket Client::begin(Lane& lane, const Work& work, const Caller* caller) {
  Ticket ticket{.lane = &lane};
  const bool may_wait = may_be_held();

  Lock lock(mutex_);
  const Nanos time = now();
  ticket.made_busy = activity_.begin(time);
  if (ticket.made_busy) seat_.set_busy(true, time);

  Profile& profile = find_profile(lock, work, caller);
  const Demand demand = profile.demand;
  ticket.record = {.profile = &profile, .predicted = demand.duration};
  // Beside a job, timings would absorb the very slowdown that they are there to reveal.
  const bool crowded = holds_others() && activity_.feedback().latitude() >= Latitude::kBrief;
  const bool timed =
      (profile.wants_timing() && !(crowded && profile.is_settled())) || surroundings_.trace;

  const Nanos marker_interval =
      may_wait && is_held_on_host() ? settings_.gate_interval / 2 : kMarkerInterval;
  lane.since_marker += std::max(demand.duration, kLeastWeight);
  ticket.needs_marker = timed || lane.is_per_thread() || lane.since_marker >= marker_interval;
  if (ticket.needs_marker) lane.since_marker = 0ns;

  // Other ranks may be waiting inside a collective, so it never waits here.
  if (may_wait && !work.gates_itself && profile.kind != Kind::kCollective) {
    const auto thread = std::this_thread::get_id();
    if (lane.is_per_thread() && std::exchange(lane.last_thread, thread) != thread) lane.spacer = {};
    const WorkClass work_class = classify(demand, settings_.sm_threshold);
    // What a stream did before a pause has long finished, and its last gate with it.
    if (activity_.pending() == 1) lane.spacer = {};
    const Nanos interval =
        settings_.gate_interval * (seat_.has_strict_higher() ? 1 : kLenientSpacing);
    const bool gate_is_due = lane.spacer.advance(work_class, demand.duration, interval);
    lock.unlock();
    yield_before(lane, work_class, gate_is_due);
  } else {
    lock.unlock();
  }

  if (timed) ticket.record.start = lane.context.record(lane.stream, true);
  return ticket;
}

void Client::finish(Ticket ticket, bool was_issued) {
  Lane& lane = *ticket.lane;
  Record& record = ticket.record;
  if (!was_issued) {
    lane.context.recycle(std::exchange(record.start, {}));
    record.predicted = 0ns;
  }
  if (ticket.needs_marker) record.end = lane.context.record(lane.stream, bool(record.start));

  Lock lock(mutex_);
  if (!record.end && surroundings_.captures > 0) {
    lock.unlock();
    record.end = lane.context.record(lane.stream, false);
    lock.lock();
  }
  record.issued = now();
  activity_.issue(record.issued, record.predicted);
  lane.records.push_back(record);
  if (!std::exchange(lane.is_listed, true)) listed_.push_back(&lane);
  lock.unlock();

  seat_.slot().operations.fetch_add(1, std::memory_order_relaxed);
  if (ticket.made_busy && is_attentive()) scheduler_.wake();
}

bool Client::wants_slices(CUstream stream) const {
  if (settings_.slicing == Slicing::kOff || settings_.priority == kHighestPriority) return false;
  // A graph can't be cut later, when a higher client has come.
  return seat_.has_higher() || is_capturing(stream);
}

bool Client::is_held_on_host() const { return surroundings_.has_thread_clients || !gates_work_; }

CUdeviceptr Client::gate_address(const Context& context) {
  if (is_held_on_host()) return 0;
  if (const CUdeviceptr known = gate_address_) return known;

  const DriverScope scope(context.handle);
  Slot* page = &seat_.slot();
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
  return gate_address_ = address;
}

void Client::yield_before(Lane& lane, WorkClass work, bool gate_is_due) {
  const CUdeviceptr gate = gate_address(lane.context);
  if (!gate) return hold_on_host(work);
  if (!gate_is_due) return;

  seat_.slot().gates.fetch_add(1, std::memory_order_relaxed);
  const CUresult result =
      SLUICE_CU(cuStreamWaitValue32, lane.stream, gate, work, CU_STREAM_WAIT_VALUE_AND);
  if (result == CUDA_ERROR_NOT_SUPPORTED && gates_work_.exchange(false)) {
    log::warn("this driver has no stream gates; launches are held on the host");
  }
}

// With no gates, all that is issued will run, so little may be in flight.
void Client::hold_on_host(WorkClass work) {
  const Nanos allowance = seat_.has_higher() ? settings_.gate_interval : kTurn / 4;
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
