// Ops that sort, or that keep some elements by their values.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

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
  constexpr int64_t kLongestRanked = 16, kLongestRankedOnGpu = 1 << 12;
  const int64_t length = call.known().hint(x.size(-1));
  const HostWork work = call.host().policy.work;
  const bool sorts = work == HostWork::kWhereFaster
                         ? !x.size(-1).is_constant() || length > kLongestRanked
                         : work == HostWork::kWhereNeeded && length > kLongestRankedOnGpu;
  if (!sorts && !call.known().is_fixed(x)) {
    const bool are_few = is_floating(x.dtype()) && k.is_constant() && k.value() > 0 &&
                         k.value() <= kMostPasses && k.value() * kElementsPerPass <= length;
    return are_few ? selected_positions(x, k.value(), largest) : ranked_positions(x, k, largest);
  }
  const Type positions{DType::kInt64, with_size(x.shape(), x.rank() - 1, k)};
  const auto types = [&](const Size&) { return std::vector{positions}; };
  return call.on_host("top_k", {x}, {k, largest}, types)[0];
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

Value convert_non_max_suppression(Call& call) {
  const Value boxes = call.ranked(0, 3, 3), scores = call.ranked(1, 3, 3);
  if (boxes.size(2) != 4 || !call.known().equal(boxes.size(0), scores.size(0)) ||
      !call.known().equal(boxes.size(1), scores.size(2)))
    fail("boxes {} don't fit scores {}", boxes.type(), scores.type());
  const auto setting = [&](int index, DType dtype, const Scalar& otherwise) {
    const bool is_given = call.optional(index) && product(call[index].shape()) != 0;
    return is_given ? cast(reshape(call[index], {}), dtype)
                    : full(call.graph(), {dtype, {}}, otherwise);
  };
  const auto selections = [](const Size& count) {
    return std::vector<Type>{{DType::kInt64, {count, 3}}};
  };
  return call.on_host(
      "suppress",
      {cast(boxes, DType::kFloat32), cast(scores, DType::kFloat32), setting(2, DType::kInt64, 0),
       setting(3, DType::kFloat32, 0), setting(4, DType::kFloat32, -kInfinity)},
      {call.flag("center_point_box")}, selections, ceil_div(boxes.size(1), 2))[0];
}

// The flat positions of the elements that are not zero. Exporters repeat a mask for each tensor
// that it indexes, so views that keep its order are seen through.
Value nonzero_positions(const Call& call, Value x) {
  const auto keeps_order = [](Value view) {
    const bool is_flag = view->op == Op::kCast && view->operands[0].dtype() == DType::kBool;
    return is_flag || view->op == Op::kReshape;
  };
  while (keeps_order(x)) x = x->operands[0];
  const auto positions = [](const Size& count) {
    return std::vector<Type>{{DType::kInt64, {count}}};
  };
  return call.on_host("nonzero", {cast(x, DType::kBool)}, {}, positions, product(x.shape()))[0];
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

Value convert_unique(Call& call) {
  const Value x = call.has("axis") ? call[0] : reshape(call[0], {product(call[0].shape())});
  const int axis = call.axis(x.rank(), 0);
  const auto types = [&](const Size& count) {
    const Type each{DType::kInt64, {count}};
    return std::vector<Type>{each, {DType::kInt64, {x.size(axis)}}, each};
  };
  const std::vector<Value> found = call.on_host("unique", {flatten(move_axis(x, axis, 0), 1)},
                                                {call.flag("sorted", true)}, types, x.size(axis));
  for (int i = 0; i < std::ssize(found); ++i) call.set(i + 1, found[i]);
  return take(x, found[0], axis);
}

}  // namespace

OpFamily selection_ops() {
  return {"Sorting and selecting",
          {
              {"Compress", convert_compress},
              {"NonMaxSuppression", convert_non_max_suppression},
              {"NonZero", convert_non_zero},
              {"TopK", convert_top_k,
               "On the NPU, and on CUDA up to 4,096 elements, time grows with the square of the "
               "axis's length unless k is up to 32 and a small share of it."},
              {"Unique", convert_unique},
          }};
}

}  // namespace sluice::onnx
