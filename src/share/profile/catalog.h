#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "share/profile/profile.h"
#include "share/profile/profile_file.h"

namespace sluice::share {

// The profiles of one client's operations. They never move. It takes no lock.
class Catalog {
 public:
  // Further launch shapes share one profile, whose duration stays unknown.
  static constexpr size_t kMostShapes = 1 << 15;

  Catalog(const SavedKernels& saved, int sm_count) : saved_(saved), sm_count_(sm_count) {}

  // Null if the operation still has to be described and added.
  Profile* find(uint64_t key);
  Profile& add(uint64_t key, Profile described);
  // For an operation that is not to be told from others.
  Profile& unknown() { return unknown_; }
  // For a handle that the driver may reuse.
  void unlearn(uint64_t key);

  // A graph's node doesn't say which call it came from, so it counts as the longest that it may be.
  Demand worst_demand(const Profile& kernel) const;

  // A library call may launch different kernels at one cost, and has a profile for each.
  void add_variant(uint64_t call, Profile& profile) { variants_.emplace(call, &profile); }
  // Nothing until it has run, and all its variants have been timed.
  std::optional<Nanos> longest_variant(uint64_t call) const;

  // It now runs in slices, and its own profiles only keep what it took whole.
  void mark_cut(uint64_t call);

  void learn(Profile& profile, Nanos timing);
  const std::array<const Profile*, 3>& longest() const { return longest_; }
  void export_to(SavedKernels& saved) const;

 private:
  const SavedKernels& saved_;
  int sm_count_;
  std::deque<Profile> profiles_;
  std::unordered_map<uint64_t, Profile*> by_key_;
  std::unordered_map<std::string_view, Profile*> by_id_;
  std::unordered_multimap<std::string_view, const Profile*> calls_by_first_launch_;
  std::unordered_multimap<uint64_t, Profile*> variants_;
  Profile unknown_;
  std::array<const Profile*, 3> longest_{};
};

}  // namespace sluice::share
