#pragma once

#include <optional>
#include <string>

#include "npu/compiler.h"
#include "onnx/model.h"
#include "sluice/npu.h"

namespace sluice::npu {

// Imports and calibrates a model that takes token ids, and past keys and values of any length.
// Nothing if it is another kind of model.
std::optional<Workload> load_decoder(const onnx::Model& model, const std::string& name,
                                     const CompileOptions& options,
                                     Calibration::Options calibrating);

}  // namespace sluice::npu
