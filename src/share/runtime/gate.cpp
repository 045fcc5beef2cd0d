#include "share/runtime/gate.h"

#include "support/log.h"

namespace sluice::share {

Nanos Gate::interval() const {
  const Nanos budget = settings_.stretches_interval ? membership_.preemption_budget() : 0ns;
  return std::max(settings_.gate_interval, budget);
}

void Gate::admit(Ticket& ticket) {
  constexpr int kLenientSpacing = 10;  // While nobody is in a hurry to stop us.
  const Company company = membership_.company();
  // Other ranks may be waiting inside a collective, so it never waits here.
  if (!company.may_hold_us() || ticket.record.profile->kind == Kind::kCollective) return;

  StreamQueue& queue = *ticket.queue;
  Demand demand = ticket.record.demand;
  demand.duration /= ticket.slices;
  const WorkClass work = classify(demand, settings_.sm_threshold);
  const Nanos spacing =
      company.has_strict_higher ? interval() : kLenientSpacing * settings_.gate_interval;
  std::unique_lock lock(spacing_);
  const auto thread = std::this_thread::get_id();
  const bool is_other_stream =
      queue.is_per_thread() && std::exchange(queue.last_thread, thread) != thread;
  if (is_other_stream || ticket.is_first) queue.spacer.restart();
  const std::optional<WorkClass> gate = queue.spacer.advance(work, demand.duration, spacing);
  lock.unlock();

  if (gate) ticket.record.gates = *gate;
  if (holds_on_host()) {
    ticket.marker_interval = interval() / 2;
  } else if (ticket.slices > 1 ||
             gpu::is_worth_cutting(seconds(demand.duration), seconds(spacing))) {
    ticket.inner_gate = work;
  }
  if (gate && settings_.swaps && company.has_higher) keep_queue_short();
  wait(queue, work, gate);
}

void Gate::admit_next_kernel(const Ticket& ticket) {
  if (ticket.inner_gate) wait(*ticket.queue, *ticket.inner_gate, ticket.inner_gate);
}

void Gate::wait(StreamQueue& queue, WorkClass work, std::optional<WorkClass> gate) {
  const CUdeviceptr word = holds_on_host() ? 0 : address(queue.context);
  if (!word) return hold_on_host(work);
  if (!gate) return;

  membership_.totals.gates.fetch_add(1, std::memory_order_relaxed);
  const CUresult result =
      driver_.cuStreamWaitValue32(queue.stream, word, *gate, CU_STREAM_WAIT_VALUE_AND);
  if (result == CUDA_ERROR_NOT_SUPPORTED && waits_work_.exchange(false)) {
    log::warn("this driver has no stream gates; launches are held on the host");
  }
}

// With no gates, all that is issued will run, so little may be in flight.
void Gate::hold_on_host(WorkClass work) {
  constexpr size_t kMostInFlight = 48;
  Clock& clock = environment_.clock;
  const Nanos allowance = membership_.company().has_higher ? interval() : timing::kTurn / 4;
  for (const Nanos deadline = clock.now() + timing::kLongestHold; clock.now() < deadline;) {
    const bool is_open = membership_.slot().gate & work;
    if (is_open) {
      const Poller::Backlog backlog = poller_.backlog();
      if (backlog.duration <= allowance && backlog.operations <= kMostInFlight) return;
      poller_.poll();
    }
    clock.sleep(is_open ? 0ns : timing::kHoldPoll);
  }
}

// Before its memory can move, all that a job has queued must run beside the client that asks.
void Gate::keep_queue_short() {
  Clock& clock = environment_.clock;
  const Nanos deadline = clock.now() + timing::kLongestHold;
  while (poller_.backlog().duration > timing::kSwapBacklog && clock.now() < deadline)
    clock.sleep(timing::kRetryPause);
}

CUdeviceptr Gate::address(const Context& context) {
  if (const CUdeviceptr known = address_) return known;
  const std::lock_guard lock(pinning_);
  if (address_ || !waits_work_) return address_;

  const DriverScope scope = context.enter();
  const uint64_t generation = membership_.generation();
  Mapping page = Mapping::alias_page(&membership_.slot());
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  CUdeviceptr word = 0;
  if (driver_.cuMemHostRegister(page.data(), kPageSize, kFlags) ||
      driver_.cuMemHostGetDevicePointer(&word, page.data(), 0)) {
    waits_work_ = false;
    log::warn(
        "the driver can't pin the state folder, which should be on tmpfs; "
        "launches are held on the host, which costs throughput");
    return 0;
  }
  pins_.push_back({std::move(page), &context, generation});
  return address_ = word;
}

void Gate::follow_slot() {
  if (const std::lock_guard lock(pinning_);
      pins_.empty() || (address_ && pins_.front().generation == membership_.generation())) {
    return;
  }
  const auto paused = poller_.pause();  // So that no context goes meanwhile.
  const std::lock_guard lock(pinning_);
  if (address_ && pins_.back().generation != membership_.generation()) {
    const DriverScope scope = pins_.back().context->enter();
    open_from_gpu(pins_.back(), address_.exchange(0));
    pins_.back().given_up = environment_.clock.now();
  }
  // No gate waits on an old page once the client's queues have been empty.
  std::erase_if(pins_, [&, drained = poller_.backlog().since](const Pin& pin) {
    if (drained <= pin.given_up || environment_.captures > 0) return false;
    const DriverScope scope = pin.context->enter();
    const auto is_writing = [&](CUstream one) {
      return driver_.cuStreamQuery(one) == CUDA_ERROR_NOT_READY;
    };
    if (std::ranges::any_of(pin.openers, is_writing)) return false;
    for (CUstream stream : pin.openers) driver_.cuStreamDestroy(stream);
    driver_.cuMemHostUnregister(pin.page.data());
    return true;
  });
}

// Truncating the state file takes the pinned page out of it. Gates that are already in a queue
// still wait on that page, and only the GPU can write to it now. A new stream may land behind a
// gate in its hardware queue, but not all of these will.
void Gate::open_from_gpu(Pin& pin, CUdeviceptr word) {
  constexpr int kMostHardwareQueues = 32;
  int least = 0, greatest = 0;
  driver_.cuCtxGetStreamPriorityRange(&least, &greatest);
  pin.openers.resize(kMostHardwareQueues + 1);
  for (CUstream& stream : pin.openers) {
    const int priority = &stream == &pin.openers.front() ? greatest : least;
    driver_.cuStreamCreateWithPriority.checked(&stream, CU_STREAM_NON_BLOCKING, priority);
    driver_.cuStreamWriteValue32.checked(stream, word, kAdmitAll, 0);
  }
}

void Gate::drop(const Context& context) {
  const std::lock_guard lock(pinning_);
  if (!pins_.empty() && pins_.back().context == &context) address_ = 0;
  std::erase_if(pins_, [&](const Pin& pin) { return pin.context == &context; });
}

}  // namespace sluice::share
