#include "share/hooks/lifetime.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "gpu/loader.h"
#include "share/hooks/signals.h"
#include "share/runtime/private_code.h"
#include "share/runtime/symbols.h"
#include "support/log.h"

namespace sluice::share {
namespace {

std::atomic<Process*> instance = nullptr;
std::atomic<bool> may_start_unasked = true;
std::atomic<bool> is_forked_child = false;
Timer* file_keeper = nullptr;

// A file that has gone bad is no reason to stop scheduling.
void use_file(const std::function<void()>& action) {
  static std::atomic<bool> has_warned = false;
  try {
    action();
  } catch (const std::exception& error) {
    if (!has_warned.exchange(true)) log::warn("{}", error.what());
  }
}

void save_files(Process& process, bool is_last) {
  static Nanos last_save = system_clock().now();
  if (process.environment.trace) use_file([&] { process.environment.trace->flush(); });
  const bool is_due = is_last || system_clock().now() - last_save >= timing::kSavePeriod;
  if (process.settings.profile.empty() || !is_due) return;
  last_save = system_clock().now();
  SavedKernels kernels;
  for (Client* client : process.clients()) client->profiler.export_to(kernels);
  use_file([&] { save_profile(process.settings.profile, std::move(kernels)); });
}

void open_files(Process& process) {
  const std::string &profile = process.settings.profile, &trace = process.settings.trace;
  if (!profile.empty())
    use_file([&] { process.environment.saved_kernels = load_profile(profile); });
  if (!trace.empty()) use_file([&] { process.environment.trace = std::make_unique<Trace>(trace); });
  if (profile.empty() && trace.empty()) return;
  const auto save = [&process] { return save_files(process, false), timing::kTracePeriod; };
  file_keeper = system_clock().repeat("sluice-files", save).release();
}

Nanos keep_code_private() {
  try {
    const size_t copied = make_code_private();
    if (copied > 0) log::debug("{} more bytes of code are private", copied);
    return copied > 0 ? timing::kCodeScanWarm : timing::kCodeScanSettled;
  } catch (const std::exception& error) {
    log::warn("{}; the program's code stays shared", error.what());
    return Clock::kNever;
  }
}

void at_exit() {
  Process* process = instance;
  if (!process) return;
  process->memory.swapper.stop();
  drain_if_under_mps();
  for (Client* client : process->clients()) client->timer->stop();
  process->environment.kernel_copies.stop();
  process->stop_scheduling();
  for (Client* client : process->clients()) client->poller.poll();
  if (file_keeper) file_keeper->stop();
  save_files(*process, true);
  die_of_pending_signal();
}

// Keeps the MPS daemon that `sluice run` started for as long as this process lives, since a worker
// may outlive the command. The mapping holds the lock, and goes to forked children too.
[[gnu::constructor]] void hold_mps_daemon() {
  if (program_invocation_short_name == std::string_view("sluice")) return;  // It forks the keeper.
  const std::string folder(variable("CUDA_MPS_PIPE_DIRECTORY"));
  const Descriptor users(
      folder.empty() ? -1 : open((folder + "/users.lock").c_str(), O_RDONLY | O_CLOEXEC));
  if (users && flock(users.get(), LOCK_SH | LOCK_NB) == 0) {
    std::ignore = mmap(nullptr, kPageSize, PROT_NONE, MAP_PRIVATE, users.get(), 0);
  }
}

void prepare_for_client(const Gpu& gpu) {
  // Now that CUDA has started, this runs before CUDA's own exit handlers.
  [[maybe_unused]] static const int once = std::atexit(at_exit);
  watch_signals(*instance, gpu.under_mps);
}

Process* start(bool is_required) {
  static std::mutex starting;
  const std::lock_guard lock(starting);
  if (instance || (!is_required && !started_as_client())) return instance;
  auto* process = new Process(settings_from_environment(), started_as_client(), driver(),
                              system_clock(), prepare_for_client);
  open_files(*process);
  if (process->settings.wants_private_code) {
    std::ignore = system_clock().repeat("sluice-code", keep_code_private).release();
  }
  // CUDA is of no use in a forked child, and our threads are not there.
  pthread_atfork(nullptr, nullptr,
                 [] { instance = nullptr, is_forked_child = true, may_start_unasked = false; });
  return instance = process;
}

}  // namespace

const Driver& driver() {
  static constinit const Driver table(
      [](const char* name) { return find_symbol(gpu::loaded_driver(), name); });
  return table;
}

Process* started_process() noexcept {
  Process* process = instance.load(std::memory_order_acquire);
  if (process || !may_start_unasked) return process;
  try {
    process = start(false);
  } catch (const std::exception& error) {
    log::warn("{}; this process runs unscheduled", error.what());
  }
  may_start_unasked = process != nullptr;
  return process;
}

Process& require_process() {
  Process* process = is_forked_child ? nullptr : start(true);
  if (!process || !process->is_scheduling()) fail<Error>("scheduling has stopped in this process");
  return *process;
}

}  // namespace sluice::share
