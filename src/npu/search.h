#pragma once

#include "npu/back_end.h"

namespace sluice::npu {

// -O2. Climbs from the -O1 strategy by seeded random changes to tile shapes, loop order, fusion and
// prefetch distance, and keeps those that make the schedule shorter.
//
// `seconds` buys a fixed amount of work, which a present-day core does in about half that time, so
// the result repeats. Only a machine too slow for that is stopped by the clock, with a warning.
Strategy search_strategy(const BackEnd& back_end, uint64_t seed, double seconds);

}  // namespace sluice::npu
