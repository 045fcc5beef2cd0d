// A process's start and end. routing.cpp says whose each stream's work is.

#include "share/engine/process.h"

#include <pthread.h>

#include "share/engine/ending.h"
#include "share/private_code.h"
#include "support/error.h"

namespace sluice::share {
namespace {

constexpr Nanos kTracePeriod = 200ms;
constexpr Nanos kSavePeriod = 10s;  // A server seldom exits normally.

// A file that has gone bad is no reason to stop scheduling.
template <class Action>
void use_file(Action action) {
  static std::atomic<bool> warned = false;
  try {
    action();
  } catch (const std::exception& error) {
    if (!warned.exchange(true)) log::warn("{}", error.what());
  }
}

}  // namespace

Process::Process() {
  if (started_as_client()) own_tenant_ = &tenants_.emplace_back(settings_);
  if (!settings_.profile.empty()) {
    use_file([&] { surroundings_.saved_kernels = load_profile(settings_.profile); });
  }
  if (!settings_.trace.empty()) {
    use_file([&] { surroundings_.trace = std::make_unique<Trace>(settings_.trace); });
  }
  if (surroundings_.trace || !settings_.profile.empty()) {
    scribe_.start("sluice-files", [this] {
      keep_files(false);
      return kTracePeriod;
    });
  }
  if (settings_.wants_private_code) {
    copyist_.start("sluice-code", [this] { return keep_code_private(); });
  }
}

Process* Process::start(bool required) {
  static std::mutex starting;
  const std::lock_guard lock(starting);
  if (state_ == State::kOff) return nullptr;
  if (instance_) return instance_;
  if (!required && !started_as_client()) {
    state_ = State::kIdle;
    return nullptr;
  }
  instance_ = new Process;
  pthread_atfork([] { instance_->mutex_.lock(); }, [] { instance_->mutex_.unlock(); },
                 after_fork_in_child);
  state_ = State::kOn;
  return instance_;
}

Process& Process::require() {
  Process* process = start(true);
  if (!process) fail<Error>("scheduling has stopped in this process");
  return *process;
}

void Process::give_up(const char* cause) {
  const State before = state_.exchange(State::kOff);
  if (before == State::kOff) return;
  log::warn("{}; calls now pass straight to the driver", cause);
  if (before != State::kOn) return;
  for (Client* client : instance_->clients()) client->seat().leave();
}

// CUDA is of no use in a forked child, and our threads are not there.
void Process::after_fork_in_child() {
  state_ = State::kOff;
  for (Client& client : instance_->clients_) client.seat().roster().disown();
  instance_->mutex_.unlock();
  stop_guarding_the_end();
}

void Process::at_exit() {
  if (!is_guarded_process()) return;
  drain_if_under_mps();
  state_ = State::kOff;
  for (Client* client : instance_->clients()) {
    client->stop();
    client->poll();
  }
  instance_->copyist_.stop();
  instance_->scribe_.stop();
  instance_->keep_files(true);
  die_of_pending_signal();
}

void Process::keep_files(bool is_last) {
  if (surroundings_.trace) use_file([&] { surroundings_.trace->flush(); });
  if (settings_.profile.empty() || (!is_last && now() - last_save_ < kSavePeriod)) return;
  last_save_ = now();
  SavedKernels kernels;
  for (Client* client : clients()) client->export_profiles(kernels);
  use_file([&] { save_profile(settings_.profile, std::move(kernels)); });
}

// A program keeps reaching new code for as long as it warms up.
Nanos Process::keep_code_private() {
  try {
    const size_t copied = make_code_private();
    if (copied == 0) return 10s;
    log::debug("{} more bytes of code are private", copied);
    return 1s;
  } catch (const std::exception& error) {
    log::warn("{}; the program's code stays shared", error.what());
    copyist_.stop();
    return 0ns;
  }
}

Client& Process::client(Tenant& tenant, const Gpu& gpu) {
  if (const auto found = tenant.clients.find(&gpu); found != tenant.clients.end()) {
    return *found->second;
  }
  // Now that CUDA has started, this runs before CUDA's own exit handlers.
  if (clients_.empty()) std::atexit(at_exit);
  has_several_clients_ = !clients_.empty();
  guard_the_end(gpu.under_mps);
  Client& added = clients_.emplace_back(tenant.settings, gpu, surroundings_);
  added.seat().stay_until(tenant.stays_until);
  return *(tenant.clients[&gpu] = &added);
}

std::vector<Client*> Process::clients() {
  const std::lock_guard lock(mutex_);
  std::vector<Client*> all;
  all.reserve(clients_.size());
  for (Client& client : clients_) all.push_back(&client);
  return all;
}

void Process::before_capture() {
  const std::lock_guard lock(capture_start_);
  ++surroundings_.captures;
  for (Client* client : clients()) client->seal();
}

}  // namespace sluice::share
