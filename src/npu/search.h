#pragma once

#include "npu/back_end.h"

namespace sluice::npu {

// -O1. Tries a few other settings for the whole model, as far as a small, fixed amount of work
// goes. Leaves the best in `strategy`, and gives its plan.
Plan choose_strategy(const BackEnd& back_end, Strategy& strategy);

// -O2. Climbs from `start` by seeded random changes to tile shapes, loop order, fusion and prefetch
// distance, and keeps those that make the schedule shorter.
//
// `seconds` buys a fixed amount of work, which a present-day core does in about half that time, so
// the result repeats. Only a machine too slow for that is stopped by the clock, with a warning.
Strategy search_strategy(const BackEnd& back_end, const Strategy& start, uint64_t seed,
                         double seconds);

}  // namespace sluice::npu
