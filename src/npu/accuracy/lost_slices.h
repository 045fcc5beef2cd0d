#pragma once

#include <string>
#include <vector>

#include "npu/compiler.h"

namespace sluice::npu {

// An output can be right on the whole while a slice of small values in it is noise. So this runs
// the program on a few calibration samples, and gives a message for each output with such a slice.
std::vector<std::string> find_lost_slices(const Workload& workload, const cmdq::Program& program);

}  // namespace sluice::npu
