#pragma once

#include <span>
#include <vector>

#include "runtime/memory_plan.h"

namespace sluice::runtime {

// Cuts a plan's steps into segments, and gives where each ends.
//
// A segment gets all its memory before its first step and drops none until its last, which is what
// lets it run as one recorded launch. So segments are as long as they can be without raising the
// plan's peak by much. An input's lifetime starts at -1, and an output's ends past the last step.
// A step for which `is_alone` holds is a segment by itself.
std::vector<int> cut_segments(std::span<const Lifetime> buffers, const std::vector<bool>& is_alone);

}  // namespace sluice::runtime
