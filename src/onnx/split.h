#pragma once

#include "onnx/importer.h"

namespace sluice::onnx {

// A model in two parts: all that has fixed shapes, and what follows a node whose shape or branch
// depends on data, such as NonZero or NonMaxSuppression.
struct SplitModel {
  Model head;                            // It also gives what the tail reads of it.
  std::string tail;                      // A serialized model. Empty if no output needs it.
  std::vector<std::string> tail_inputs;  // Inputs and outputs of the head.
  std::vector<const NodeDef*> causes;    // In the model that was split.
  size_t tail_nodes = 0;
};

// ValuesNeeded if an integer input decides a shape: it is more likely a size than data.
SplitModel split_at_dynamic_shapes(const Model& model, const Bindings& bindings);

}  // namespace sluice::onnx
