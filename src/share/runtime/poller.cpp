#include "share/runtime/poller.h"

#include <algorithm>

#include "support/log.h"

namespace sluice::share {

Ticket Poller::open(StreamQueue& queue) {
  return queue.is_coasting ? Ticket{.queue = &queue, .is_coasting = true} : open_record(queue);
}

Ticket Poller::open_record(StreamQueue& queue) {
  const Lock lock(mutex_);
  const Nanos time = clock_.now();
  queue.is_coasting = false;
  ++queue.open_tickets;
  const bool made_busy = activity_.begin(time);
  if (made_busy) {
    activity_.set_reference(membership_.has_reference_conditions(time));
    membership_.set_busy(true, time);
  }
  return {.queue = &queue, .is_first = activity_.pending() == 1, .made_busy = made_busy};
}

void Poller::start_timing(Ticket& ticket) {
  if (!ticket.is_sample && !environment_.trace) return;
  ticket.record.start = ticket.queue->context.record(ticket.queue->stream, true);
}

bool Poller::close(Ticket& ticket, bool was_issued) {
  StreamQueue& queue = *ticket.queue;
  membership_.totals.operations.fetch_add(1);
  if (ticket.is_coasting) {
    if (membership_.company().has_anyone)
      last_coast_.store(clock_.now(), std::memory_order_relaxed);
    if (queue.is_coasting) return false;
    ticket = open_record(queue);  // The record that it counted on ended before it was issued.
  }

  Record& record = ticket.record;
  if (!was_issued) {
    queue.context.recycle(std::exchange(record.start, {}));
    record.demand.duration = 0ns;
  }
  const Nanos unmarked = queue.since_marker.load(std::memory_order_relaxed) +
                         std::max(record.demand.duration, timing::kLeastWeight);
  if (record.start || queue.is_per_thread() || unmarked >= ticket.marker_interval) {
    record.end = queue.context.record(queue.stream, bool(record.start));
  }
  queue.since_marker.store(record.end ? 0ns : unmarked, std::memory_order_relaxed);

  Lock lock(mutex_);
  if (!record.end && environment_.captures > 0) {
    lock.unlock();
    record.end = queue.context.record(queue.stream, false);
    lock.lock();
  }
  record.issued = clock_.now();
  activity_.issue(record.issued, record.demand.duration);
  queue.records.push_back(record);
  --queue.open_tickets;
  if (!std::exchange(queue.is_listed, true)) listed_.push_back(&queue);
  if (may_coast(ticket)) {
    queue.is_coasting = true;
    if (!membership_.company().has_anyone) activity_.lose_count();
  }
  return ticket.made_busy && is_attentive();
}

// Each poll ends the coasting, so an operation is still looked at every few milliseconds.
bool Poller::may_coast(const Ticket& ticket) const {
  constexpr size_t kRecordsOfABacklog = 8;  // While coasting, each poll that finds work adds one.
  if (ticket.record.end || ticket.queue->open_tickets > 0 || environment_.captures > 0 ||
      !settings_.profile.empty() || environment_.trace) {
    return false;
  }
  const Company company = membership_.company();
  if (!company.matters()) return ticket.is_familiar;
  return is_easygoing() && !company.may_hold_us() &&
         ticket.queue->records.size() < kRecordsOfABacklog &&
         !activity_.feedback().needs_predictions(ticket.record.issued);
}

void Poller::poll(bool synchronised) {
  const std::unique_lock polling(polling_, std::try_to_lock);
  if (!polling) return;
  Lock lock(mutex_);
  std::erase_if(listed_,
                [](StreamQueue* queue) { return !(queue->is_listed = !queue->records.empty()); });
  // Other threads only add to the list.
  for (size_t index = 0; index < listed_.size(); ++index) {
    StreamQueue& queue = *listed_[index];
    lock.unlock();
    poll(queue, synchronised);
    lock.lock();
  }
}

void Poller::poll(StreamQueue& queue, bool synchronised) {
  const Driver& driver = environment_.driver;
  const DriverScope scope = queue.context.enter();
  if (environment_.captures == 0) queue.partition.close_if_unused();
  for (bool has_marker = true; has_marker;) {
    Lock lock(mutex_);
    if (queue.records.empty()) return;
    queue.is_coasting = false;
    const auto marked =
        std::ranges::find_if(queue.records, [](auto& one) { return bool(one.end); });
    has_marker = marked != queue.records.end();
    Record last = has_marker ? *marked : queue.records.back();
    const size_t count = marked - queue.records.begin() + has_marker;
    lock.unlock();

    const Nanos asked = clock_.now();
    const bool may_query = environment_.captures == 0 && !queue.is_per_thread();
    const CUresult state = has_marker  ? driver.cuEventQuery(last.end.handle)
                           : may_query ? driver.cuStreamQuery(queue.stream)
                                       : CUDA_SUCCESS;
    // An error ends the wait too: the work will never finish, and the program hears of it by
    // itself.
    if (state == CUDA_ERROR_NOT_READY) {
      queue.seen_running = asked;
      return;
    }
    lock.lock();
    // Otherwise the work may have ended long after it was last seen running.
    if (!synchronised && !is_attentive()) activity_.set_reference(false);
    retire(queue, count, synchronised ? clock_.now() : queue.seen_running);
    lock.unlock();

    if (last.start && last.end.timed) profiler_.measure(queue, last);
    queue.context.recycle(last.start);
    queue.context.recycle(last.end);
  }
}

void Poller::retire(StreamQueue& queue, size_t count, Nanos finished) {
  note_overrun(queue.records[count - 1], finished);
  Nanos predicted{};
  for (size_t i = 0; i < count; ++i, queue.records.pop_front()) {
    const Demand& demand = queue.records.front().demand;
    predicted += demand.duration;
    if (demand.bound == Bound::kCompute) compute_lead_ += demand.duration;
    if (demand.bound == Bound::kMemory) compute_lead_ -= demand.duration;
  }
  compute_lead_ = std::clamp(compute_lead_, -timing::kBoundMemory, timing::kBoundMemory);
  activity_.coast(last_coast_);
  activity_.retire(count, predicted, finished, clock_.now());
  membership_.note_retired(predicted);
}

Nanos Poller::step() {
  Lock lock(mutex_);
  Nanos time = clock_.now();
  activity_.coast(last_coast_);
  if (is_poll_due(time)) {
    last_poll_ = time;
    lock.unlock();
    poll();
    lock.lock();
    time = clock_.now();
  }
  if (activity_.expire(time)) membership_.set_busy(false, time);
  publish(time);
  return next_poll_in(time);
}

bool Poller::is_poll_due(Nanos time) const {
  const Nanos pause = is_easygoing() ? timing::kLongLaunchPause : timing::kLaunchPause;
  const Nanos period = is_easygoing() ? timing::kIdlePoll : timing::kRelaxedPoll;
  if (activity_.pending() == 0) return false;
  if (time - std::max(last_poll_, activity_.stretch_start()) >= period) return true;
  // A trace places operations by when they were seen to end.
  const bool will_hear = synchronising_threads > 0 && !environment_.trace;
  return !will_hear && time - activity_.last_issue() >= pause;
}

Nanos Poller::next_poll_in(Nanos time) const {
  using namespace timing;
  // Nobody waits for us, but the feedback has to time our waits for the GPU.
  if (is_easygoing()) return is_poll_due(time) ? kLaunchPause : kRelaxedPoll;
  if (!activity_.busy()) return kIdlePoll;
  if (const Company company = membership_.company(); !is_attentive())
    return company.has_equal || company.is_limited ? kRelaxedPoll : kUnhurriedPoll;
  if (activity_.pending() == 0) return std::min(activity_.idle_at() - time, kRelaxedPoll);
  const Nanos earliest_end = std::max(activity_.last_issue() + kLaunchPause,
                                      time + scaled(activity_.expected_drain() - time, 0.8));
  // Spinning pays only while the end is near.
  const bool is_overdue = time > activity_.expected_drain() + kRelaxedPoll;
  return std::clamp(earliest_end - time, is_overdue ? kShortestSleep : kAttentivePoll,
                    environment_.trace ? kLaunchPause : kRelaxedPoll);
}

void Poller::publish(Nanos time) {
  const Feedback& feedback = activity_.feedback();
  const Company company = membership_.company();
  Slot& slot = membership_.slot();
  slot.due = activity_.due();
  slot.busy = activity_.busy();
  slot.preemption_budget = activity_.preemption_budget();
  slot.bound = compute_lead_ > 0ns   ? Bound::kCompute
               : compute_lead_ < 0ns ? Bound::kMemory
                                     : Bound::kUnknown;
  slot.slowdown = company.has_anyone ? static_cast<float>(feedback.slowdown()) : 0;
  slot.awaited = awaited_classes();
  membership_.set_backlogged(activity_.backlogged(time));
  const Nanos busy = activity_.busy_total(time);
  const Nanos newly_busy = busy - std::exchange(reported_busy_, busy);
  membership_.totals.busy_nanoseconds += newly_busy.count();
  keep_to_duty(time, newly_busy);

  if (!company.has_lower) activity_.control().relax();
  slot.pressure = activity_.control().pressure();
  slot.misses_target = activity_.control().is_out_of_reach();

  // A job that is yet to come has not been measured.
  const OverlapLevel level = company.has_lower ? feedback.level() : OverlapLevel::kNone;
  if (slot.overlap_level.exchange(level) != level) {
    membership_.move_gates(time);
    log::debug("'{}' is slowed by {:.1f}%: overlap level {}", settings_.name,
               100 * feedback.slowdown(), static_cast<int>(level));
  }
}

// Work that ends while the gate is closed has run until then. One piece that ends later ran all
// through, if it had begun before.
void Poller::note_overrun(const Record& last, Nanos finished) {
  const Nanos from = std::max(uncharged_from_, last.issued),
              until = std::min(uncharged_until_, finished);
  if (until <= from) return;
  const bool is_one_piece = last.profile && last.profile->kind != Kind::kGraph && !last.is_reshaped;
  const bool ran_through =
      is_one_piece && finished - last.demand.duration <= from + timing::kRelaxedPoll;
  if (duty_cycle_.is_closed() || ran_through) overrun_ += until - from;
  uncharged_from_ = until;
}

void Poller::keep_to_duty(Nanos time, Nanos busy) {
  Slot& slot = membership_.slot();
  const Nanos used = (was_open_ ? busy : 0ns) + std::exchange(overrun_, 0ns);
  const bool was_closed = duty_cycle_.is_closed();
  slot.throttled_until = duty_cycle_.advance(time, used, membership_.duty());
  if (was_closed != duty_cycle_.is_closed()) {
    membership_.move_gates(time);
    if (!was_closed) uncharged_from_ = time;
    uncharged_until_ = was_closed ? time : Clock::kNever;
  }
  was_open_ = slot.gate & kBrief;
}

// They tell whether the client is held only while some classes are admitted and others not.
Mask Poller::awaited_classes() const {
  const Mask admitted = membership_.slot().gate;
  if (admitted == kAdmitAll || admitted == kAdmitNone) return 0;
  Mask classes = 0;
  for (const StreamQueue* queue : listed_) {
    for (const Record& record : queue->records) classes |= record.gates;
  }
  return classes;
}

void Poller::seal(CUstream only) {
  const std::lock_guard polling(polling_);
  for (size_t index = 0;; ++index) {
    Lock lock(mutex_);
    if (index == listed_.size()) return;
    StreamQueue* queue = listed_[index];
    queue->is_coasting = false;
    const bool is_open = !queue->records.empty() && !queue->records.back().end;
    if (!is_open || queue->is_per_thread() || (only && queue->stream != only)) continue;
    Record& last = queue->records.back();
    lock.unlock();
    const DriverScope scope = queue->context.enter();
    const Event marker = queue->context.record(queue->stream, false);
    const Lock marking(mutex_);
    last.end = marker;
  }
}

void Poller::drop(const Context& context) {
  const Lock lock(mutex_);
  for (StreamQueue* queue : listed_) {
    if (&queue->context != &context || queue->records.empty()) continue;
    queue->is_coasting = false;
    retire(*queue, queue->records.size(), 0ns);
  }
}

Poller::Backlog Poller::backlog() {
  const Lock lock(mutex_);
  const size_t pending = activity_.pending();
  return {pending, activity_.in_flight(), pending > 0 ? activity_.stretch_start() : clock_.now()};
}

}  // namespace sluice::share
