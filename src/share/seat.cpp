#include "share/seat.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "share/patience.h"

namespace sluice::share {
namespace {

constexpr Nanos kWatchPeriod = 5ms;
constexpr Nanos kShareTurn = 10ms;

}  // namespace

Seat::Seat(std::unique_ptr<Roster> roster, const Settings& settings, uint64_t domain)
    : roster_(std::move(roster)), slot_(roster_->claim()), settings_(settings), domain_(domain) {
  introduce();
  watch();
  watchdog_.start("sluice-watchdog", [this] {
    watch();
    return kWatchPeriod;
  });
}

void Seat::set_busy(bool busy, Nanos time) {
  slot_.due = time;
  slot_.busy = busy;
  roster_->move_gates(time);
}

void Seat::add_memory(uint64_t bytes) {
  memory_ += bytes;
  slot_.memory += bytes;
}

void Seat::set_backlogged(bool backlogged, Nanos time) {
  if (backlogged && !slot_.backlogged) {
    Nanos least = Nanos::max();
    for (const Slot& other : roster_->slots()) {
      if (other.backlogged && other.priority == settings_.priority &&
          Roster::is_live(other, time)) {
        least = std::min(least, other.served.load());
      }
    }
    if (least != Nanos::max()) {
      least = std::clamp(least, 0ns, Nanos::max() / 4);
      slot_.served = std::clamp(slot_.served.load(), least, least + kTurn);
    }
  }
  slot_.backlogged = backlogged;
}

void Seat::leave() {
  watchdog_.stop();
  company_ = 0;
  slot_.client = 0;
  roster_->move_gates(now());
}

void Seat::introduce() {
  slot_.name.store(settings_.name);
  slot_.pid = getpid();
  slot_.memory = memory_.load();
  slot_.memory_cap = settings_.memory_cap;
}

void Seat::watch() {
  // Nobody else writes our heartbeat.
  if (slot_.heartbeat.load() != last_beat_) {
    slot_.heartbeat = last_beat_;
    was_damaged_ = true;
    introduce();
  }
  const Nanos time = now();
  const Nanos elapsed = std::min(time - std::exchange(last_watch_, time), Roster::kStaleAfter);
  const bool held = slot_.is_held();
  if (held) slot_.held_time = slot_.held_time.load() + elapsed;
  if (slot_.backlogged && !held) {
    slot_.served = std::clamp(slot_.served.load(), 0ns, Nanos::max() / 4) + elapsed;
  }
  // A client that may start all but long work can be waiting at a long gate.
  const bool may_be_waiting = slot_.busy && slot_.gate != kAdmitAll;
  slot_.exempt = takes_min_share(elapsed, may_be_waiting) || time < open_until_.load();

  if (time < stay_until_.load()) {
    publish_identity();
    // Unless the damage has come just now, and is for the next time to find.
    if (roster_->beat(last_beat_, time)) last_beat_ = time;
  } else {
    slot_.client = 0;
  }
  survey(time);
  roster_->move_gates(time);
}

// Each time, so that a damaged file heals.
void Seat::publish_identity() {
  slot_.priority = settings_.priority;
  slot_.domain = domain_;
  slot_.client = settings_.client;
}

void Seat::survey(Nanos time) {
  const Standing ours{
      .domain = domain_, .priority = settings_.priority, .busy = true, .latitude = slot_.latitude};
  uint8_t company = 0;
  Nanos patience = Patience::kSteps.back();
  for (const Slot& other : roster_->slots()) {
    if (other.client == settings_.client || !Roster::is_live(other, time)) continue;
    const Standing theirs{.client = other.client,
                          .domain = other.domain,
                          .priority = other.priority,
                          .busy = true,
                          .latitude = other.latitude};
    company |= kAnyone;
    if (theirs.priority < ours.priority) {
      company |= kHigher;
      if (!roster_->is_dormant(other, time)) patience = std::min(patience, other.patience.load());
    }
    if (!(admit(ours, {&theirs, 1}) & kBrief)) company |= kStrict;
    if (admit(theirs, {&ours, 1}) != kAdmitAll) company |= kStopped;
    if (theirs.priority > ours.priority) company |= kLower;
    if (take_turns(ours, theirs)) company |= kEqual;
  }
  patience_ = company & kHigher ? patience : 0ns;
  company_ = company;
}

// Being held earns credit at the minimum share's rate, and running spends it.
bool Seat::takes_min_share(Nanos elapsed, bool held) {
  credit_ += scaled(elapsed, held ? settings_.min_share : settings_.min_share - 1);
  if (credit_ >= kShareTurn) spending_credit_ = true;
  if (credit_ <= 0ns) spending_credit_ = false;
  if (!held) credit_ = std::max(credit_, -kWatchPeriod);
  return spending_credit_;
}

}  // namespace sluice::share
