#include <algorithm>

#include "graph/builder.h"
#include "graph/cpu_calls.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

// conv * gain + offset, with a float64 gain and offset for each channel.
struct ScaledSums {
  Value conv, gain, offset;
};

// As a float64 vector, if it varies along no axis but 1. Else null.
Value channel_vector(Value x) {
  const Size channels = x.size(1);
  while (x->op == Op::kBroadcast) x = x->operands[0];
  if (product(x.shape()) != 1 && product(x.shape()) != x.size(1)) return {};
  return broadcast_to(cast(reshape(x, {product(x.shape())}), DType::kFloat64), {channels});
}

// `x` is the copy of `original`, whose graph has these `uses`.
std::optional<ScaledSums> scaled_sums(Value x, Value original, const std::vector<int>& uses,
                                      int steps_left = 8) {
  if (x->op != original->op || uses[original->id] != 1 || x.rank() < 3 || steps_left == 0)
    return {};
  if (x->op == Op::kConv) {
    if (x->operands.size() != 2 || x->operands[0].dtype() != DType::kUInt8 ||
        x->operands[1].dtype() != DType::kInt8)
      return {};
    const Type vector{DType::kFloat64, {x.size(1)}};
    return ScaledSums{x, full(x.graph(), vector, 1), full(x.graph(), vector, 0)};
  }
  if (x->op != Op::kCast && x->op != Op::kAdd && x->op != Op::kSub && x->op != Op::kMul) return {};
  auto sums = scaled_sums(x->operands[0], original->operands[0], uses, steps_left - 1);
  if (!sums) return {};
  if (x->op == Op::kCast) return x.dtype() == DType::kFloat32 ? sums : std::nullopt;
  const Value other = channel_vector(x->operands[1]);
  if (!other) return {};
  if (x->op == Op::kMul) sums->gain = sums->gain * other;
  sums->offset = elementwise(x->op, {sums->offset, other});
  return sums;
}

// Those of a Quantize or Dequantize to or from whole bytes, if each is one known number.
std::optional<std::pair<double, int64_t>> scale_and_zero(const Node& node,
                                                         std::span<const Value> operands) {
  if (size_of(operands[2].dtype()) != 1 || node.get<Quantizing>().bits % 8 != 0) return {};
  const auto scale = uniform_value(operands[1]), zero = uniform_value(operands[2]);
  if (!scale || !scale->real() || !(*scale->real() > 0) || operands[1].dtype() != DType::kFloat32 ||
      !zero || !zero->integer() || !zero->integer()->is_constant())
    return {};
  return std::pair(*scale->real(), zero->integer()->value());
}

Shape strides_with_channels_last(Shape shape) {
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  Shape strides = contiguous_strides(shape);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

Value requantized_conv(const ScaledSums& sums, double scale, int64_t zero, const Type& result) {
  const Value x = sums.conv->operands[0], weight = sums.conv->operands[1];
  const auto& window = sums.conv->get<Window>();
  const auto is_negative = [](int64_t amount) { return amount < 0; };
  if (window.kernel.size() > 3 || product(x.shape()) == 0 || product(weight.shape()) == 0 ||
      std::ranges::any_of(window.pad_before, is_negative) ||
      std::ranges::any_of(window.pad_after, is_negative))
    return {};
  // Ties round to even, so only an even number may be added before rounding.
  const int64_t odd = zero & 1;
  Callee callee{.name = std::string(kRequantizedConv),
                .kind = Callee::Kind::kLibrary,
                .operand_strides = {strides_with_channels_last(x.shape()),
                                    contiguous_strides(weight.shape()),
                                    {1},
                                    {1}},
                .sizes = {odd, window.groups}};
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    callee.sizes.insert(callee.sizes.end(), {window.strides[i], window.dilations[i],
                                             window.pad_before[i], window.pad_after[i]});
  }
  // A channel of dead weights may have no gain. One this small keeps its offset, and nothing else.
  const Value gain = where(eq(sums.gain, 0), full_like(sums.gain, 0x1p-60), sums.gain / scale);
  const Value bias = (sums.offset / scale + (zero - odd)) / gain;
  return call(x.graph(), callee,
              {x, weight, cast(bias, DType::kFloat32), cast(gain, DType::kFloat32)},
              {{result, strides_with_channels_last(result.shape)}})[0];
}

}  // namespace

Graph keep_bytes(const Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  return rebuild(
      graph, [&](Graph& into, const Node& node, std::span<const Value> operands) -> Value {
        if (node.op != Op::kQuantize) return {};
        const auto parameters = scale_and_zero(node, operands);
        if (!parameters) return {};
        const auto [scale, zero] = *parameters;
        Value x = operands[0], original = node.operands[0];

        if (x->op == Op::kMaxPool && x->operands[0]->op == Op::kDequantize) {
          const Node& from = *x->operands[0];
          if (from.operands[0].dtype() != node.type.dtype ||
              scale_and_zero(from, from.operands) != parameters)
            return {};
          return into.add(Op::kMaxPool, {from.operands[0]}, x->attributes, node.type);
        }

        const bool rectifies = x->op == Op::kRelu && uses[original->id] == 1;
        if (rectifies) x = x->operands[0], original = original->operands[0];
        const auto sums = scaled_sums(x, original, uses);
        const Value bytes = sums ? requantized_conv(*sums, scale, zero, node.type) : Value();
        const bool is_lowest = zero == (node.type.dtype == DType::kUInt8 ? 0 : -128);
        return bytes && rectifies && !is_lowest ? maximum(bytes, zero) : bytes;
      });
}

}  // namespace sluice::graph
