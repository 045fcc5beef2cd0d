#pragma once

#include <vector>

#include "share/policy/activity.h"
#include "share/runtime/profiler.h"

namespace sluice::share {

// Follows a client's operations from their launch until they have finished, and so knows whether
// the client is busy. The program's threads open and close tickets; a timer polls for completion.
class Poller {
 public:
  Poller(const Settings& settings, Environment& environment, Membership& membership,
         Profiler& profiler)
      : settings_(settings),
        environment_(environment),
        membership_(membership),
        profiler_(profiler) {}

  // Marks the client busy.
  Ticket open(StreamQueue& queue);
  // Just before the operation is issued, and after its gate.
  void start_timing(Ticket& ticket);
  // True if the timer should now run at once.
  bool close(Ticket& ticket, bool was_issued);

  // Retires what has finished. `synchronised` says that the caller has just waited for the GPU.
  void poll(bool synchronised = false);
  // One run of the timer. Gives the time until the next.
  Nanos step();

  // Puts a marker behind unmarked work, so that these streams need not be touched again.
  void seal(CUstream only = nullptr);
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(polling_); }
  // Forgets the work of a context that is gone. Polling must be paused.
  void drop(const Context& context);

  struct Backlog {
    size_t operations;
    Nanos duration;  // As predicted.
    Nanos since;     // When there last was none.
  };
  Backlog backlog();

  std::atomic<int> synchronising_threads = 0;

 private:
  using Lock = std::unique_lock<BriefMutex>;

  Ticket open_record(StreamQueue& queue);
  bool may_coast(const Ticket& ticket) const;
  void poll(StreamQueue& queue, bool synchronised);
  void retire(StreamQueue& queue, size_t count, Nanos finished);
  bool is_poll_due(Nanos time) const;
  Nanos next_poll_in(Nanos time) const;
  void publish(Nanos time);
  void note_overrun(const Record& last, Nanos finished);
  void keep_to_duty(Nanos time, Nanos busy);
  Mask awaited_classes() const;

  // Whether it matters to see at once that the work has drained.
  bool is_attentive() const { return membership_.company().stops_lower || environment_.trace; }
  // Whether it watches its work only for the feedback's sake, as a launch-bound server does.
  bool is_easygoing() const {
    const Company company = membership_.company();
    return company.has_lower && !company.has_equal && !company.is_limited && !is_attentive();
  }

  const Settings& settings_;
  Environment& environment_;
  Clock& clock_ = environment_.clock;
  Membership& membership_;
  Profiler& profiler_;

  std::mutex polling_;  // Held while streams are queried, and taken before mutex_.
  BriefMutex mutex_;    // Never held across a driver call.
  Activity activity_{settings_.slowdown, settings_.most_pressure()};
  std::vector<StreamQueue*> listed_;  // The queues that may have records.
  Nanos compute_lead_{};              // Recent compute-bound time less memory-bound time.
  std::atomic<Nanos> last_coast_{};   // With company. Activity hears of it when it matters.
  Nanos last_poll_{};
  Nanos reported_busy_{};
  DutyCycle duty_cycle_;
  bool was_open_ = true;                        // The gate, when time was last charged.
  Nanos uncharged_from_{}, uncharged_until_{};  // The last time that the duty cycle closed it.
  Nanos overrun_{};                             // Work that went on meanwhile.
};

}  // namespace sluice::share
