#include <numeric>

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

// The positions of the k best in each row of a known tensor.
Tensor sorted_positions(const Tensor& x, int64_t k, bool largest) {
  const std::vector<double> values = x.to_vector<double>();
  const int64_t length = x.shape().back();
  Ints best, order(length);
  for (size_t row = 0; row < values.size(); row += length) {
    const auto below = [&](int64_t i, int64_t j) {
      const double a = values[row + i], b = values[row + j];
      return a < b || (!std::isnan(a) && std::isnan(b));
    };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(
        order, [&](int64_t i, int64_t j) { return largest ? below(j, i) : below(i, j); });
    best.insert(best.end(), order.begin(), order.begin() + k);
  }
  Ints shape = x.shape();
  shape.back() = k;
  return Tensor::of(shape, best);
}

// An element's place in the order is the count of those that beat it.
Value ranked_positions(Value x, const Size& k, bool largest) {
  const int last = x.rank() - 1;
  const Value own = unsqueeze(x, last + 1);
  const Value other = unsqueeze(x, last);
  const auto below = [](Value a, Value b) { return lt(a, b) | (eq(a, a) & ne(b, b)); };
  const Value wins = largest ? below(own, other) : below(other, own);
  const Value ties = eq(own, other) | (ne(own, own) & ne(other, other));
  const Value positions = iota(x.graph(), {x.size(last)}, 0);
  const Value earlier = lt(unsqueeze(positions, 0), unsqueeze(positions, 1));
  const Value place = sum(cast(wins | (ties & earlier), DType::kInt64), {last + 1}, false);
  const Value holds = eq(unsqueeze(place, last), iota(x.graph(), {k, 1}, 0));
  return sum(cast(holds, DType::kInt64) * positions, {last + 1}, false);
}

// For a few of many: k passes, each of which picks the best that is left.
Value selected_positions(Value x, int64_t k, bool largest) {
  const int last = x.rank() - 1;
  const Value worst = full_like(x, -kInfinity);
  const Value positions = iota(x.graph(), x.shape(), last);
  Value keys = largest ? x : where(eq(x, x), -x, worst), left;
  std::vector<Value> best;
  while (std::ssize(best) < k) {
    if (!best.empty()) {
      left = left ? left & ne(positions, best.back()) : ne(positions, best.back());
      keys = where(left, keys, worst);
    }
    const Value hits = eq(keys, reduce(Reducer::kMax, keys, {last})) | ne(keys, keys);
    best.push_back(
        reduce(Reducer::kArgMax, cast(left ? hits & left : hits, DType::kInt32), {last}));
  }
  return concat(best, last);
}

Value best_positions(const Call& call, Value x, const Size& k, bool largest) {
  constexpr int64_t kMostPasses = 32, kElementsPerPass = 32;
  if (!is_floating(x.dtype()) || !k.is_constant()) return ranked_positions(x, k, largest);
  if (call.known().is_fixed(x))
    return constant(call.graph(), sorted_positions(call.known().tensor(x), k.value(), largest));
  const bool are_few = k.value() > 0 && k.value() <= kMostPasses &&
                       k.value() * kElementsPerPass <= call.known().hint(x.size(-1));
  return are_few ? selected_positions(x, k.value(), largest) : ranked_positions(x, k, largest);
}

Value convert_top_k(Call& call) {
  const int axis = call.axis(call[0].rank(), -1);
  const Value x = move_axis(call[0], axis, -1);
  const Size k = call.optional(1) ? call.size(1) : call.integer("k");
  const int last = x.rank() - 1;
  if (call.known().less(k, 0) || call.known().less(x.size(last), k))
    fail("k is {}, but its axis has {} elements", k, x.size(last));
  const Value best = best_positions(call, x, k, call.flag("largest", true));
  call.set(1, move_axis(best, last, axis));
  return move_axis(gather_along(x, best, last), last, axis);
}

struct Box {
  float low[2], high[2];

  Box(const float* numbers, bool is_centered) {
    for (const int i : {0, 1}) {
      const float a = numbers[i], b = numbers[i + 2];
      low[i] = is_centered ? a - b / 2 : std::min(a, b);
      high[i] = is_centered ? a + b / 2 : std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  float intersection_over_union(const Box& other) const {
    float shared = 1;
    for (const int i : {0, 1})
      shared *= std::max(0.f, std::min(high[i], other.high[i]) - std::max(low[i], other.low[i]));
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }
};

Value convert_non_max_suppression(Call& call) {
  const Value boxes = call.ranked(0, 3, 3), scores = call.ranked(1, 3, 3);
  if (boxes.shape() != Shape{scores.size(0), scores.size(2), 4})
    fail("boxes {} don't fit scores {}", boxes.type(), scores.type());
  const auto values_of = [&](Value x) { return call.known().tensor(x).to_vector<float>(); };
  const std::vector<float> corners = values_of(boxes), all_scores = values_of(scores);
  const int64_t most = call.optional(2) ? call.size(2).value() : 0;
  const auto overlap = static_cast<float>(call.optional(3) ? call.number(3) : 0);
  const double least = call.optional(4) ? call.number(4) : -kInfinity;
  const int64_t classes = scores.size(1).value(), count = scores.size(2).value();
  const bool is_centered = call.flag("center_point_box");

  Ints selected;
  for (int64_t row = 0; row < scores.size(0).value() * classes; ++row) {
    const auto score = [&](int64_t index) { return all_scores[row * count + index]; };
    Ints candidates;
    for (int64_t index = 0; index < count; ++index)
      if (score(index) > least) candidates.push_back(index);
    std::ranges::stable_sort(candidates, std::greater(), score);
    std::vector<Box> kept;
    for (const int64_t index : candidates) {
      if (std::ssize(kept) >= most) break;
      const Box box(&corners[(row / classes * count + index) * 4], is_centered);
      const auto hides = [&](const Box& better) {
        return better.intersection_over_union(box) > overlap;
      };
      if (std::ranges::any_of(kept, hides)) continue;
      kept.push_back(box);
      selected.insert(selected.end(), {row / classes, row % classes, index});
    }
  }
  return constant(call.graph(), Tensor::of({std::ssize(selected) / 3, 3}, selected));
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
  return {
      "Indexing",
      {
          {"Compress", convert_compress, "Compiles again for each new condition."},
          {"Gather", convert_gather},
          {"GatherElements", convert_gather_elements},
          {"GatherND", convert_gather_nd},
          {"NonMaxSuppression", convert_non_max_suppression, "Compiles again for each new input."},
          {"NonZero", convert_non_zero, "Compiles again for each new input."},
          {"ReverseSequence", convert_reverse_sequence},
          {"Scatter", convert_scatter_elements},
          {"ScatterElements", convert_scatter_elements},
          {"ScatterND", convert_scatter_nd},
          {"TensorScatter", convert_tensor_scatter},
          {"TopK", convert_top_k,
           "Unless k is up to 32 and a small share of the axis, time grows with the square of its "
           "length."},
      }};
}

}  // namespace sluice::onnx
