#pragma once

#include "onnx/importer.h"

namespace sluice::onnx {

struct BoundInput {
  const Port* port;
  graph::Ints shape;
  std::optional<Tensor> constant;
};

// The inputs in the model's order, checked against what it declares.
std::vector<BoundInput> bind_inputs(const Model& model, const Bindings& bindings);

// The named sizes that `bindings` gives, directly or by an input's shape.
std::map<std::string, int64_t> fixed_dims(const Model& model, const Bindings& bindings);

// An InputError if one name stands for two sizes. Exporters reuse names loosely, so this is only
// worth saying once an import has failed.
void check_named_sizes_agree(std::span<const BoundInput> inputs);

}  // namespace sluice::onnx
