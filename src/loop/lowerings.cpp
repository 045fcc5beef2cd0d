// The registry: how each primitive of the graph IR becomes loops.

#include <algorithm>
#include <map>
#include <numbers>

#include "graph/builder.h"
#include "loop/attention.h"
#include "loop/contraction.h"
#include "loop/lowering.h"

namespace sluice::loop {
namespace {

using graph::Node;
using Operands = std::span<const TensorBox>;

// More parts than this are written by several kernels, since each element tests every part.
constexpr size_t kMaxInlinedParts = 8;
constexpr int64_t kMaxUnrolledWindow = 32;

TensorBox lower_input(GraphLowering& lowering, const Node& node, Operands) {
  const auto& [index, strides] = node.get<graph::Placement>();
  Program& program = lowering.program();
  const auto& buffer = program.add_buffer<InputBuffer>({node.type.dtype, node.type.shape, strides});
  program.inputs[index] = &buffer;
  return TensorBox(buffer);
}

TensorBox lower_constant(GraphLowering& lowering, const Node& node, Operands) {
  const auto& [dtype, shape] = node.type;
  if (const auto value = graph::uniform_value(&node)) return {shape, ops::constant(*value, dtype)};
  auto& buffer =
      lowering.program().add_buffer<InputBuffer>({dtype, shape, contiguous_strides(shape)});
  buffer.constant = node.get<graph::Literal>().tensor;
  return TensorBox(buffer);
}

TensorBox lower_full(GraphLowering&, const Node& node, Operands) {
  return {node.type.shape, ops::constant(node.get<graph::Fill>().value, node.type.dtype)};
}

TensorBox lower_iota(GraphLowering&, const Node& node, Operands) {
  return Pointwise::create(node.type.shape, [&](const Indices& indices) {
    return ops::cast(ops::index_value(indices[node.get<graph::Axis>().axis]), node.type.dtype);
  });
}

TensorBox lower_cast(GraphLowering&, const Node& node, Operands x) {
  return cast(x[0], node.type.dtype);
}

TensorBox lower_bitcast(GraphLowering&, const Node& node, Operands x) {
  return {node.type.shape, ops::bitcast(x[0].element(), node.type.dtype)};
}

TensorBox lower_elementwise(GraphLowering&, const Node& node, Operands x) {
  std::vector<Expr> elements;
  for (const TensorBox& operand : x) elements.push_back(operand.element());
  return {node.type.shape, ops::apply(node.op, std::move(elements))};
}

// The activations that a library may absorb stay whole until here.
TensorBox lower_relu(GraphLowering&, const Node& node, Operands x) {
  const Expr zero = ops::constant(0, node.type.dtype);
  return {node.type.shape, ops::apply(Op::kMaximum, {x[0].element(), zero})};
}

TensorBox lower_gelu(GraphLowering&, const Node& node, Operands operands) {
  const Expr x = ops::cast(operands[0].element(), accumulator_type(node.type.dtype));
  const auto times = [](Expr a, Expr b) { return ops::apply(Op::kMul, {a, b}); };
  const auto number = [&](double value) { return ops::constant(value, x->dtype); };
  const auto one_plus = [&](Expr a) { return ops::apply(Op::kAdd, {a, number(1)}); };
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  const Expr step =
      node.op == Op::kGelu
          ? ops::apply(Op::kErf, {times(x, number(sqrt2 / 2))})
          : ops::apply(Op::kTanh, {times(times(x, number(sqrt2 * inv_sqrtpi)),
                                         one_plus(times(times(x, x), number(0.044715))))});
  const Expr result = times(times(x, number(0.5)), one_plus(step));
  return {node.type.shape, ops::cast(result, node.type.dtype)};
}

TensorBox lower_reshape(GraphLowering&, const Node& node, Operands x) {
  return reshape(x[0], node.type.shape);
}

TensorBox lower_broadcast(GraphLowering&, const Node& node, Operands x) {
  return broadcast_to(x[0], node.type.shape);
}

TensorBox lower_permute(GraphLowering&, const Node& node, Operands x) {
  return Pointwise::create(node.type.shape, [&](const Indices& indices) {
    const std::vector<int>& axes = node.get<graph::Axes>().axes;
    Indices source(axes.size());
    for (size_t axis = 0; axis < axes.size(); ++axis) source[axes[axis]] = indices[axis];
    return x[0].load(source);
  });
}

TensorBox lower_slice(GraphLowering&, const Node& node, Operands x) {
  return Pointwise::create(node.type.shape, [&](Indices indices) {
    const auto& [starts, steps] = node.get<graph::Slicing>();
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      indices[axis] = indices[axis] * steps[axis] + starts[axis];
    }
    return x[0].load(indices);
  });
}

TensorBox lower_unfold(GraphLowering&, const Node& node, Operands x) {
  return Pointwise::create(node.type.shape, [&](Indices indices) {
    const auto& [axis, step, dilation] = node.get<graph::Unfolding>();
    indices[axis] = indices[axis] * step + indices.back() * dilation;
    indices.pop_back();
    return x[0].load(indices);
  });
}

TensorBox lower_pad(GraphLowering&, const Node& node, Operands x) {
  return Pointwise::create(node.type.shape, [&](Indices indices) {
    const auto& [before, value] = node.get<graph::Padding>();
    Expr inside = ops::constant(graph::product(x[0].sizes()) == 0 ? 0 : 1, DType::kBool);
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      indices[axis] = indices[axis] - before[axis];
      inside = ops::apply(Op::kAnd, {inside, ops::in_range(indices[axis], x[0].sizes()[axis])});
    }
    return ops::masked(inside, x[0].load(indices), ops::constant(value, node.type.dtype));
  });
}

TensorBox inlined_concat(Operands parts, int axis) {
  Shape sizes = parts[0].sizes();
  for (const TensorBox& part : parts.subspan(1)) sizes[axis] = sizes[axis] + part.sizes()[axis];
  return Pointwise::create(sizes, [&](Indices indices) {
    Expr element = nullptr;
    for (const TensorBox& part : parts) {
      const Size& length = part.sizes()[axis];
      if (length == 0) continue;
      const Expr inside = ops::in_range(indices[axis], length), own = part.load(indices);
      element = element ? ops::masked(inside, own, element) : ops::guarded(inside, own);
      indices[axis] = indices[axis] - length;
    }
    return element ? element : ops::constant(0, parts[0].dtype());
  });
}

TensorBox lower_concat(GraphLowering& lowering, const Node& node, Operands parts) {
  const int axis = node.get<graph::Axis>().axis;
  if (parts.size() <= kMaxInlinedParts) return inlined_concat(parts, axis);
  const FixedLayout layout{node.type.dtype, node.type.shape, contiguous_strides(node.type.shape)};
  const Buffer* filled = nullptr;
  Size start = 0;
  for (size_t first = 0; first < parts.size(); first += kMaxInlinedParts) {
    const size_t count = std::min(kMaxInlinedParts, parts.size() - first);
    const TensorBox region = inlined_concat(parts.subspan(first, count), axis);
    Indices place = variables(region.sizes());
    place[axis] = place[axis] + start;
    filled = &add_scatter(lowering.program(), layout, filled, region, layout.address(place));
    start = start + region.sizes()[axis];
  }
  return TensorBox(*filled);
}

// An int64 that is only sums and multiples of indices.
std::optional<Index> as_index(Expr value) {
  using Kind = ExprNode::Kind;
  if (value->dtype != DType::kInt64) return {};
  if (value->kind == Kind::kIndex) return value->index;
  // Larger numbers could overflow, as only tensors may.
  constexpr int64_t kLargest = INT32_MAX;
  const auto is_small = [](const Size& size) {
    return size.offset() >= -kLargest && size.offset() <= kLargest;
  };
  if (value->kind == Kind::kConstant && is_small(*value->constant.integer())) {
    return Index(*value->constant.integer());
  }
  if (value->kind != Kind::kApply || (value->op != Op::kAdd && value->op != Op::kMul)) return {};
  const std::optional<Index> a = as_index(value->operands[0]);
  const std::optional<Index> b = a ? as_index(value->operands[1]) : std::nullopt;
  if (!a || !b) return {};
  if (value->op == Op::kAdd) return *a + *b;
  const bool may_scale = b->terms().empty() && is_small(b->offset()) && is_small(a->offset()) &&
                         std::ranges::all_of(a->terms(), is_small, &Index::Term::coefficient);
  return may_scale ? std::optional(*a * b->offset()) : std::nullopt;
}

// The element of x that a position of a Gather or Scatter names. Then the same with no bounds
// checks, if no data decides it.
std::pair<Indices, std::optional<Indices>> indexed_element(const Node& node, const Shape& positions,
                                                           Operands index_operands) {
  const std::vector<int>& follows = node.get<graph::Indexing>().follows;
  const Indices position = variables(positions);
  Indices element, unchecked;
  auto next = index_operands.begin();
  for (int axis = 0; axis < std::ssize(follows); ++axis) {
    if (follows[axis] != graph::Indexing::kIndexed) {
      element.push_back(position[follows[axis]]);
      unchecked.push_back(element.back());
      continue;
    }
    const Expr given = (next++)->element();
    const std::optional<Index> index = as_index(given);
    element.push_back(
        ops::indirect(index ? ops::index_value(*index) : given, node.operands[0].size(axis)));
    if (index) unchecked.push_back(*index);
  }
  return {element, unchecked.size() == element.size() ? std::optional(unchecked) : std::nullopt};
}

TensorBox lower_gather(GraphLowering&, const Node& node, Operands x) {
  return {node.type.shape, x[0].load(indexed_element(node, node.type.shape, x.subspan(1)).first)};
}

TensorBox lower_scatter(GraphLowering& lowering, const Node& node, Operands x) {
  if (graph::product(x[0].sizes()) == 0 || graph::product(x[1].sizes()) == 0) return x[0];
  const auto [place, strided] = indexed_element(node, x[1].sizes(), x.subspan(2));
  return lowering.write(node, {x[1], place, node.get<graph::Indexing>().combine, strided});
}

bool is_window(graph::Value value) {
  for (; is_view(value->op); value = value->operands[0]) {
    if (value->op == Op::kUnfold) return true;
  }
  return false;
}

TensorBox lower_reduce(GraphLowering& lowering, const Node& node, Operands x) {
  const auto& [reducer, axes] = node.get<graph::Reducing>();
  const Size count = graph::product(permuted(x[0].sizes(), axes));
  const graph::Value terms = node.operands[0];
  const bool picks_from_window = terms->op == Op::kWhere && is_window(terms->operands[1]);
  const bool unroll = (is_window(terms) || picks_from_window) && count.is_constant() &&
                      count.value() <= kMaxUnrolledWindow;
  TensorBox operand = x[0];
  // An arg reduction reads its operand twice, and must see the same bits both times.
  const bool is_arg = node.type.dtype != operand.dtype();
  if (is_arg && !is_window(terms)) operand.realize(lowering.program());
  return Reduction::create(lowering.program(), reducer, operand, axes, unroll);
}

TensorBox lower_scan(GraphLowering& lowering, const Node& node, Operands x) {
  const auto& [reducer, axes] = node.get<graph::Reducing>();
  return Scan::create(lowering.program(), reducer, x[0], axes[0]);
}

}  // namespace

const Lowering* find_lowering(Op op) {
  static const Lowering elementwise = lower_elementwise;
  static const std::map<Op, Lowering> registry = {
      {Op::kInput, lower_input},
      {Op::kConstant, lower_constant},
      {Op::kFull, lower_full},
      {Op::kIota, lower_iota},
      {Op::kCast, lower_cast},
      {Op::kBitcast, lower_bitcast},
      {Op::kRelu, lower_relu},
      {Op::kGelu, lower_gelu},
      {Op::kGeluTanh, lower_gelu},
      {Op::kReshape, lower_reshape},
      {Op::kBroadcast, lower_broadcast},
      {Op::kPermute, lower_permute},
      {Op::kSlice, lower_slice},
      {Op::kUnfold, lower_unfold},
      {Op::kPad, lower_pad},
      {Op::kConcat, lower_concat},
      {Op::kGather, lower_gather},
      {Op::kScatter, lower_scatter},
      {Op::kReduce, lower_reduce},
      {Op::kScan, lower_scan},
      {Op::kContraction, lower_contraction},
      {Op::kWeightedSum, lower_attention_sum},
      {Op::kSoftmaxSum, lower_attention_sum},
      {Op::kLogSumExp, lower_attention_sum},
  };
  if (const auto found = registry.find(op); found != registry.end()) return &found->second;
  return is_elementwise(op) && !is_composite(op) ? &elementwise : nullptr;
}

bool lowers_whole(const Node& node, const LibraryOffer* library) {
  if (!is_library_op(node.op)) return find_lowering(node.op) != nullptr;
  const auto is_empty = [](graph::Value value) { return graph::product(value.shape()) == 0; };
  const bool is_outer_product = node.op == Op::kMatMul && node.operands[0].size(-1) == 1;
  return library && !is_empty(&node) && std::ranges::none_of(node.operands, is_empty) &&
         !is_outer_product && library->takes(node);
}

}  // namespace sluice::loop
