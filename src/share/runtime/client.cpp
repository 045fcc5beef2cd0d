#include "share/runtime/client.h"

#include "support/log.h"

namespace sluice::share {
namespace {

// Kernels overlap among the clients of one daemon, which has a folder of its own.
uint64_t mps_domain() {
  struct stat folder{};
  stat(std::string(variable("CUDA_MPS_PIPE_DIRECTORY")).c_str(), &folder);
  return 2 * (folder.st_ino + 1);  // Random ids are odd.
}

}  // namespace

Client::Client(const Settings& settings, const Gpu& gpu, Environment& environment)
    : settings(settings),
      gpu(gpu),
      environment(environment),
      membership(settings, gpu.uuid, gpu.under_mps ? mps_domain() : environment.domain,
                 environment.clock, environment.open_until) {
  rename(settings.name);
  timer = environment.clock.repeat("sluice-poller", [this] {
    try {
      gate.follow_slot();
      const Nanos pause = poller.step();
      profiler.report(this->environment.clock.now());
      return pause;
    } catch (const std::exception& error) {
      log::warn("{}; '{}' now runs unscheduled", error.what(), this->settings.name);
      membership.leave(true);
      return Clock::kNever;
    }
  });
}

void Client::rename(std::string_view name) {
  log::info("'{}' has priority {} on {}{}", name, settings.priority, gpu.uuid,
            gpu.under_mps ? ", under MPS" : "");
  membership.rename(name);
  profiler.start_track(
      fmt::format("{} (priority {}, GPU {})", name, settings.priority, gpu.device));
}

Nanos Client::slice_length(bool is_captured) const {
  if (is_captured) return settings.shortest_slice();
  return settings.may_slice() && membership.company().has_higher ? gate.interval() : 0ns;
}

// Without MPS a higher client couldn't use the SMs that this leaves.
bool Client::should_confine(const KernelLaunch& launch, const Ticket& ticket) {
  const Company company = membership.company();
  if (settings.confinement >= 1 || !gpu.under_mps || !company.has_strict_higher) return false;
  const bool is_reluctant = settings.confines_by_need && company.pressure < Pressure::kPartition;
  const int intervals = is_reluctant ? 8 : 4;
  const Record& record = ticket.record;
  if (record.demand.duration <= intervals * gate.interval() || !launch.may_change_stream() ||
      record.profile->kind == Kind::kCollective || ticket.is_sample ||
      ticket.queue->is_per_thread()) {
    return false;
  }
  // Blocks that the GPU holds all at once may wait for each other.
  return launch.operation().blocks() > profiler.estimate(launch.operation(), nullptr).wave;
}

void Client::wait_while_paused() const {
  while (membership.is_paused() && !environment.is_interrupted())
    environment.clock.sleep(timing::kHeartbeat);
}

}  // namespace sluice::share
