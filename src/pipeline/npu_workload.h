#pragma once

#include "npu/compiler.h"
#include "sluice/npu.h"

namespace sluice::npu {

// Imports and calibrates a model. The result serves any hardware and any QConfig.
Workload load_workload(const Source& model, const CompileOptions& options);

Effort effort_of(const CompileOptions& options);

}  // namespace sluice::npu
