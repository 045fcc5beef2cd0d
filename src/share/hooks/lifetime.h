#pragma once

#include "share/runtime/submit.h"

// The one Process of a program. It is made at the first use of the GPU and never destroyed, since
// the program's threads may outlive its static objects.
namespace sluice::share {

// The driver that the program has loaded, past our hooks. We never load it.
const Driver& driver();

// Null unless the program is a client or has thread clients, and in a forked child.
Process* started_process() noexcept;
// For thread clients, which need no `sluice run`. Throws if the settings are bad.
Process& require_process();

// Runs Sluice's part of a hooked call, and gives its result or else an empty one. The program's
// call goes ahead whatever happens here.
template <class Action, class Result = std::invoke_result_t<Action, Process&>>
Result attempt(Action&& action) noexcept {
  Process* process = started_process();
  try {
    if (process && process->is_scheduling()) return action(*process);
  } catch (const std::exception& error) {
    process->stop_scheduling(error.what());
  }
  return Result();
}

}  // namespace sluice::share
