#include "npu/quantize/unlike_parts.h"

#include <algorithm>
#include <cmath>

namespace sluice::npu {
namespace {

// The largest magnitude, or 0 if it is not known.
float largest_magnitude(const Ir& ir, const Calibration& calibration, const Ref& ref) {
  const IrTensor& tensor = ir.tensors[ref.tensor];
  float reach = 0;
  if (tensor.is_constant()) {
    for (const float value : tensor.data.to_vector<float>())
      reach = std::max(reach, std::abs(value));
    return reach;
  }
  const Statistics* seen = calibration.find(ref.statistic);
  if (!seen) seen = calibration.find(tensor.statistic);
  return seen ? seen->values.reach() : 0;
}

// The inputs whose elements lie side by side in the layer's output.
std::span<const Ref> joined_inputs(const Layer& layer) {
  if (layer.kind == Layer::Kind::kCopy) return layer.inputs;
  const bool selects = layer.kind == Layer::Kind::kVector && layer.opcode == cmdq::Opcode::kSelect;
  return selects ? std::span(layer.inputs).subspan(1) : std::span<const Ref>();
}

// Products, norms and softmax mix their inputs. The rest leave a small part small.
bool keeps_parts_apart(const Layer& layer) {
  using enum Layer::Kind;
  const cmdq::Form form = cmdq::info(layer.opcode).form;
  if (layer.kind == kVector) return form != cmdq::Form::kNorm && form != cmdq::Form::kSoftmax;
  return layer.kind == kCopy || layer.kind == kGather || layer.kind == kWindow;
}

}  // namespace

std::vector<Parts> compare_parts(const Ir& ir, const Calibration& calibration) {
  std::vector<Parts> parts(ir.tensors.size());
  if (calibration.empty()) return parts;
  const auto reach = [&](const Ref& ref) { return largest_magnitude(ir, calibration, ref); };
  for (const Layer& layer : ir.layers) {
    float& spread = parts[layer.output].spread;
    for (const Ref& input : layer.inputs) {
      if (ir.tensors[input.tensor].is_constant() || ir.tensors[input.tensor].integral) continue;
      if (keeps_parts_apart(layer)) spread = std::max(spread, parts[input.tensor].spread);
      const float part = reach(input);
      parts[input.tensor].is_split_unevenly |=
          part > 0 && part * Parts::kUnlike < reach({input.tensor});
    }
    if (ir.tensors[layer.output].integral) {
      spread = 1;
      continue;
    }
    float smallest = INFINITY, largest = 0;
    for (const Ref& input : joined_inputs(layer)) {
      const float part = reach(input);
      if (part > 0) smallest = std::min(smallest, part);  // Zeros are exact at any scale.
      largest = std::max(largest, part);
    }
    spread = std::max(spread, largest / smallest);
  }
  return parts;
}

}  // namespace sluice::npu
