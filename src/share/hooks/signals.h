#pragma once

#include "share/runtime/process.h"

// Sluice stands between a client and three kinds of signal, whenever the program sets its handlers:
// - SIGBUS from a truncated state file is mended.
// - A signal that asks the program to end opens its gates, since it may be waiting behind one and
//   so never reach its handler.
// - Under MPS, a process that ends with work in flight can take the other clients down with it. So
//   a signal that would end it waits until the work has drained.
// The program sees only the actions that it set.
namespace sluice::share {

void watch_signals(Process& process, bool under_mps);

// Opens the gates and waits, for a bounded time, until the GPU has finished our work.
void drain_if_under_mps();
// For a process that reaches its exit while it drains for a signal.
void die_of_pending_signal();

}  // namespace sluice::share
