#pragma once

#include "npu/import/nodes.h"
#include "npu/ir.h"

// Graph nodes that need no layer: views, constants, and the scales of a QDQ model.
namespace sluice::npu {

// What a view op makes of its operand's view. Nothing if the data has to move for it.
std::optional<View> apply_view(const graph::Node& node, const View& view);

// A node that depends on no input, as a view of a constant tensor. Weights are never copied.
class ConstantImporter {
 public:
  explicit ConstantImporter(Ir& ir) : ir_(ir) {}

  Ref import(graph::Value node);
  Tensor evaluate(graph::Value node) { return evaluate_(node); }
  // The format that a Quantize node, with one scale, gives.
  Format format_of(const graph::Node& quantize);

 private:
  Ref import_anew(graph::Value node);
  Ref store(const std::string& name, const Tensor& data);
  std::optional<GivenScales> scales_of(const graph::Node& dequantize);

  Ir& ir_;
  NodeEvaluator evaluate_;
  std::unordered_map<int, Ref> known_;
};

}  // namespace sluice::npu
