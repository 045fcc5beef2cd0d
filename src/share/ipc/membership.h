#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "share/ipc/client_table.h"
#include "share/ipc/state_folder.h"
#include "share/policy/shares.h"
#include "share/settings.h"

namespace sluice::share {

// Who else is on the GPU, as of a few milliseconds ago.
struct alignas(8) Company {
  bool has_anyone = false;
  bool has_higher = false;
  bool has_strict_higher = false;  // One that would stop our brief kernels, if it were busy.
  bool has_equal = false;          // One that takes turns with us.
  bool has_lower = false;
  bool stops_lower = false;             // If busy, we would stop one that has had work of late.
  bool is_limited = false;              // We have a duty cycle.
  Pressure pressure = Pressure::kNone;  // The most that a higher one puts on us.

  bool may_hold_us() const { return has_higher || has_equal || is_limited; }
  bool matters() const { return has_anyone || is_limited; }
};

// A client's place on one GPU, and the watchdog that keeps it: it beats, recomputes the gates, and
// takes a new place if this one is damaged or deleted, or if there was none. The watchdog makes no
// CUDA call and takes no lock, so nothing can stall it.
class Membership {
 public:
  // What `sluice top` counts. The watchdog publishes them.
  struct Totals {
    std::atomic<uint64_t> kernels, operations, gates;
    std::atomic<int64_t> busy_nanoseconds, held_nanoseconds;
  };

  // Until `open_until`, our work passes whatever the others are doing.
  Membership(const Settings& settings, std::string gpu, uint64_t domain, Clock& clock,
             const std::atomic<Nanos>& open_until);
  ~Membership() { leave(); }

  // It may move at any time, so whoever writes a field must write it again now and then.
  Slot& slot() const { return table_.own(); }
  // Changes after the slot has moved.
  uint64_t generation() const { return generation_; }
  // A strict client does no work until it has had a place.
  bool is_refused() const { return is_refused_.load(std::memory_order_relaxed); }
  Company company() const { return company_.load(std::memory_order_relaxed); }
  // How long the least patient of the higher clients can wait for us.
  Nanos preemption_budget() const { return budget_.load(std::memory_order_relaxed); }

  // Whether we were promised a slowdown, and could ask more of a job that is at work.
  bool is_holding_slowdown() const;
  // Whether we were promised one, and the GPU is now as much ours as asking can make it.
  bool has_reference_conditions(Nanos time) const;

  // The part of the GPU's time that this process may use.
  double duty() const { return duty_.load(std::memory_order_relaxed); }
  bool is_paused() const { return is_paused_.load(std::memory_order_relaxed); }
  // Every slot, ours and those of processes that have ended among them.
  std::span<Slot> slots() const { return table_.slots(); }
  bool is_owned(const Slot& slot) const { return table_.is_owned(slot, file_); }

  // Has the watchdog look at once.
  void wake() { watchdog_->wake(); }
  void set_busy(bool busy, Nanos time);
  void move_gates(Nanos time) { table_.move_gates(time); }
  void set_backlogged(bool is_backlogged) { is_backlogged_ = is_backlogged; }
  void note_retired(Nanos predicted) { retired_nanoseconds_ += predicted.count(); }
  // An allocation or a first use: signs that the program is still starting.
  void note_new_work() { has_new_work_ = true; }

  void add_memory(int64_t bytes);
  uint64_t memory() const { return memory_; }
  // Over all the client's processes. A stopped one keeps its memory.
  uint64_t memory_of_client() const;

  // Starts the totals afresh, under that name.
  void rename(std::string_view name);
  // From then on its place is given back, until it is told a later time.
  void stay_until(Nanos time);
  // Opens our gates for good. If that is for a failure, `sluice top` shows us as unscheduled.
  void leave(bool has_failed = false);

  Totals totals;

 private:
  friend class Blocked;

  Nanos watch();
  void keep_place(Nanos time);
  void give_place_back(Nanos time);
  void post_notice();
  void count_turn(Nanos elapsed, bool was_away, Nanos time);
  void take_command(bool is_new, Nanos time);
  void publish(Nanos time);
  void survey(Nanos time);
  bool is_dormant(const Slot& slot, Nanos time) const;

  const Settings& settings_;
  const std::string gpu_;
  const uint64_t domain_;
  Clock& clock_;
  const std::atomic<Nanos>& open_until_;
  StateFolder folder_;
  const std::filesystem::path file_ = folder_.path() / (gpu_ + ClientTable::kExtension);
  ClientTable table_;

  SharedText name_;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<Company> company_;
  std::atomic<Nanos> budget_{};
  std::atomic<double> duty_ = 1;
  std::atomic<uint64_t> memory_ = 0;
  std::atomic<int> blocked_calls_ = 0;
  std::atomic<int64_t> retired_nanoseconds_ = 0;
  std::atomic<Nanos> stay_until_ = Clock::kNever;
  std::atomic<bool> is_busy_ = false, is_backlogged_ = false;
  std::atomic<bool> has_new_work_ = false, has_left_ = false, is_paused_ = false;
  std::atomic<bool> is_refused_ = settings_.is_strict;

  // The watchdog's own.
  enum class Place { kNone, kWanted, kTaken } place_ = Place::kNone;
  std::optional<Mapping> notice_;
  TurnAccount turns_;
  MinShare min_share_{settings_.min_share};
  Nanos last_watch_ = clock_.now();
  Nanos last_beat_{}, last_check_{};
  std::unique_ptr<Timer> watchdog_;
};

// While one lives, the client may be waiting for the others' work, so it soon stops holding them.
// Under MPS, allocating, freeing and loading a module can wait for the whole GPU.
class Blocked {
 public:
  explicit Blocked(Membership* member) : member_(member) {
    if (member && member->blocked_calls_++ == 0)
      member->slot().blocked_since = member->clock_.now();
  }
  Blocked(const Blocked&) = delete;
  ~Blocked() {
    if (member_ && --member_->blocked_calls_ == 0) member_->slot().blocked_since = 0ns;
  }

 private:
  Membership* member_;
};

}  // namespace sluice::share
