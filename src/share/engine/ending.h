#pragma once

// Under MPS, a process that ends with work in flight can take the other clients down with it.
// So it drains first: on exit, and on SIGINT and SIGTERM. Without MPS, signals are left alone.
namespace sluice::share {

void guard_the_end(bool under_mps);
void stop_guarding_the_end();

// False in a child that shares or copied our memory.
bool is_guarded_process();

// Opens the gates and waits, for a bounded time, until the GPU has finished our work.
void drain_if_under_mps();
// The same, if sending ourselves this signal is about to end the process.
void drain_before_signal(int signal);

// While the process is about to die of a signal, a thread that would launch more waits here.
void wait_if_dying();
void die_of_pending_signal();

}  // namespace sluice::share
