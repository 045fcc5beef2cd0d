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

std::optional<Reducer> scatter_reducer(const Call& call) {
  const auto name = call.choice("reduction", {"none", "add", "mul", "max", "min"});
  return parse_reducer(name == "add" ? "sum" : name == "mul" ? "prod" : name);
}

Value convert_scatter_elements(Call& call) {
  return scatter_along(call[0], call[2], call[1], call.axis(call[0].rank(), 0),
                       scatter_reducer(call));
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
  return scatter(call[0], reshape(call[2], at.shape), at.indices,
                 {at.follows, scatter_reducer(call)});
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

// An element's place in the order is the count of those that beat it.
Value convert_top_k(Call& call) {
  const int axis = call.axis(call[0].rank(), -1);
  const Value x = move_axis(call[0], axis, -1);
  const Size k = call.optional(1) ? call.size(1) : call.integer("k");
  const int last = x.rank() - 1;

  const Value own = unsqueeze(x, last + 1);
  const Value other = unsqueeze(x, last);
  const auto below = [](Value a, Value b) { return lt(a, b) | (eq(a, a) & ne(b, b)); };
  const Value wins = call.flag("largest", true) ? below(own, other) : below(other, own);
  const Value ties = eq(own, other) | (ne(own, own) & ne(other, other));
  const Shape pairs = {x.size(last), x.size(last)};
  const Value earlier = lt(iota(call.graph(), pairs, 1), iota(call.graph(), pairs, 0));
  const Value place = sum(cast(wins | (ties & earlier), DType::kInt32), {last + 1}, false);

  const Value positions = iota(call.graph(), x.shape(), last);
  const Value best = slice(scatter_along(positions, positions, place, last), last, 0, k);
  call.set(1, move_axis(best, last, axis));
  return move_axis(gather_along(x, best, last), last, axis);
}

// The flat positions of the elements that are not zero.
Value nonzero_positions(const Call& call, Value x) {
  const Tensor flags = call.known().tensor(cast(x, DType::kBool));
  Ints positions;
  for (int64_t i = 0; i < flags.numel(); ++i) {
    if (flags.values<bool>()[i]) positions.push_back(i);
  }
  return constant(call.graph(), Tensor::of({std::ssize(positions)}, positions));
}

Value convert_non_zero(Call& call) {
  const Shape shape = call[0].rank() ? call[0].shape() : Shape{1};
  const Value flat = nonzero_positions(call, call[0]);
  const Shape strides = contiguous_strides(shape);
  std::vector<Value> coordinates;
  coordinates.reserve(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    coordinates.push_back(flat / strides[axis] % shape[axis]);
  return stack(coordinates, 0);
}

Value convert_compress(Call& call) {
  const Value x = call.has("axis") ? call[0] : reshape(call[0], {product(call[0].shape())});
  return take(x, nonzero_positions(call, call[1]), call.axis(x.rank(), 0));
}

Value convert_gather_elements(Call& call) {
  return gather_along(call[0], call[1], call.axis(call[0].rank(), 0));
}

}  // namespace

OpFamily indexing_ops() {
  return {"Indexing",
          {
              {"Compress", convert_compress, "Compiles again for each new condition."},
              {"Gather", convert_gather},
              {"GatherElements", convert_gather_elements},
              {"GatherND", convert_gather_nd},
              {"NonZero", convert_non_zero, "Compiles again for each new input."},
              {"ReverseSequence", convert_reverse_sequence},
              {"Scatter", convert_scatter_elements},
              {"ScatterElements", convert_scatter_elements},
              {"ScatterND", convert_scatter_nd},
              {"TensorScatter", convert_tensor_scatter},
              {"TopK", convert_top_k, "Time grows with the square of the axis's length."},
          }};
}

}  // namespace sluice::onnx
