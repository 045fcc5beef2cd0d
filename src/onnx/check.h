#pragma once

#include "onnx/model.h"

namespace sluice::onnx {

// Sorts the nodes of every body, and refuses undefined names, cycles, recursion and absurd growth.
// Unsupported ops are listed in one UnsupportedError, together with `other_unsupported`.
void check_and_order(Model& model, const std::vector<std::string>& other_unsupported);

}  // namespace sluice::onnx
