#include "share/profile/catalog.h"

#include <algorithm>

namespace sluice::share {

Profile* Catalog::find(uint64_t key) {
  if (const auto found = by_key_.find(key); found != by_key_.end()) return found->second;
  return by_key_.size() >= kMostShapes ? &unknown_ : nullptr;
}

Profile& Catalog::add(uint64_t key, Profile described) {
  // One kernel has several handles: a launch and a graph node name it differently.
  if (const auto known = by_id_.find(described.id); known != by_id_.end()) {
    return *(by_key_[key] = known->second);
  }
  Profile& profile = profiles_.emplace_back(std::move(described));
  if (const auto saved = saved_.find(profile.id); saved != saved_.end()) {
    const SavedKernel& kernel = saved->second;
    profile.sm_needed = kernel.sm_needed;
    profile.demand = {kernel.duration, static_cast<double>(kernel.sm_needed) / sm_count_,
                      kernel.bound};
  }
  if (profile.first_launch_at > 0) {
    calls_by_first_launch_.emplace(std::string_view(profile.id).substr(profile.first_launch_at),
                                   &profile);
  }
  return *(by_key_[key] = by_id_[profile.id] = &profile);
}

void Catalog::unlearn(uint64_t key) {
  if (const auto found = by_key_.find(key); found != by_key_.end()) found->second->unlearn();
}

Demand Catalog::worst_demand(const Profile& kernel) const {
  Demand worst = kernel.demand;
  for (auto [call, end] = calls_by_first_launch_.equal_range(kernel.id); call != end; ++call) {
    if (call->second->demand.duration > worst.duration) worst = call->second->demand;
  }
  // It may be a guess, and so doesn't make untimed work count as timed.
  if (worst.duration > 0ns) worst.duration = std::max(worst.duration, kernel.longest_captured);
  return worst;
}

std::optional<Nanos> Catalog::longest_variant(uint64_t call) const {
  std::optional<Nanos> longest;
  for (auto [variant, end] = variants_.equal_range(call); variant != end; ++variant) {
    if (!variant->second->is_settled()) return std::nullopt;
    longest = std::max(longest.value_or(0ns), variant->second->demand.duration);
  }
  return longest;
}

void Catalog::mark_cut(uint64_t call) {
  for (auto [variant, end] = variants_.equal_range(call); variant != end; ++variant)
    variant->second->explain(nullptr);
}

void Catalog::learn(Profile& profile, Nanos timing) {
  if (&profile == &unknown_) return;
  profile.learn(timing);

  const auto duration = [](const Profile* of) { return of ? of->demand.duration : 0ns; };
  if (std::find(longest_.begin(), longest_.end(), &profile) == longest_.end() &&
      duration(&profile) > duration(longest_.back())) {
    longest_.back() = &profile;
  }
  std::sort(longest_.begin(), longest_.end(),
            [&](const Profile* a, const Profile* b) { return duration(a) > duration(b); });
}

void Catalog::export_to(SavedKernels& saved) const {
  for (const Profile& profile : profiles_) {
    if (profile.kind == Kind::kGraph || profile.demand.duration <= 0ns) continue;
    saved[profile.id] = {profile.demand.duration, profile.sm_needed, profile.demand.bound};
  }
}

}  // namespace sluice::share
