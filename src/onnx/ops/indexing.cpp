#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Value convert_gather(Call& call) {
  const Value x = call[0];
  const Value indices = call[1];
  const int axis = call.axis(x.rank(), 0);
  // One fixed index is a view, which costs nothing.
  const auto fixed = product(indices.shape()) == 1 ? uniform_value(indices) : std::nullopt;
  if (!fixed || !fixed->integer()) return take(x, indices, axis);

  const Size given = *fixed->integer();
  const Size index = call.known().less(given, 0) ? given + x.size(axis) : given;
  if (call.known().less(index, 0) || !call.known().less(index, x.size(axis)))
    fail("index {} is out of range for axis {} of {}", given, axis, x.type());
  return reshape(slice(x, axis, index, 1),
                 joined(joined(sub_shape(x.shape(), 0, axis), indices.shape()),
                        sub_shape(x.shape(), axis + 1, x.rank())));
}

// `place` scatters updates into a tensor. A mean counts the element that was there.
Value scatter_as_named(const Call& call, Value updates,
                       const std::function<Value(Value, Value, std::optional<Reducer>)>& place) {
  const auto name = call.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name != "mean")
    return place(call[0], updates,
                 parse_reducer(name == "add"   ? "sum"
                               : name == "mul" ? "prod"
                                               : name));
  const bool is_real = is_floating(call[0].dtype());
  const DType wide = is_real ? DType::kFloat64 : DType::kInt64;
  const Value x = cast(call[0], wide), terms = cast(updates, wide);
  const Value counts = place(full_like(x, 1), full_like(terms, 1), Reducer::kSum);
  return cast(
      elementwise(is_real ? Op::kDiv : Op::kFloorDiv, {place(x, terms, Reducer::kSum), counts}),
      call[0].dtype());
}

Value convert_scatter_elements(Call& call) {
  return scatter_as_named(call, call[2], [&](Value x, Value updates, auto combine) {
    return scatter_along(x, updates, call[1], call.axis(x.rank(), 0), combine);
  });
}

// How GatherND and ScatterND address x: the last axis of `tuples` holds coordinates.
struct TupleIndexing {
  TupleIndexing(Value x, Value tuples, int64_t batch_rank) {
    const int outer_rank = tuples.rank() - 1;
    const int64_t width = tuples.size(-1).value();
    if (batch_rank < 0 || batch_rank > outer_rank || width > x.rank() - batch_rank)
      fail("indices {} don't fit {}", tuples.type(), x.type());
    const int inner_rank = x.rank() - batch_rank - width;
    const Shape outer = sub_shape(tuples.shape(), 0, outer_rank);
    shape = joined(outer, sub_shape(x.shape(), x.rank() - inner_rank, x.rank()));

    follows = axis_range(0, batch_rank);
    for (int k = 0; k < width; ++k) {
      follows.push_back(Indexing::kIndexed);
      indices.push_back(
          reshape(slice(tuples, outer_rank, k, 1), joined(outer, Shape(inner_rank, 1))));
    }
    for (int k = 0; k < inner_rank; ++k) follows.push_back(outer_rank + k);
  }

  std::vector<Value> indices;
  std::vector<int> follows;
  Shape shape;
};

Value convert_gather_nd(Call& call) {
  const TupleIndexing at(call[0], call.ranked(1, 1), call.integer("batch_dims", 0));
  return gather(call[0], at.indices, at.follows, at.shape);
}

Value convert_scatter_nd(Call& call) {
  const TupleIndexing at(call[0], call.ranked(1, 1), 0);
  return scatter_as_named(call, reshape(call[2], at.shape),
                          [&](Value x, Value updates, auto combine) {
                            return scatter(x, updates, at.indices, {at.follows, combine});
                          });
}

Value convert_tensor_scatter(Call& call) {
  const Value cache = call[0];
  const Value update = call[1];
  const int axis = call.axis(cache.rank(), -2);
  Value at = iota(call.graph(), update.shape(), axis);
  if (call.optional(2)) at = at + broadcast_along(call[2], update.shape(), 0);
  if (call.choice("mode", {"linear", "circular"}) == "circular") at = at % cache.size(axis);
  return scatter_along(cache, update, at, axis);
}

Value convert_reverse_sequence(Call& call) {
  const Value x = call[0];
  const int time_axis = normalize_axis(call.integer("time_axis", 0), x.rank());
  const int batch_axis = normalize_axis(call.integer("batch_axis", 1), x.rank());
  const Value length = broadcast_along(call[1], x.shape(), batch_axis);
  const Value time = iota(call.graph(), x.shape(), time_axis);
  return gather_along(x, where(lt(time, length), length - time - 1, time), time_axis);
}

Value convert_gather_elements(Call& call) {
  return gather_along(call[0], call[1], call.axis(call[0].rank(), 0));
}

}  // namespace

OpFamily indexing_ops() {
  return {"Indexing",
          {
              {"Gather", convert_gather},
              {"GatherElements", convert_gather_elements},
              {"GatherND", convert_gather_nd},
              {"ReverseSequence", convert_reverse_sequence},
              {"Scatter", convert_scatter_elements},
              {"ScatterElements", convert_scatter_elements},
              {"ScatterND", convert_scatter_nd},
              {"TensorScatter", convert_tensor_scatter},
          }};
}

}  // namespace sluice::onnx
