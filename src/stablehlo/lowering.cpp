#include "stablehlo/lowering.h"

#include <numbers>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "graph/transform.h"

namespace sluice::stablehlo {
namespace {

using graph::Indexing, graph::Node, graph::Op, graph::Reducer, graph::Shape, graph::Value;

Value from_the_start(Value index, const graph::Size& size) {
  return where(lt(index, 0), index + size, index);
}

// For each position, the row-major place in x that it stands for.
Value places(Value x, std::span<const Value> indices, const Indexing& indexing,
             const Shape& positions) {
  Value place = full(x.graph(), {DType::kInt64, positions}, 0);
  size_t next = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int follows = indexing.follows[axis];
    place = place * x.size(axis) + (follows == Indexing::kIndexed
                                        ? from_the_start(indices[next++], x.size(axis))
                                        : iota(x.graph(), positions, follows));
  }
  return place;
}

Value flat(Value x) { return reshape(x, {graph::product(x.shape())}); }

Value windows_by_slices(Value x, const graph::Unfolding& unfolding, const Shape& result) {
  const auto [axis, step, dilation] = unfolding;
  std::vector<Value> taps(result.back().value());
  for (int64_t tap = 0; tap < std::ssize(taps); ++tap)
    taps[tap] = unsqueeze(slice(x, axis, tap * dilation, result[axis], step), -1);
  return concat(taps, -1);
}

Value first_extreme(Value x, Reducer extreme, int axis) {
  const Value places = iota(x.graph(), x.shape(), axis);
  const Value is_it = eq(x, reduce(extreme, x, {axis})) | ne(x, x);
  return reduce(Reducer::kMin, where(is_it, places, full_like(places, x.size(axis))), {axis});
}

Value in_simpler_ops(graph::Graph&, const Node& node, std::span<const Value> in) {
  if (in.empty()) return {};
  const Value x = in[0];
  const Shape& shape = node.type.shape;
  switch (node.op) {
    case Op::kTrunc:
      return where(lt(x, 0), elementwise(Op::kCeil, {x}), elementwise(Op::kFloor, {x}));
    case Op::kLog2: return elementwise(Op::kLog, {x}) / std::numbers::ln2;
    case Op::kLog10: return elementwise(Op::kLog, {x}) / std::numbers::ln10;
    case Op::kUnfold: return windows_by_slices(x, node.get<graph::Unfolding>(), shape);
    case Op::kTake: {
      const int axis = node.get<graph::Axis>().axis;
      return take(x, from_the_start(in[1], x.size(axis)), axis);
    }
    case Op::kGather:
      return take(flat(x), places(x, in.subspan(1), node.get<Indexing>(), shape), 0);
    case Op::kScatter: {
      const auto& indexing = node.get<Indexing>();
      const Value place = places(x, in.subspan(2), indexing, in[1].shape());
      return reshape(scatter_along(flat(x), flat(in[1]), flat(place), 0, indexing.combine), shape);
    }
    case Op::kReduce: {
      const auto& [reducer, axes] = node.get<graph::Reducing>();
      if (reducer < Reducer::kArgMax) return {};
      return first_extreme(x, reducer == Reducer::kArgMax ? Reducer::kMax : Reducer::kMin, axes[0]);
    }
    default: return {};
  }
}

}  // namespace

graph::Graph lower(const graph::Graph& graph) {
  const auto is_kept = [](const Node& node) {
    return node.op == Op::kMatMul || node.op == Op::kConv || node.op == Op::kMaxPool ||
           node.op == Op::kAvgPool || node.op == Op::kTake || node.op == Op::kSigmoid;
  };
  return eliminate_dead_code(simplify(rebuild(decompose(graph, is_kept), in_simpler_ops)));
}

}  // namespace sluice::stablehlo
