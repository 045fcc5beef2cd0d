#include "npu/import/sources.h"

#include <algorithm>
#include <numeric>

#include "graph/builder.h"

namespace sluice::npu {
namespace {

using graph::Op;

int quantized_bits(const graph::Node& node, DType dtype) {
  const int bits = node.get<graph::Quantizing>().bits;
  return bits > 0 ? bits : static_cast<int>(8 * size_of(dtype));
}

// The NPU's integers are signed, so unsigned ones and their zero points move down by this.
int32_t unsigned_shift(DType dtype, int bits) { return is_unsigned(dtype) ? 1 << (bits - 1) : 0; }

}  // namespace

std::optional<View> apply_view(const graph::Node& node, const View& view) {
  const Ints shape = graph::evaluate(node.type.shape);
  View result{view.offset, shape, view.strides};
  switch (node.op) {
    case Op::kReshape: return view.reshaped(shape);
    case Op::kBroadcast: return broadcast_view(view, shape);
    case Op::kPermute: return view.permuted(node.get<graph::Axes>().axes);
    case Op::kSlice: {
      const auto& [starts, steps] = node.get<graph::Slicing>();
      for (int axis = 0; axis < view.rank(); ++axis) {
        if (steps[axis] < 0) return std::nullopt;
        result.offset += starts[axis].value() * view.strides[axis];
        if (shape[axis] > 1) result.strides[axis] *= steps[axis];
      }
      return result;
    }
    default: {
      const auto& [axis, step, dilation] = node.get<graph::Unfolding>();
      result.strides.push_back(view.strides[axis] * dilation);
      result.strides[axis] *= step;
      return result;
    }
  }
}

Ref ConstantImporter::import(graph::Value node) {
  if (const auto found = known_.find(node->id); found != known_.end()) return found->second;
  const Ref ref = import_anew(node);
  return known_[node->id] = ref;
}

Ref ConstantImporter::import_anew(graph::Value node) {
  if (graph::is_view(node->op)) {
    const Ref base = import(node->operands[0]);
    if (const std::optional<View> view = apply_view(*node, base.view)) return base.with(*view);
  }
  if (node->op == Op::kCast && node.dtype() == DType::kFloat32 &&
      is_half(node->operands[0].dtype())) {
    return import(node->operands[0]);
  }
  if (node->op == Op::kFull) {
    graph::Graph single;
    const graph::Value element =
        graph::full(single, {node.dtype(), {}}, node->get<graph::Fill>().value);
    const Ref ref = store(node->name, NodeEvaluator()(element));
    return ref.with(broadcast_view(ref.view, graph::evaluate(node.shape())));
  }
  if (node->op == Op::kIota) {
    const Ints shape = graph::evaluate(node.shape());
    const int axis = node->get<graph::Axis>().axis;
    Ints counts(shape[axis]), strides(shape.size());
    std::iota(counts.begin(), counts.end(), 0);
    strides[axis] = 1;
    return store(node->name, Tensor::of({shape[axis]}, counts)).with({0, shape, strides});
  }
  Ref ref = store(node->name, evaluate_(node));
  if (node->op == Op::kDequantize) ir_.tensors[ref.tensor].given_scales = scales_of(*node);
  return ref;
}

Ref ConstantImporter::store(const std::string& name, const Tensor& data) {
  return {ir_.add({.name = name,
                   .kind = IrTensor::Kind::kConstant,
                   .cols = data.numel(),
                   .integral = !is_floating(data.dtype()),
                   .data = data}),
          View::dense(data.shape())};
}

std::optional<GivenScales> ConstantImporter::scales_of(const graph::Node& dequantize) {
  const DType dtype = dequantize.operands[0].dtype();
  const int bits = quantized_bits(dequantize, dtype);
  if (bits > 16) return std::nullopt;  // A bias, which stays a float.
  const auto& quantizing = dequantize.get<graph::Quantizing>();
  GivenScales given{.type = cmdq::integer_type(bits),
                    .scales = evaluate_(dequantize.operands[1]).to_vector<float>(),
                    .zero_points = evaluate_(dequantize.operands[2]).to_vector<float>(),
                    .shape = graph::evaluate(dequantize.type.shape),
                    .axis = quantizing.axis,
                    .block_size = quantizing.block_size};
  for (float& zero_point : given.zero_points) zero_point -= unsigned_shift(dtype, bits);
  return given;
}

Format ConstantImporter::format_of(const graph::Node& quantize) {
  const DType dtype = quantize.type.dtype;
  const int bits = quantized_bits(quantize, dtype);
  return {cmdq::integer_type(bits), evaluate_(quantize.operands[1]).to_vector<float>()[0],
          evaluate_(quantize.operands[2]).to_vector<int32_t>()[0] - unsigned_shift(dtype, bits)};
}

}  // namespace sluice::npu
