#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "gpu/cost_model.h"
#include "share/policy/admission.h"

namespace sluice::share {

enum class Kind : uint8_t { kKernel, kLibraryCall, kCollective, kGraph, kCopy, kMemset };

using gpu::Cost;

Bound bound_of(const Cost& cost);

// What is known of one operation in one launch shape.
struct Profile {
  std::string id;              // The same from run to run, but for graphs.
  size_t first_launch_at = 0;  // Of a call or a declared kernel: where `id` names that launch.
  Kind kind = Kind::kKernel;
  Cost cost;
  int sm_needed = 0;
  int64_t wave = 1;  // Of a kernel: the blocks that the GPU holds at once.
  bool has_many_waves = false;
  Demand demand;
  Nanos longest_captured{};  // Of a kernel: what the longest captured call is to take in it.
  bool is_cut = false;       // The last time that it was worth cutting.
  const char* why_whole = nullptr;

  // Null says that it is cut.
  void explain(const char* reason) { why_whole = reason, is_cut = !reason; }
  // Counts a use, and says whether to time it.
  bool wants_timing();
  // Sharing only ever lengthens a timing, so the estimate is the least of the recent ones.
  void learn(Nanos timing);
  void unlearn();
  bool is_settled() const { return timings_ >= kFirstTimings; }

 private:
  static constexpr uint64_t kFirstTimings = 3;

  uint64_t uses_ = 0;
  uint64_t timings_ = 0;
  std::array<Nanos, 4> recent_{};
};

}  // namespace sluice::share
