#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "graph/transform.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

Value apply(Op op, Value x) { return elementwise(op, {x}); }
Value widened(Value x) { return is_half(x.dtype()) ? cast(x, DType::kFloat32) : x; }

Value count_of(Value x, const std::vector<int>& axes) {
  Size count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return full(x.graph(), {x.dtype(), reduced_shape(x.shape(), axes)}, count);
}

// Where the truncated remainder `r` of a division by `b` differs from the floored one.
Value rounded_up(Value r, Value b) { return ne(r, 0) & ne(lt(r, 0), lt(b, 0)); }

Value floored_quotient(Value a, Value b) {
  const Value remainder = a % b;
  const Value excess = cast(rounded_up(remainder, b), a.dtype());
  if (!is_floating(a.dtype())) return a / b - excess;
  // floor(a / b) would be wrong where the division rounds up to a whole number, as in 1.0 // 0.1.
  const Value quotient = apply(Op::kRound, (a - remainder) / b - excess);
  const Value plain = a / b;
  const Value signed_zero = minimum(maximum(plain, -1), 1) * 0;
  return where(eq(b, 0), plain, where(eq(quotient, 0), signed_zero, quotient));
}

Value gathered(Value x, Value indices, int axis, const Shape& shape) {
  std::vector<int> follows = axis_range(0, x.rank());
  for (int later = axis + 1; later < x.rank(); ++later) follows[later] += indices.rank() - 1;
  follows[axis] = Indexing::kIndexed;
  const Shape aligned = taken_shape(Shape(x.rank(), 1), indices.shape(), axis);
  return gather(x, {reshape(indices, aligned)}, follows, shape);
}

Value below_maximum(Value x, int axis) { return x - reduce(Reducer::kMax, x, {axis}); }

// Over the axes from `axis` on. A mean is rounded, which shifts a whole row alike. In a very long
// row that shift would be most of the error, and a second pass takes it out.
Value centered(Value x, int axis) {
  constexpr int64_t kVeryLong = 1 << 20;
  const std::vector<int> axes = axis_range(axis, x.rank());
  const Value once = x - mean(x, axes);
  const Size length = product(std::span(x.shape()).subspan(axis));
  return length.constant().value_or(0) < kVeryLong ? once : once - mean(once, axes);
}

Value unit_rms(Value x, const Normalizing& norm) {
  return x * apply(Op::kRsqrt, mean(x * x, axis_range(norm.axis, x.rank())) + norm.epsilon);
}

Value batch_normalized(std::span<const Value> in, const Normalizing& norm) {
  const Value x = in[0];
  const auto parameter = [&](int i) { return cast(in[i], x.dtype()); };
  const auto spread = [&](Value vector) { return broadcast_along(vector, x.shape(), norm.axis); };
  const Value scale = parameter(1) * apply(Op::kRsqrt, parameter(4) + norm.epsilon);
  return (x - spread(parameter(3))) * spread(scale) + spread(parameter(2));
}

Value summed_products(Value a, Value b) {
  return reduce(Reducer::kSum, unsqueeze(a, -1) * unsqueeze(b, -3), {-2}, false);
}

// x [N, C, spatial...] as [N, C, windows..., kernel...], with `fill` wherever x ends.
Value windows_of(Value x, const Window& window, const Shape& result, const Scalar& fill) {
  Shape before(x.rank(), 0), after(x.rank(), 0);
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    before[i + 2] = window.pad_before[i];
    const Size reach = (result[i + 2] - 1) * window.strides[i] + window_span(window, i);
    after[i + 2] =
        window.ceil_mode ? max(reach - before[i + 2] - x.shape()[i + 2], 0) : window.pad_after[i];
  }
  x = pad(x, before, after, fill);
  for (int i = 0; i < std::ssize(window.kernel); ++i) {
    Shape shape = with_size(x.shape(), i + 2, result[i + 2]);
    shape.emplace_back(window.kernel[i]);
    x = x.graph().add(Op::kUnfold, {x}, Unfolding{i + 2, window.strides[i], window.dilations[i]},
                      {x.dtype(), shape});
  }
  return x;
}

Value pooled(Reducer reducer, Value x, const Window& window, const Shape& result) {
  const Value windows = windows_of(x, window, result, identity_of(reducer, x.dtype()));
  return reduce(reducer, windows, axis_range(x.rank(), windows.rank()), false);
}

// How many elements count in each window of an average pool over x.
Value pool_divisor(Value x, const Window& window, const Shape& result) {
  Value divisor;
  for (int i = 0; i < std::ssize(window.kernel); ++i) {
    const int64_t before = window.pad_before[i], after = window.pad_after[i];
    Value count = full(x.graph(), {DType::kInt64, {result[i + 2]}}, window.kernel[i]);
    if (window.ceil_mode || (!window.count_padding && before + after > 0)) {
      const Value start = iota(x.graph(), {result[i + 2]}, 0) * window.strides[i] - before;
      const auto taps_below = [&](const Size& limit) {
        const int64_t dilation = window.dilations[i];
        return minimum(maximum(limit + (dilation - 1) - start, 0) / dilation, count);
      };
      count = window.count_padding ? taps_below(x.size(i + 2) + after)
                                   : taps_below(x.size(i + 2)) - taps_below(0);
    }
    count = broadcast_along(count, result, i + 2);
    divisor = divisor ? divisor * count : count;
  }
  return cast(divisor, x.dtype());
}

// One matmul for each group, of its weights with its windows laid out as columns.
Value convolved(Value x, Value weight, const Window& window, const Shape& result) {
  const int rank = x.rank();
  std::vector<int> kernel_first = axis_range(0, 2 * rank - 2);
  std::rotate(kernel_first.begin() + 2, kernel_first.begin() + rank, kernel_first.end());
  const Size depth = product(std::span(weight.shape()).subspan(1));
  const Value columns =
      reshape(permute(windows_of(x, window, result, 0), kernel_first),
              {result[0], window.groups, depth, product(std::span(result).subspan(2))});
  const Value rows = reshape(weight, {window.groups, floor_div(result[1], window.groups), depth});
  return reshape(matmul(rows, columns), result);
}

// Puts `stride - 1` zeros after each element.
Value spaced_out(Value x, int axis, int64_t stride) {
  const Shape none(x.rank() + 1, 0);
  return reshape(pad(unsqueeze(x, axis + 1), none, with_size(none, axis + 1, stride - 1)),
                 with_size(x.shape(), axis, x.size(axis) * stride));
}

Value transposed_as_conv(Value x, Value weight, Value bias, const Window& window) {
  Shape before(x.rank(), 0), after(x.rank(), 0);
  for (int i = 0; i < std::ssize(window.kernel); ++i) {
    if (window.strides[i] > 1) x = spaced_out(x, i + 2, window.strides[i]);
    before[i + 2] = window_span(window, i) - 1 - window.pad_before[i];
    after[i + 2] = window_span(window, i) - window.strides[i] - window.pad_after[i];
    weight = flip(weight, i + 2);
  }
  const Size inputs = floor_div(weight.size(0), window.groups);
  const Value grouped = reshape(weight, taken_shape(weight.shape(), {window.groups, inputs}, 0));
  const Shape swapped =
      with_size(with_size(weight.shape(), 1, inputs), 0, weight.size(1) * window.groups);
  return conv(pad(x, before, after), reshape(transpose(grouped, 1, 2), swapped), bias,
              {.dilations = window.dilations, .groups = window.groups});
}

Value attended(Value q, Value k, Value v, Value mask, const Attending& attending) {
  Value scores = matmul(q, transpose(repeat_heads(k, q.size(1)), 2, 3)) * attending.scale;
  const auto hide_unless = [&](Value seen) {
    scores = where(seen, scores, full_like(scores, kMinusInfinity));
  };
  if (attending.causal) {
    hide_unless(le(iota(q.graph(), scores.shape(), 3), iota(q.graph(), scores.shape(), 2)));
  }
  if (mask && mask.dtype() == DType::kBool) hide_unless(mask);
  if (mask && mask.dtype() != DType::kBool) scores = scores + mask;
  Value weights = softmax(scores, 3);
  if (mask) {
    const Value blind = eq(reduce(Reducer::kMax, scores, {3}), kMinusInfinity);
    weights = where(blind, full_like(weights, 0), weights);
  }
  return matmul(weights, repeat_heads(v, q.size(1)));
}

Value summed_by_attention(Op op, std::span<const Value> in) {
  const auto visible_or = [&](double hidden) {
    return where(in[0], in[1], full_like(in[1], hidden));
  };
  const auto mixed = [&](Value weights) { return matmul(weights, cast(in[2], weights.dtype())); };
  if (op == Op::kWeightedSum) return mixed(visible_or(0));
  const Value scores = visible_or(kMinusInfinity), top = reduce(Reducer::kMax, scores, {-1});
  const Value is_blind = eq(top, kMinusInfinity), shift = where(is_blind, full_like(top, 0), top);
  const Value powers = apply(Op::kExp, scores - shift), total = reduce(Reducer::kSum, powers, {-1});
  if (op == Op::kLogSumExp) return shift + apply(Op::kLog, total);
  return mixed(powers) / where(is_blind, full_like(total, 1), total);
}

// A scale or zero point, for each element of a tensor of `shape`.
Value per_element(Value parameter, const Shape& shape, const Quantizing& quantizing) {
  const auto [axis, block, bits] = quantizing;
  if (parameter.rank() == 0) return parameter;
  if (block == 0) return broadcast_along(parameter, shape, axis);
  const Value single = unsqueeze(parameter, axis + 1);
  const Value repeated = broadcast_to(single, with_size(single.shape(), axis + 1, block));
  return slice(reshape(repeated, with_size(shape, axis, parameter.size(axis) * block)), axis, 0,
               shape[axis]);
}

Value quantized(Value x, Value scale, Value zero_point, const Quantizing& quantizing) {
  const DType dtype = zero_point.dtype();
  const int bits = quantizing.bits > 0 ? quantizing.bits : static_cast<int>(8 * size_of(dtype));
  const double levels = std::ldexp(1.0, bits);
  const double lowest = is_unsigned(dtype) ? 0 : -levels / 2;
  Value steps = apply(Op::kRound, x / per_element(scale, x.shape(), quantizing));
  if (bits > 16) steps = cast(steps, DType::kFloat64);
  steps = steps + cast(per_element(zero_point, x.shape(), quantizing), steps.dtype());
  return minimum(maximum(steps, lowest), lowest + levels - 1);
}

Value dequantized(Value q, Value scale, Value zero_point, const Quantizing& quantizing) {
  const DType exact = size_of(q.dtype()) <= 2 ? DType::kInt32 : DType::kInt64;
  const Value steps = cast(q, exact) - cast(per_element(zero_point, q.shape(), quantizing), exact);
  return cast(steps, scale.dtype()) * per_element(scale, q.shape(), quantizing);
}

Value expand_composite(const Node& node, std::span<const Value> in) {
  const Value x = in[0];
  const Value last_if_three = in.size() == 3 ? in[2] : Value();
  const Shape& shape = node.type.shape;
  switch (node.op) {
    case Op::kRelu: return maximum(x, 0);
    case Op::kSigmoid: return 1 / (1 + apply(Op::kExp, -x));
    case Op::kSilu: return x / (1 + apply(Op::kExp, -x));
    case Op::kGelu: return x * 0.5 * (1 + apply(Op::kErf, x * (std::numbers::sqrt2 / 2)));
    case Op::kGeluTanh: {
      constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
      return x * 0.5 * (1 + apply(Op::kTanh, x * (kSlope + x * x * (kSlope * 0.044715))));
    }
    case Op::kFloorDiv: return floored_quotient(x, in[1]);
    case Op::kMod: {
      const Value remainder = x % in[1];
      return where(rounded_up(remainder, in[1]), remainder + in[1], remainder);
    }
    case Op::kMulAdd: return x * in[1] + in[2];
    case Op::kAddSigmoid: return apply(Op::kSigmoid, x + in[1]);
    case Op::kMulAddSigmoid: return apply(Op::kSigmoid, x * in[1] + in[2]);
    case Op::kTake: return gathered(x, in[1], node.get<Axis>().axis, shape);
    case Op::kMean: {
      const std::vector<int>& axes = node.get<Axes>().axes;
      return reduce(Reducer::kSum, x, axes) / count_of(x, axes);
    }
    case Op::kSoftmax: {
      const int axis = node.get<Axis>().axis;
      const Value powers = apply(Op::kExp, below_maximum(x, axis));
      return powers * (1 / reduce(Reducer::kSum, powers, {axis}));
    }
    case Op::kLogSoftmax: {
      const int axis = node.get<Axis>().axis;
      const Value shifted = below_maximum(x, axis);
      return shifted - apply(Op::kLog, reduce(Reducer::kSum, apply(Op::kExp, shifted), {axis}));
    }
    case Op::kLayerNorm: {
      const auto& norm = node.get<Normalizing>();
      return unit_rms(centered(x, norm.axis), norm) * in[1] + in[2];
    }
    case Op::kRmsNorm: return unit_rms(x, node.get<Normalizing>()) * in[1];
    case Op::kBatchNorm: return batch_normalized(in, node.get<Normalizing>());
    case Op::kMatMul: {
      const Value result = summed_products(x, in[1]);
      return last_if_three ? result + last_if_three : result;
    }
    case Op::kConv: {
      const Value result = convolved(x, in[1], node.get<Window>(), shape);
      return last_if_three ? result + broadcast_along(last_if_three, shape, 1) : result;
    }
    case Op::kConvTranspose: return transposed_as_conv(x, in[1], last_if_three, node.get<Window>());
    case Op::kMaxPool: return pooled(Reducer::kMax, x, node.get<Window>(), shape);
    case Op::kAvgPool: {
      const auto& window = node.get<Window>();
      return pooled(Reducer::kSum, x, window, shape) / pool_divisor(x, window, shape);
    }
    case Op::kAttention:
      return attended(x, in[1], in[2], in.size() == 4 ? in[3] : Value(), node.get<Attending>());
    case Op::kContraction: return matmul(x, transpose(in[1], -2, -1), last_if_three);
    case Op::kWeightedSum:
    case Op::kSoftmaxSum:
    case Op::kLogSumExp: return summed_by_attention(node.op, in);
    case Op::kQuantize: return quantized(x, in[1], in[2], node.get<Quantizing>());
    case Op::kDequantize: return dequantized(x, in[1], in[2], node.get<Quantizing>());
    default: fail<InternalError>("{} has no decomposition", node.op);
  }
}

}  // namespace

Value decomposition(const Node& node, std::span<const Value> operands) {
  // Halves widen once and round once. Ops that only choose among elements need neither.
  const bool chooses = node.op == Op::kTake || node.op == Op::kMaxPool || node.op == Op::kRelu;
  std::vector<Value> in(operands.begin(), operands.end());
  if (!chooses) std::ranges::transform(in, in.begin(), widened);
  if (node.type.dtype == DType::kInt32 && (node.op == Op::kMatMul || node.op == Op::kConv)) {
    for (Value& factor : in) factor = cast(factor, DType::kInt32);
  }
  return reshape(cast(expand_composite(node, in), node.type.dtype), node.type.shape);
}

Graph decompose(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  bool expanded = false;
  const Rebuilder expand = [&](Graph&, const Node& node, std::span<const Value> operands) {
    if (!is_composite(node.op) || (keep && keep(node))) return Value();
    expanded = true;
    return decomposition(node, operands);
  };
  Graph result = rebuild(graph, expand);
  while (std::exchange(expanded, false)) result = rebuild(result, expand);
  return result;
}

}  // namespace sluice::graph
