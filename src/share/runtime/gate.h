#pragma once

#include <list>

#include "share/runtime/poller.h"

namespace sluice::share {

// Makes a client's work wait while others should run: by a wait in its stream for the client's gate
// word, or else by holding the thread that launches it.
class Gate {
 public:
  Gate(const Settings& settings, Environment& environment, Membership& membership, Poller& poller)
      : settings_(settings), environment_(environment), membership_(membership), poller_(poller) {}

  // Puts a gate in front of the ticket's operation, if one is due.
  void admit(Ticket& ticket);
  // Before each further kernel of the same operation.
  void admit_next_kernel(const Ticket& ticket);

  // The work between two gates, and the length of a slice.
  Nanos interval() const;
  bool holds_on_host() const { return environment_.has_thread_clients || !waits_work_; }
  // The gate word as the GPU sees it, or zero if it can't. It stays valid while the caller's ticket
  // is unfinished.
  CUdeviceptr address(const Context& context);

  // Lets go of the gate word after the client's slot has moved. Polling must not be paused.
  void follow_slot();
  // A context's end undoes the pinning that was done in it.
  void drop(const Context& context);

 private:
  // The slot's page, at an address of its own that the driver has pinned.
  struct Pin {
    Mapping page;
    const Context* context;
    uint64_t generation;
    Nanos given_up = Clock::kNever;
    std::vector<CUstream> openers;
  };

  void wait(StreamQueue& queue, WorkClass work, std::optional<WorkClass> gate);
  void hold_on_host(WorkClass work);
  void keep_queue_short();
  void open_from_gpu(Pin& pin, CUdeviceptr word);

  const Settings& settings_;
  Environment& environment_;
  const Driver& driver_ = environment_.driver;
  Membership& membership_;
  Poller& poller_;

  BriefMutex spacing_;  // Guards each queue's spacer.
  std::mutex pinning_;
  std::list<Pin> pins_;  // The last is in use, unless the address is zero.
  std::atomic<CUdeviceptr> address_ = 0;
  std::atomic<bool> waits_work_ = true;
};

}  // namespace sluice::share
