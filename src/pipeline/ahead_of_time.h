#pragma once

#include "pipeline/compiled_folder.h"

namespace sluice::onnx {

// Variants that between them serve the sizes that `bindings` leaves open, as far as a bounded
// search finds. An InputError names a node that needs one of those sizes fixed.
Variants cover_open_sizes(const Model& model, const Bindings& bindings, const Engine& engine);

}  // namespace sluice::onnx
