#include <algorithm>
#include <utility>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

// (bytes - zero) * scale. Zero and scale may be absent, and are scalars or vectors along `axis`.
struct ByteFactor {
  Value bytes, zero, scale;
  std::optional<int> axis;
};

bool holds_bytes(Value x) { return x.dtype() == DType::kUInt8 || x.dtype() == DType::kInt8; }

// The value of every element, if they are known and all the same.
std::optional<int64_t> common_value(Value x) {
  while (is_view(x->op) || x->op == Op::kCast) x = x->operands[0];
  if (x->op == Op::kFull) {
    const Size* value = x->get<Fill>().value.integer();
    return value ? value->constant() : std::nullopt;
  }
  if (x->op != Op::kConstant) return {};
  const Ints values = x->get<Literal>().tensor.to_vector<int64_t>();
  if (values.empty() || std::ranges::count(values, values[0]) != std::ssize(values)) return {};
  return values[0];
}

std::optional<ByteFactor> with_zero_point(ByteFactor factor, Value spread) {
  while (spread->op == Op::kBroadcast) spread = spread->operands[0];
  for (int axis = 0; axis < spread.rank(); ++axis) {
    if (spread.size(axis) != 1 && std::exchange(factor.axis, axis)) return {};
  }
  factor.zero = reshape(spread, factor.axis ? Shape{spread.size(*factor.axis)} : Shape{});
  return factor;
}

std::optional<ByteFactor> byte_factor(Value x, int views_left = 8) {
  if (x->operands.empty()) return {};
  const Value from = x->operands[0];
  if (x->op == Op::kDequantize) {
    const auto& quantizing = x->get<Quantizing>();
    if (!holds_bytes(from) || quantizing.block_size != 0) return {};
    const Value scale = x->operands[1];
    return ByteFactor{from, x->operands[2], scale,
                      scale.rank() ? std::optional(quantizing.axis) : std::nullopt};
  }
  if (x.dtype() == DType::kInt32 && x->op == Op::kCast && holds_bytes(from))
    return ByteFactor{from};
  if (x.dtype() == DType::kInt32 && x->op == Op::kSub && from->op == Op::kCast) {
    const auto factor = byte_factor(from);
    Value zero = x->operands[1];
    while (is_view(zero->op)) zero = zero->operands[0];
    const bool is_byte = zero->op == Op::kCast && holds_bytes(zero->operands[0]);
    return factor && is_byte ? with_zero_point(*factor, x->operands[1]) : std::nullopt;
  }

  auto factor = is_view(x->op) && views_left ? byte_factor(from, views_left - 1) : std::nullopt;
  if (!factor || (factor->axis && x->op != Op::kPermute)) return {};
  if (factor->axis) {
    const std::vector<int>& axes = x->get<Axes>().axes;
    factor->axis = std::ranges::find(axes, *factor->axis) - axes.begin();
  }
  factor->bytes =
      x.graph().add(x->op, {factor->bytes}, x->attributes, {factor->bytes.dtype(), x.shape()});
  return factor;
}

// The same factor with bytes of `dtype`, and an int32 zero point that is absent if it is 0.
ByteFactor with_sign(ByteFactor factor, DType dtype) {
  Graph& graph = factor.bytes.graph();
  const int64_t shift = factor.bytes.dtype() == dtype ? 0 : dtype == DType::kUInt8 ? 128 : -128;
  if (shift != 0) {
    const Scalar top_bit = dtype == DType::kUInt8 ? -128 : 128;
    factor.bytes = bitcast(factor.bytes ^ full_like(factor.bytes, top_bit), dtype);
  }
  if (const auto zero = factor.zero ? common_value(factor.zero) : 0) {
    factor.zero = *zero == -shift ? Value() : full(graph, {DType::kInt32, {}}, *zero + shift);
  } else {
    factor.zero = cast(factor.zero, DType::kInt32) + shift;
  }
  return factor;
}

class ByteProduct {
 public:
  ByteProduct(const Node& node, const ByteFactor& x, const ByteFactor& weight)
      : node_(node),
        shape_(node.type.shape),
        is_conv_(node.op == Op::kConv),
        x_(with_sign(x, DType::kUInt8)),
        weight_(with_sign(weight, DType::kInt8)),
        attributes_(node.attributes) {
    if (is_conv_ && x_.zero) pad_with_zero_point();
  }

  // sum((x - p) * (w - q)) = sum(x * w) - p * sum(w) - q * (sum(x) - p * depth)
  Value result(Value bias) const {
    const Value w = weight_.bytes;
    Value sums = raw_sums(w, shape_);
    const std::vector<int> terms = is_conv_ ? axis_range(1, w.rank()) : std::vector{w.rank() - 2};
    if (x_.zero) {
      const Value totals = reduce(Reducer::kSum, cast(w, DType::kInt32), terms);
      sums = sums - by_row(x_.zero) * (is_conv_ ? by_column(reshape(totals, {w.size(0)})) : totals);
    }
    if (weight_.zero) {
      Size depth = 1;
      for (const int axis : terms) depth = depth * w.size(axis);
      const Value totals = x_.zero ? input_totals() - by_row(x_.zero) * depth : input_totals();
      sums = sums - by_column(weight_.zero) * totals;
    }
    if (x_.scale) {
      const Value step = x_.scale.rank() ? by_row(x_.scale) * by_column(weight_.scale)
                                         : by_column(x_.scale * weight_.scale);
      sums = cast(sums, node_.type.dtype) * step;
    }
    return bias ? sums + by_column(bias) : sums;
  }

 private:
  int rank() const { return std::ssize(shape_); }
  Value along(Value x, int axis) const {
    return x.rank() == 0 ? x : reshape(x, with_size(Shape(rank(), 1), axis, x.size(0)));
  }
  Value by_row(Value x) const { return along(x, rank() - 2); }
  Value by_column(Value x) const { return along(x, is_conv_ ? 1 : rank() - 1); }

  Value raw_sums(Value weight, const Shape& shape) const {
    return weight.graph().add(node_.op, {x_.bytes, weight}, attributes_, {DType::kInt32, shape});
  }

  Value input_totals() const {
    if (!is_conv_) return reduce(Reducer::kSum, cast(x_.bytes, DType::kInt32), {-1});
    const Size groups = std::get<Window>(attributes_).groups;
    const Ints kernel = evaluate(with_size(weight_.bytes.shape(), 0, groups));
    const Tensor ones = Tensor::of(kernel, std::vector<int8_t>(checked_numel(kernel), 1));
    const Value totals =
        unsqueeze(raw_sums(constant(x_.bytes.graph(), ones), with_size(shape_, 1, groups)), 2);
    return reshape(broadcast_to(totals, with_size(totals.shape(), 2, floor_div(shape_[1], groups))),
                   shape_);
  }

  void pad_with_zero_point() {
    auto& window = std::get<Window>(attributes_);
    Shape before(2), after(2);
    for (int64_t& amount : window.pad_before) before.emplace_back(std::exchange(amount, 0));
    for (int64_t& amount : window.pad_after) after.emplace_back(std::exchange(amount, 0));
    if (before == Shape(rank()) && after == before) return;
    const Value inside = full(x_.bytes.graph(), {DType::kBool, x_.bytes.shape()}, 1);
    x_.bytes = where(pad(inside, before, after), pad(x_.bytes, before, after),
                     cast(x_.zero, DType::kUInt8));
  }

  const Node& node_;
  const Shape& shape_;
  bool is_conv_;
  ByteFactor x_, weight_;
  Attributes attributes_;
};

}  // namespace

Graph multiply_bytes(const Graph& graph) {
  return rebuild(graph, [&](Graph&, const Node& node, std::span<const Value> operands) -> Value {
    const bool is_conv = node.op == Op::kConv;
    if ((!is_conv && node.op != Op::kMatMul) || is_half(node.type.dtype)) return {};
    const auto x = byte_factor(operands[0]);
    const auto weight = x ? byte_factor(operands[1]) : std::nullopt;
    if (!weight) return {};
    // Scales and zero points may not vary within a sum.
    if (x->axis && (is_conv || x->axis != operands[0].rank() - 2)) return {};
    if (weight->axis && weight->axis != (is_conv ? 0 : operands[1].rank() - 1)) return {};
    return ByteProduct(node, *x, *weight).result(operands.size() > 2 ? operands[2] : Value());
  });
}

}  // namespace sluice::graph
