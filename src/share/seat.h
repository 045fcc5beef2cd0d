#pragma once

#include <atomic>
#include <memory>

#include "share/roster.h"
#include "share/settings.h"
#include "share/worker.h"

namespace sluice::share {

// A client's place on one GPU: its slot, and the watchdog that keeps the slot live and the gates
// honest. The watchdog makes no CUDA call and takes no lock, so nothing can stall it.
class Seat {
 public:
  Seat(std::unique_ptr<Roster> roster, const Settings& settings, uint64_t domain);

  Slot& slot() { return slot_; }
  Roster& roster() { return *roster_; }

  // Whether another live client is higher, takes turns with us, or is lower. A few milliseconds
  // old.
  bool has_higher() const { return company_.load(std::memory_order_relaxed) & kHigher; }
  bool has_equal() const { return company_.load(std::memory_order_relaxed) & kEqual; }
  bool has_lower() const { return company_.load(std::memory_order_relaxed) & kLower; }
  bool is_alone() const { return company_.load(std::memory_order_relaxed) == 0; }
  // Whether one of the higher ones would stop our brief kernels, if it were busy.
  bool has_strict_higher() const { return company_.load(std::memory_order_relaxed) & kStrict; }
  // Whether we would stop any work of a lower one, if we were busy.
  bool stops_lower() const { return company_.load(std::memory_order_relaxed) & kStopped; }
  // How long the least patient of them can wait for us.
  Nanos patience_of_higher() const { return patience_.load(std::memory_order_relaxed); }

  // Whether someone has overwritten or truncated the slot since this was last asked.
  bool take_damage_report() { return was_damaged_.exchange(false); }

  void set_busy(bool busy, Nanos time);
  void add_memory(uint64_t bytes);
  void remove_memory(uint64_t bytes) { add_memory(-bytes); }
  // A client that joins a backlog gets no credit for the time that it was away.
  void set_backlogged(bool backlogged, Nanos time);
  // Lets our work through until then, whatever the others are doing. Safe in a signal handler.
  void open_until(Nanos time) { open_until_ = time; }
  // From then on the others count us as gone.
  void stay_until(Nanos time) { stay_until_ = time; }
  // Opens our gates for good and stops the watchdog.
  void leave();

 private:
  enum Company : uint8_t {
    kHigher = 1 << 0,
    kEqual = 1 << 1,
    kLower = 1 << 2,
    kStrict = 1 << 3,
    kStopped = 1 << 4,
    kAnyone = 1 << 5,
  };

  void watch();
  void introduce();
  void publish_identity();
  void survey(Nanos time);
  bool takes_min_share(Nanos elapsed, bool held);

  std::unique_ptr<Roster> roster_;
  Slot& slot_;
  const Settings& settings_;
  uint64_t domain_;
  std::atomic<uint8_t> company_ = 0;
  std::atomic<uint64_t> memory_ = 0;  // The slot's copy may be damaged.
  std::atomic<bool> was_damaged_ = false;
  std::atomic<Nanos> patience_{};
  std::atomic<Nanos> open_until_{};
  std::atomic<Nanos> stay_until_ = Nanos::max();
  Nanos last_watch_ = now();
  Nanos last_beat_{};
  Nanos credit_{};
  bool spending_credit_ = false;
  Worker watchdog_;
};

}  // namespace sluice::share
