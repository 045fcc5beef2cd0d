#pragma once

#include "npu/accuracy/comparison.h"

namespace sluice::npu {

// `qconfig` with some layers widened, so that every output has at least this cosine with the float
// model's on the samples. It widens first what buys the most accuracy for the fewest cycles.
QConfig widen_until(double min_cosine, const Workload& workload, const cmdq::Hardware& hardware,
                    const QConfig& qconfig, const Samples& samples);

}  // namespace sluice::npu
