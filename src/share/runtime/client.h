#pragma once

#include "share/runtime/gate.h"

namespace sluice::share {

// One client on one GPU. `submit` takes each operation through its parts.
struct Client {
  Client(const Settings& settings, const Gpu& gpu, Environment& environment);

  // What `sluice top` and the trace call it from now on.
  void rename(std::string_view name);
  // Ends a ticket's way, once its operation has been issued or refused.
  void track(Ticket& ticket, bool was_issued) {
    if (poller.close(ticket, was_issued)) timer->wake();
  }

  // How long the pieces of long work should be, or zero to leave it whole. A graph can't be cut
  // later, when a higher client has come, so captured work always is.
  Nanos slice_length(bool is_captured) const;
  // Whether that kernel of the ticket's operation should run on a part of the SMs.
  bool should_confine(const KernelLaunch& launch, const Ticket& ticket);
  // For as long as `sluice pause` says so.
  void wait_while_paused() const;

  const Settings& settings;
  const Gpu& gpu;
  Environment& environment;
  Membership membership;
  Profiler profiler{gpu, environment, membership};
  Poller poller{settings, environment, membership, profiler};
  Gate gate{settings, environment, membership, poller};
  std::unique_ptr<Timer> timer;
};

}  // namespace sluice::share
