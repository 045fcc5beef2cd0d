#include "onnx/ops/common.h"

namespace sluice::onnx {

std::vector<int> normalize_axes(const Shape& axes, int rank) {
  std::vector<int> normal;
  for (const Size& given : axes) {
    const int axis = normalize_axis(given.value(), rank);
    if (std::ranges::count(normal, axis)) fail("it names axis {} twice", axis);
    normal.push_back(axis);
  }
  return normal;
}

Shape sub_shape(const Shape& shape, int first, int end) {
  SLUICE_ASSERT(0 <= first && first <= end && end <= std::ssize(shape));
  return {shape.begin() + first, shape.begin() + end};
}

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Value flatten(Value x, int axis) {
  return reshape(
      x, {product(sub_shape(x.shape(), 0, axis)), product(sub_shape(x.shape(), axis, x.rank()))});
}

Value size_vector(Graph& graph, const Shape& sizes) {
  if (std::ranges::all_of(sizes, &Size::is_constant))
    return constant(graph, Tensor::of({std::ssize(sizes)}, evaluate(sizes)));
  std::vector<Value> parts;
  for (const Size& size : sizes) parts.push_back(full(graph, {DType::kInt64, {1}}, size));
  return concat(parts, 0);
}

Value pick(Value x, int axis, Size index) {
  return squeeze(slice(x, axis, std::move(index), 1), {axis});
}

Value stack(std::vector<Value> parts, int axis) {
  for (Value& part : parts) part = unsqueeze(part, axis);
  return concat(std::move(parts), axis);
}

Value move_axis(Value x, int from, int to) {
  from = normalize_axis(from, x.rank());
  std::vector<int> order = axis_range(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + normalize_axis(to, x.rank()), from);
  return permute(x, order);
}

Value per_channel(Value vector, int rank) {
  return reshape(vector, with_size(Shape(rank, 1), 1, product(vector.shape())));
}

Value scaled(Value x, double factor) {
  if (factor == 1) return x;
  return is_floating(x.dtype()) ? x * factor : cast(cast(x, DType::kFloat64) * factor, x.dtype());
}

Value round_into(Value real, DType dtype) {
  const Value low = maximum(map(Op::kRound, real), identity_of(Reducer::kMax, dtype));
  return cast(minimum(low, identity_of(Reducer::kMin, dtype)), dtype);
}

}  // namespace sluice::onnx
