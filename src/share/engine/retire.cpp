// How a client finds out that its operations have finished, and what it learns from them.

#include <algorithm>

#include "share/engine/client.h"

namespace sluice::share {
namespace {

constexpr Nanos kBoundMemory = 1ms;

// An error ends the wait too: the work will never finish, and the program hears of it by itself.
bool is_over(CUresult query) { return query != CUDA_ERROR_NOT_READY; }

Nanos time_between(Event first, Event second) {
  float milliseconds = 0;
  // By its first name, which CUDA 12 drivers have as well.
  call_driver<"cuEventElapsedTime", decltype(cuEventElapsedTime)>(&milliseconds, first.handle,
                                                                  second.handle);
  return scaled(1ms, milliseconds);
}

}  // namespace

void Client::poll(bool synchronised) {
  const std::unique_lock polling(polling_, std::try_to_lock);
  if (!polling) return;
  for (size_t index = 0;;) {
    Lock lock(mutex_);
    if (index == listed_.size()) return;
    Lane& lane = *listed_[index];
    if (lane.records.empty()) {
      lane.is_listed = false;
      listed_.erase(listed_.begin() + static_cast<ptrdiff_t>(index));
      continue;
    }
    lock.unlock();
    poll_lane(lane, synchronised);
    ++index;
  }
}

void Client::poll_lane(Lane& lane, bool synchronised) {
  const DriverScope scope(lane.context.handle);
  if (surroundings_.captures == 0) lane.context.enclosure.close_if_unused();
  while (true) {
    Lock lock(mutex_);
    if (lane.records.empty()) return;
    lane.is_coasting = false;
    const auto marked = std::find_if(lane.records.begin(), lane.records.end(),
                                     [](const Record& record) { return bool(record.end); });
    const Event marker = marked == lane.records.end() ? Event{} : marked->end;
    const size_t count = marked - lane.records.begin() + (marker ? 1 : 0);
    lock.unlock();

    const Nanos asked = now();
    const bool may_query = surroundings_.captures == 0 && !lane.is_per_thread();
    const bool over = marker ? is_over(SLUICE_CU(cuEventQuery, marker.handle))
                             : !may_query || is_over(SLUICE_CU(cuStreamQuery, lane.stream));
    if (!over) {
      lane.seen_running = asked;
      return;
    }
    retire(lane, count, synchronised);
    if (!marker) return;
  }
}

void Client::retire(Lane& lane, size_t count, bool synchronised) {
  Lock lock(mutex_);
  Record last = lane.records[count - 1];
  Nanos predicted{};
  for (size_t i = 0; i < count; ++i) {
    const Record& record = lane.records.front();
    predicted += record.predicted;
    if (record.profile->demand.bound == Bound::kCompute) compute_lead_ += record.predicted;
    if (record.profile->demand.bound == Bound::kMemory) compute_lead_ -= record.predicted;
    lane.records.pop_front();
  }
  compute_lead_ = std::clamp(compute_lead_, -kBoundMemory, kBoundMemory);
  const Nanos time = now();
  activity_.coast(last_coast_);
  activity_.retire(count, predicted, synchronised ? time : lane.seen_running, time);
  lock.unlock();

  if (last.start && last.end.timed) measure(lane, last);
  lane.context.recycle(last.start);
  lane.context.recycle(last.end);
}

void Client::measure(Lane& lane, Record& record) {
  const Nanos timing = time_between(record.start, record.end);
  if (timing <= 0ns) return;
  const Nanos since_anchor = lane.anchor ? time_between(lane.anchor, record.end) : 0ns;

  const Lock lock(mutex_);
  if (!record.is_confined) catalog_.learn(*record.profile, timing);
  if (!surroundings_.trace) return;

  // The GPU's clock gives the distance; having seen it finish by now bounds the drift.
  const Nanos time = now();
  const Nanos end = lane.anchor ? std::min(lane.anchor_time + since_anchor, time) : time;
  lane.anchor_time = std::max(end, record.issued);
  std::swap(lane.anchor, record.end);
  surroundings_.trace->add_operation({track_, lane.number}, *record.profile,
                                     lane.anchor_time - timing, timing);
}

void Client::seal(CUstream only) {
  const std::lock_guard polling(polling_);
  Lock lock(mutex_);
  for (Lane* lane : std::vector(listed_)) {
    lane->is_coasting = false;
    const bool is_open = !lane->records.empty() && !lane->records.back().end;
    if (!is_open || lane->is_per_thread() || (only && lane->stream != only)) continue;
    Record& last = lane->records.back();
    lock.unlock();
    const Event marker = [&] {
      const DriverScope scope(lane->context.handle);
      return lane->context.record(lane->stream, false);
    }();
    lock.lock();
    last.end = marker;
  }
}

void Client::drop_lanes(const Context& context) {
  const Lock lock(mutex_);
  for (Lane* lane : listed_) {
    if (&lane->context != &context || lane->records.empty()) continue;
    lane->is_coasting = false;
    Nanos predicted{};
    for (const Record& record : lane->records) predicted += record.predicted;
    activity_.retire(lane->records.size(), predicted, 0ns, now());
    lane->records.clear();
  }
  gate_address_ = 0;  // The pinning may have been that context's.
}

}  // namespace sluice::share
