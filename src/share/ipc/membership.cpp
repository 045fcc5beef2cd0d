#include "share/ipc/membership.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "share/ipc/notice.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::share {

Membership::Membership(const Settings& settings, std::string gpu, uint64_t domain, Clock& clock,
                       const std::atomic<Nanos>& open_until)
    : settings_(settings),
      gpu_(std::move(gpu)),
      domain_(domain),
      clock_(clock),
      open_until_(open_until) {
  name_.store(settings.name);
  watch();
  watchdog_ = clock.repeat("sluice-watchdog", [this] { return watch(); });
}

void Membership::set_busy(bool busy, Nanos time) {
  slot().due = time;
  slot().busy = is_busy_ = busy;
  table_.move_gates(time);
}

void Membership::add_memory(int64_t bytes) {
  memory_ += bytes;
  slot().memory = memory_.load();
}

uint64_t Membership::memory_of_client() const {
  uint64_t total = memory_;
  for (const Slot& other : table_.slots()) {
    const bool is_sibling = &other != &slot() && other.client == settings_.client;
    if (is_sibling && table_.is_owned(other, file_)) total += other.memory;
  }
  return total;
}

bool Membership::is_holding_slowdown() const {
  return settings_.promises_slowdown && company().stops_lower &&
         slot().pressure.load() < settings_.most_pressure();
}

bool Membership::has_reference_conditions(Nanos time) const {
  const auto is_running = [&](const Slot& other) {
    return other.busy && other.gate != kAdmitNone && &other != &slot() && is_live(other, time);
  };
  return settings_.promises_slowdown && !is_holding_slowdown() &&
         std::ranges::none_of(slots(), is_running);
}

void Membership::rename(std::string_view name) {
  name_.store(name);
  totals.kernels = totals.operations = totals.gates = 0;
  totals.busy_nanoseconds = totals.held_nanoseconds = 0;
}

void Membership::stay_until(Nanos time) {
  if (stay_until_.exchange(time) <= clock_.now()) watchdog_->wake();
}

void Membership::leave(bool has_failed) {
  if (has_left_.exchange(true)) return;
  watchdog_->stop();
  give_place_back(clock_.now());
  if (has_failed) post_notice();
}

Nanos Membership::watch() {
  const Nanos time = clock_.now();
  const Nanos absence = time - std::exchange(last_watch_, time);
  const Nanos elapsed = std::min(absence, timing::kStaleAfter);
  if (time >= stay_until_.load()) {
    give_place_back(time);
    return timing::kTableCheck;
  }
  const bool is_new = generation_ == 0;
  keep_place(time);
  take_command(is_new, time);

  if (slot().is_held()) totals.held_nanoseconds += elapsed.count();
  count_turn(elapsed, absence > elapsed, time);
  if (has_new_work_.exchange(false)) min_share_.note_new_work();
  const bool takes_share = min_share_.advance(elapsed, slot().busy, slot().gate != kAdmitAll);
  slot().exempt = takes_share || time < open_until_.load();

  publish(time);
  survey(time);
  table_.move_gates(time);
  return company().has_equal && is_backlogged_ ? timing::kRelaxedPoll : timing::kHeartbeat;
}

void Membership::keep_place(Nanos time) {
  const bool is_check_due = place_ == Place::kNone || time - last_check_ >= timing::kTableCheck;
  if (is_check_due) last_check_ = time;
  if (place_ == Place::kTaken) {
    // Nobody else writes our heartbeat.
    if (slot().heartbeat.load() == last_beat_ && (!is_check_due || table_.is_current(file_)))
      return;
    log::warn("{} was damaged or deleted while in use, and is being repaired", file_.string());
    give_place_back(time);
  } else if (!is_check_due) {
    return;
  }

  try {
    folder_.prepare();
    table_.join(file_, settings_.priority);
    if (place_ == Place::kWanted) log::warn("'{}' is now scheduled", name_.load());
    place_ = Place::kTaken;
    slot().labels.store(settings_.labels);
    last_beat_ = 0ns;
    set_busy(is_busy_, time);
    is_refused_ = false;
    notice_.reset();
    ++generation_;
  } catch (const std::exception& error) {
    if (std::exchange(place_, Place::kWanted) != Place::kWanted) {
      log::warn("{}; '{}' {} until that changes", error.what(), name_.load(),
                is_refused_ ? "is strict, and may not use the GPU"
                            : "runs unscheduled, neither held nor protected,");
    }
    post_notice();
  }
}

void Membership::give_place_back(Nanos time) {
  company_ = Company();
  notice_.reset();
  if (std::exchange(place_, Place::kNone) != Place::kTaken) return;
  try {
    table_.leave(time);
  } catch (const Error& error) {
    log::warn("{}", error.what());
  }
  ++generation_;
}

// Each time, since the folder may have been deleted.
void Membership::post_notice() {
  try {
    const Notice notice{gpu_, settings_.client, getpid(), settings_.priority, name_.load()};
    notice_.emplace(notice.post(folder_.path()));
  } catch (const Error& error) {
    log::debug("`sluice top` can't be told: {}", error.what());
  }
}

void Membership::count_turn(Nanos elapsed, bool was_away, Nanos time) {
  const bool is_backlogged = is_backlogged_;
  const Nanos work(retired_nanoseconds_.exchange(0));
  if (is_backlogged && (was_away || !slot().backlogged)) {
    Nanos least = Nanos::max();
    for (const Slot& other : table_.slots()) {
      const bool is_equal = other.backlogged && other.priority == settings_.priority;
      if (is_equal && &other != &slot() && is_live(other, time))
        least = std::min(least, sane(other.served));
    }
    if (least != Nanos::max()) turns_.join(least);
  } else if (is_backlogged) {
    turns_.charge(work, slot().is_held() ? 0ns : elapsed);
  }
  slot().served = turns_.served();
  slot().backlogged = is_backlogged;
}

// A process that joins a paused client is paused too.
void Membership::take_command(bool is_new, Nanos time) {
  const auto is_paused_sibling = [&](const Slot& other) {
    return other.client == settings_.client && other.is_paused && is_live(other, time);
  };
  const Slot::Command command = slot().command;
  if (command == Slot::kResume) is_paused_ = false;
  if (command == Slot::kPause || (is_new && std::ranges::any_of(slots(), is_paused_sibling)))
    is_paused_ = true;
  slot().is_paused = is_paused_.load();
  Slot::Command taken = command;
  slot().command.compare_exchange_strong(taken, Slot::kNoCommand);
}

void Membership::publish(Nanos time) {
  Slot& own = slot();
  own.name.store(name_.load());
  own.pid = getpid();
  own.memory = memory_.load();
  own.memory_cap = settings_.memory_cap;
  own.swap.swaps = settings_.swaps;
  own.swap.swaps_when_idle = settings_.swap_idle > 0ns;
  own.kernels = totals.kernels.load();
  own.operations = totals.operations.load();
  own.gates = totals.gates.load();
  own.busy_time = Nanos(totals.busy_nanoseconds);
  own.held_time = Nanos(totals.held_nanoseconds);
  own.priority = settings_.priority;
  own.domain = domain_;
  own.client = settings_.client;
  // Unless damage has come just now, and is for the next time to find.
  if (table_.beat(last_beat_, time)) last_beat_ = time;
}

void Membership::survey(Nanos time) {
  const auto if_busy = [](const Slot& slot) {
    return ClientState{.client = slot.client,
                       .domain = slot.domain,
                       .priority = slot.priority,
                       .busy = true,
                       .overlap_level = slot.overlap_level};
  };
  const ClientState ours = if_busy(slot());
  Company company;
  Nanos budget = timing::kPreemptionBudgets.back();
  int busy_processes = 1;
  for (const Slot& other : table_.slots()) {
    if (&other == &slot() || !is_live(other, time, timing::kGoneAfter)) continue;
    if (other.client == settings_.client) {
      busy_processes += other.busy && is_live(other, time);
      continue;
    }
    const ClientState theirs = if_busy(other);
    company.has_anyone = true;
    company.has_higher |= theirs.priority < ours.priority;
    company.has_strict_higher |= !(admit(ours, {&theirs, 1}) & kBrief);
    company.has_equal |= take_turns(ours, theirs);
    company.has_lower |= theirs.priority > ours.priority;
    const bool is_at_work = other.busy || time - sane(other.due) < timing::kDormantAfter;
    company.stops_lower |= is_at_work && admit(theirs, {&ours, 1}) != kAdmitAll;
    if (theirs.priority < ours.priority && !is_dormant(other, time)) {
      budget = std::min(budget, other.preemption_budget.load());
      const bool is_serving =
          is_live(other, time) && time - sane(other.due) < timing::kDormantAfter;
      if (is_serving) company.pressure = std::max(company.pressure, other.pressure.load());
    }
  }
  budget_ = company.has_higher && company.pressure == Pressure::kNone ? budget : 0ns;
  duty_ = std::min(settings_.max_share < 1 ? settings_.max_share / busy_processes : 1,
                   duty_under(company.pressure));
  company.is_limited = duty_ < 1;
  company_ = company;
}

// Whether it has long been idle while another process of its client worked.
bool Membership::is_dormant(const Slot& slot, Nanos time) const {
  const Nanos from = sane(slot.due) + timing::kDormantAfter;
  return time > from && !slot.busy && std::ranges::any_of(table_.slots(), [&](const Slot& sibling) {
           return sibling.client == slot.client && sibling.due.load() > from &&
                  is_live(sibling, time);
         });
}

}  // namespace sluice::share
