#pragma once

#include <vector>

#include "cmdq/reports/histogram.h"
#include "cmdq/simulator/simulation.h"

namespace sluice::cmdq {

// For each SPM bank, its live bytes times the cycles that they live, from the start of the run.
// Bytes live from the start of the command that writes them to the end of the last that reads them.
std::vector<Histogram> spm_occupancy(const TimedRun& run, int64_t windows);

}  // namespace sluice::cmdq
