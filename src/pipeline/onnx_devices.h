#pragma once

#include <functional>

#include "graph/graph.h"

// Where a Session's graphs run.
namespace sluice::onnx {

// From host tensors to fresh host tensors. Several threads may call it at once.
using Runner = std::function<std::vector<Tensor>(std::span<const Tensor>)>;
// The graph must outlive its runner.
using Compiler = std::function<Runner(const graph::Graph&)>;

// Opens "cpu", "cuda", "cuda:N" or "interpreter".
Compiler compiler_for(std::string_view device);

}  // namespace sluice::onnx
