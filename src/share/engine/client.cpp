// A client's set-up, and its scheduler thread.

#include "share/engine/client.h"

#include <algorithm>

#include "share/state_folder.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr uint64_t kMpsDomain = 2;  // Random ids are odd.

constexpr Nanos kIdlePeriod = 10ms;
constexpr Nanos kUnhurriedPeriod = 4ms;
constexpr Nanos kRelaxedPeriod = 1ms;
constexpr Nanos kAttentivePeriod = 25us;
// A query takes the driver's lock, which would slow a thread that is still launching.
constexpr Nanos kLaunchPause = 100us;
constexpr Nanos kLongLaunchPause = 400us;  // Eager PyTorch seldom pauses for this long.
constexpr Nanos kReportPeriod = 10ms;

std::unique_ptr<Roster> open_roster(const Gpu& gpu) {
  try {
    return std::make_unique<Roster>(Roster::path_of(state_folder(), gpu.uuid));
  } catch (const Error& error) {
    log::warn("{}; this process is not scheduled together with others", error.what());
    return std::make_unique<Roster>();
  }
}

}  // namespace

Client::Client(const Settings& settings, const Gpu& gpu, Surroundings& surroundings)
    : settings_(settings),
      gpu_(gpu),
      surroundings_(surroundings),
      seat_(open_roster(gpu), settings, gpu.under_mps ? kMpsDomain : surroundings.domain),
      activity_(settings.slowdown),
      catalog_(surroundings.saved_kernels, gpu.sm_count) {
  log::info("'{}' has priority {} on {}{}", settings.name, settings.priority, gpu.uuid,
            gpu.under_mps ? ", under MPS" : "");
  if (surroundings.trace) {
    surroundings.trace->name_client(track_, fmt::format("{} (priority {}, GPU {})", settings.name,
                                                        settings.priority, gpu.device));
  }
  scheduler_.start("sluice-schedule", [this] {
    try {
      return schedule();
    } catch (const std::exception& error) {
      log::warn("the scheduler stopped: {}", error.what());
      stop();
      return 0ns;
    }
  });
}

void Client::stop() {
  seat_.leave();
  scheduler_.stop();
}

Lane& Client::lane(Context& context, CUstream stream) {
  const Lock lock(mutex_);
  const auto number = static_cast<uint32_t>(lanes_.size() + 1);
  return lanes_.try_emplace({&context, stream}, *this, context, stream, number).first->second;
}

Profile& Client::find_profile(Lock& lock, const Work& work, const Caller* caller) {
  const uint64_t key = key_of(work, caller);
  if (Profile* known = catalog_.find(key)) return *known;
  lock.unlock();
  Profile described = [&] {
    const Blocked loading(this);
    return describe(work, caller, gpu_);
  }();
  lock.lock();
  return catalog_.add(key, std::move(described));
}

Profile Client::profile_of(const Work& work, const Caller* caller) {
  Lock lock(mutex_);
  Profile profile = find_profile(lock, work, caller);
  if (!caller) profile.demand = catalog_.worst_demand(profile);
  return profile;
}

void Client::unlearn(const Work& work) {
  const Lock lock(mutex_);
  catalog_.unlearn(key_of(work, nullptr));
}

void Client::export_profiles(SavedKernels& saved) {
  const Lock lock(mutex_);
  catalog_.export_to(saved);
}

bool Client::has_pending_work() {
  const Lock lock(mutex_);
  return activity_.pending() > 0;
}

Nanos Client::schedule() {
  if (seat_.take_damage_report()) replace_gates();
  Lock lock(mutex_);
  Nanos time = now();
  activity_.coast(last_coast_);
  if (is_poll_due(time)) {
    last_poll_ = time;
    lock.unlock();
    poll();
    lock.lock();
    time = now();
  }
  if (activity_.expire(time)) seat_.set_busy(false, time);
  publish(time);
  if (time - last_report_ >= kReportPeriod) report(time);
  return next_poll_in(time);
}

bool Client::is_poll_due(Nanos time) const {
  const Nanos pause = is_easygoing() ? kLongLaunchPause : kLaunchPause;
  const Nanos period = is_easygoing() ? kIdlePeriod : kRelaxedPeriod;
  return activity_.pending() > 0 &&
         (time - activity_.last_issue() >= pause || time - last_poll_ >= period);
}

Nanos Client::next_poll_in(Nanos time) const {
  // Nobody waits for us, but the feedback has to time our waits for the GPU.
  if (is_easygoing()) return is_poll_due(time) ? kLaunchPause : kRelaxedPeriod;
  if (!activity_.busy()) return kIdlePeriod;
  if (!is_attentive()) return seat_.has_equal() ? kRelaxedPeriod : kUnhurriedPeriod;
  if (activity_.pending() == 0) return activity_.idle_at() - time;
  const Nanos earliest_end = std::max(activity_.last_issue() + kLaunchPause,
                                      time + scaled(activity_.expected_drain() - time, 0.8));
  // Spinning pays only while the end is near.
  const bool is_overdue = time > activity_.expected_drain() + kRelaxedPeriod;
  return std::clamp(earliest_end - time, is_overdue ? Worker::kShortestSleep : kAttentivePeriod,
                    surroundings_.trace ? kLaunchPause : kRelaxedPeriod);
}

// What the others' policy needs.
void Client::publish(Nanos time) {
  Slot& slot = seat_.slot();
  slot.due = activity_.due();
  slot.busy = activity_.busy();
  slot.patience = activity_.patience();
  slot.bound = compute_lead_ > 0ns   ? Bound::kCompute
               : compute_lead_ < 0ns ? Bound::kMemory
                                     : Bound::kUnknown;
  seat_.set_backlogged(activity_.backlogged(time), time);

  // A job that is yet to come has not been measured.
  const Latitude latitude = holds_others() ? activity_.feedback().latitude() : Latitude::kNone;
  if (slot.latitude.exchange(latitude) != latitude) {
    seat_.roster().move_gates(time);
    log::debug("'{}' is slowed by {:.1f}%: latitude {}", settings_.name,
               100 * activity_.feedback().slowdown(), static_cast<int>(latitude));
  }
  if (const Mask gate = slot.gate; surroundings_.trace && gate != traced_gate_) {
    surroundings_.trace->add_gate_change(track_, traced_gate_ = gate, time);
  }
}

// What `sluice top` shows.
void Client::report(Nanos time) {
  last_report_ = time;
  Slot& slot = seat_.slot();
  slot.busy_time = activity_.busy_total(time);
  slot.slowdown = seat_.is_alone() ? 0 : static_cast<float>(activity_.feedback().slowdown());
  for (size_t rank = 0; rank < slot.longest.size(); ++rank) {
    const Profile* profile = catalog_.longest()[rank];
    if (!profile || slot.longest[rank].duration.load() == profile->demand.duration) continue;
    slot.longest[rank].name.store(profile->id);
    slot.longest[rank].duration = profile->demand.duration;
  }
}

}  // namespace sluice::share
