// What a client does on the program's own thread, around each operation.

#include <algorithm>

#include "share/cut.h"
#include "share/engine/client.h"

namespace sluice::share {
namespace {

constexpr Nanos kMarkerInterval = 2ms;
constexpr Nanos kLeastWeight = 15us;      // So that tiny and unknown operations bring markers too.
constexpr int kConfinedFrom = 4;          // Gate intervals.
constexpr size_t kRecordsOfABacklog = 8;  // While coasting, each poll that finds work adds one.
constexpr int kLenientSpacing = 10;       // While nobody is in a hurry to stop us.

}  // namespace

Ticket Client::begin(Lane& lane, const Work& work, const Caller* caller) {
  return lane.is_coasting ? Ticket{.lane = &lane, .is_coasting = true}
                          : open_record(lane, work, caller);
}

void Client::resume(const Ticket& ticket) {
  if (ticket.inner_gate) yield_before(*ticket.lane, *ticket.inner_gate, ticket.inner_gate);
}

void Client::finish(const Ticket& ticket, bool was_issued) {
  seat_.slot().operations.fetch_add(1);
  if (!ticket.is_coasting) return close_record(ticket, was_issued);
  if (!seat_.is_alone()) last_coast_.store(now(), std::memory_order_relaxed);
  // The record that it counted on may have ended before it was issued.
  if (!ticket.lane->is_coasting)
    close_record(open_record(*ticket.lane, {}, &kNameless), was_issued);
}

Ticket Client::open_record(Lane& lane, const Work& work, const Caller* caller) {
  Ticket ticket{.lane = &lane};
  const bool may_wait = may_be_held();

  Lock lock(mutex_);
  const Nanos time = now();
  lane.is_coasting = false;
  ++lane.open_tickets;
  ticket.made_busy = activity_.begin(time);
  if (ticket.made_busy) seat_.set_busy(true, time);

  const bool is_nameless = caller && !caller->name;
  Profile& profile = is_nameless ? catalog_.unknown() : find_profile(lock, work, caller);
  curiosity_.observe(is_nameless || profile.is_settled(), time);
  const Demand demand = profile.demand;
  ticket.record = {.profile = &profile, .predicted = demand.duration};
  // Beside a job, timings would absorb the very slowdown that they are there to reveal.
  const bool crowded = holds_others() && activity_.feedback().latitude() >= Latitude::kBrief;
  const bool is_sample = profile.wants_timing() && !(crowded && profile.is_settled());
  const bool timed = is_sample || surroundings_.trace;

  const Nanos marker_interval =
      may_wait && is_held_on_host() ? gate_interval() / 2 : kMarkerInterval;
  lane.since_marker += std::max(demand.duration, kLeastWeight);
  ticket.needs_marker = timed || lane.is_per_thread() || lane.since_marker >= marker_interval;
  if (ticket.needs_marker) lane.since_marker = 0ns;

  // Other ranks may be waiting inside a collective, so it never waits here.
  if (may_wait && !work.gates_itself && profile.kind != Kind::kCollective) {
    const auto thread = std::this_thread::get_id();
    const bool is_other_stream =
        lane.is_per_thread() && std::exchange(lane.last_thread, thread) != thread;
    if (is_other_stream || activity_.pending() == 1) lane.spacer.restart();
    const WorkClass work_class = classify(demand, settings_.sm_threshold);
    const Nanos interval =
        seat_.has_strict_higher() ? gate_interval() : settings_.gate_interval * kLenientSpacing;
    const auto gate = lane.spacer.advance(work_class, demand.duration, interval);
    if (is_worth_cutting(demand.duration, interval) && !is_held_on_host())
      ticket.inner_gate = work_class;
    ticket.record.is_confined = should_confine(lane, work, profile) && !is_sample;
    lock.unlock();
    yield_before(lane, work_class, gate);
  } else {
    lock.unlock();
  }

  if (timed) ticket.record.start = lane.context.record(lane.stream, true);
  return ticket;
}

void Client::close_record(Ticket ticket, bool was_issued) {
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
  --lane.open_tickets;
  if (!std::exchange(lane.is_listed, true)) listed_.push_back(&lane);
  if (may_coast(lane, record.issued)) {
    lane.is_coasting = true;
    if (seat_.is_alone()) activity_.lose_count();
  }
  lock.unlock();

  if (ticket.made_busy && is_attentive()) scheduler_.wake();
}

// Without MPS a higher client couldn't use the SMs that this leaves.
bool Client::should_confine(const Lane& lane, const Work& work, const Profile& profile) const {
  return settings_.confinement < 1 && gpu_.under_mps && seat_.has_strict_higher() &&
         work.is_movable && profile.comes_in_waves &&
         profile.demand.duration > kConfinedFrom * gate_interval() && !lane.is_per_thread();
}

// Each poll ends the coasting, so an operation is still looked at every few milliseconds.
bool Client::may_coast(const Lane& lane, Nanos time) const {
  if (lane.records.back().end || lane.open_tickets > 0 || surroundings_.captures > 0 ||
      !settings_.profile.empty()) {
    return false;
  }
  if (seat_.is_alone()) return curiosity_.is_satisfied();
  return is_easygoing() && !may_be_held() && !activity_.feedback().needs_predictions(time) &&
         lane.records.size() < kRecordsOfABacklog;
}

Nanos Client::gate_interval() const {
  const Nanos patience = settings_.stretches_interval ? seat_.patience_of_higher() : 0ns;
  return std::max(settings_.gate_interval, patience);
}

Nanos Client::slice_length(CUstream stream) const {
  // A graph can't be cut later, when a higher client has come.
  if (surroundings_.captures > 0 && is_capturing(stream)) return settings_.shortest_slice();
  return settings_.may_slice() && seat_.has_higher() ? gate_interval() : 0ns;
}

}  // namespace sluice::share
