#pragma once

#include "npu/compiler.h"
#include "sluice/npu.h"

namespace sluice::npu {

// Imports and calibrates a model. The result serves any hardware and any QConfig, but weights under
// 8 bits are more accurate if it is made for them.
Workload load_workload(const Source& model, const CompileOptions& options,
                       bool for_narrow_weights = false);

Effort effort_of(const CompileOptions& options);

}  // namespace sluice::npu
