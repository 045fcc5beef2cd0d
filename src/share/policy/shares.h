#pragma once

#include <algorithm>
#include <utility>

#include "share/timing.h"

// What a client is owed beside its equals and beside those above it, and what it may have at most.
namespace sluice::share {

// What a client has had of the turns that equals take. It pays for its work, so a kernel that
// outlasts a turn counts in full, or for most of the turn, if the work is untimed or leaves gaps.
class TurnAccount {
 public:
  Nanos served() const { return served_; }

  // It gets no credit for the time that it was idle or stopped.
  void join(Nanos least_served) {
    served_ = std::clamp(served_, least_served, least_served + timing::kTurn);
  }

  void charge(Nanos work, Nanos turn_time) {
    // The rest of a turn may go to the last kernel of the one before.
    const Nanos for_time = scaled(turn_time, 0.85);
    prepaid_ = std::min(prepaid_ + for_time - work, timing::kTurn);
    served_ += for_time - std::min(prepaid_, 0ns);
    prepaid_ = std::max(prepaid_, 0ns);
  }

 private:
  Nanos served_{};
  Nanos prepaid_{};  // Paid for time, while the work had yet to finish.
};

// When a client's gates open whatever the others are doing. Waiting earns credit at the rate of
// its `--min-share`, and running spends it. A job that is starved in its start-up gets a share too.
class MinShare {
 public:
  explicit MinShare(double share) : share_(share) {}

  // The client has allocated, or met an operation for the first time.
  void note_new_work() { calm_ = 0ns; }

  // Takes what held over the last `elapsed`, and says whether the gates are to be open.
  bool advance(Nanos elapsed, bool is_busy, bool is_closed) {
    const bool is_waiting = is_busy && is_closed;
    if (is_waiting) starved_ += elapsed;
    if (!is_closed && !is_spending_) starved_ = 0ns;
    if (is_busy && !is_closed) calm_ += elapsed, running_ += elapsed;

    const bool is_starting = calm_ < timing::kStartUpCalm && running_ < timing::kLongestStartUp;
    const bool needs_help = is_starting && starved_ > timing::kStarvedAfter;
    const double share = std::max(share_, needs_help ? kStartUpShare : 0);
    credit_ += scaled(elapsed, is_waiting ? share : share - 1);
    if (!is_waiting) credit_ = std::max(credit_, -timing::kHeartbeat);
    return is_spending_ = credit_ >= timing::kShareTurn || (is_spending_ && credit_ > 0ns);
  }

 private:
  static constexpr double kStartUpShare = 0.25;

  double share_;
  Nanos credit_{};
  Nanos starved_{};
  Nanos calm_{};
  Nanos running_{};
  bool is_spending_ = false;
};

// Holds a client to a share of the GPU's time. Time earns credit at that rate and work spends it. A
// kernel that outlasts the credit leaves a debt, so the share holds however long kernels are.
class DutyCycle {
 public:
  // Takes the GPU time used since the last call. Gives the time until which the gates are to be
  // closed, or zero.
  Nanos advance(Nanos time, Nanos used, double share) {
    const Nanos elapsed = std::min(time - std::exchange(last_, time), timing::kDutyPeriod);
    const Nanos full = scaled(timing::kDutyPeriod, share * (1 - share));
    credit_ = share < 1 ? std::min(credit_ + scaled(elapsed, share) - used, 2 * full) : 0ns;
    is_closed_ = credit_ < (is_closed_ ? full : 0ns);
    return is_closed_ ? time + std::min(scaled(full - credit_, 1 / share), timing::kDutyPeriod)
                      : 0ns;
  }

  bool is_closed() const { return is_closed_; }

 private:
  Nanos last_{};
  Nanos credit_{};
  bool is_closed_ = false;
};

}  // namespace sluice::share
