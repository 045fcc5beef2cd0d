// Ops that make a tensor out of attributes and sizes.

#include <numbers>

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Weight constant_attribute(const Call& call) {
  const auto list = [](const auto& values) { return Tensor::of({std::ssize(values)}, values); };
  if (call.has("sparse_value")) return call.weight("sparse_value");
  if (call.has("value_int")) return {list(call.integers("value_int")).reshape({})};
  if (call.has("value_ints")) return {list(call.integers("value_ints"))};
  if (call.has("value_floats")) return {list(call.reals("value_floats")).cast(DType::kFloat32)};
  if (call.has("value_float"))
    return {list(call.reals("value_float")).cast(DType::kFloat32).reshape({})};
  if (call.has("value_string") || call.has("value_strings"))
    fail<UnsupportedError>("the type string is not supported");
  return call.weight("value");
}

Value convert_constant(Call& call) {
  const auto [tensor, bits] = constant_attribute(call);
  call.set(0, {constant(call.graph(), tensor), bits});
  return {};
}

Value convert_constant_of_shape(Call& call) {
  if (!call.has("value")) return full(call.graph(), {DType::kFloat32, call.sizes(0)}, 0);
  const Value element = constant(call.graph(), call.weight("value").tensor.reshape({}));
  return broadcast_to(element, call.sizes(0));
}

Value convert_shape(Call& call) {
  const int64_t rank = call[0].rank();
  const auto bound = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
  };
  const int start = bound(call.integer("start", 0));
  const int end = bound(call.integer("end", rank));
  return size_vector(call.graph(), sub_shape(call[0].shape(), start, std::max(start, end)));
}

// The integer that a scalar is, or was cast from. Null if there is none.
Value integer_behind(const Call& call, Value x) {
  while (x->op == Op::kReshape || (x->op == Op::kCast && x.dtype() >= DType::kFloat32))
    x = x->operands[0];
  if (!is_floating(x.dtype())) return reshape(x, {});
  if (!call.known().is_fixed(x)) return {};
  const double value = call.known().tensor(x).to_vector<double>().front();
  const bool is_whole = value == std::floor(value) && std::abs(value) <= kMaxElements;
  return is_whole ? full(call.graph(), {DType::kInt64, {}}, static_cast<int64_t>(value)) : Value();
}

Size range_length(const Call& call) {
  std::vector<Value> bounds = {reshape(call[0], {}), reshape(call[1], {}), reshape(call[2], {})};
  const auto size_of = [&](Value x) { return call.known().sizes(x).front(); };
  if (is_floating(call[0].dtype())) {
    const auto exact = [&](int i) { return cast(bounds[i], DType::kFloat64); };
    const Value length = maximum(map(Op::kCeil, (exact(1) - exact(0)) / exact(2)), 0);
    if (call.known().is_fixed(length)) {
      const double known = call.known().tensor(length).values<double>().front();
      if (!(known <= kMaxElements)) fail("its length {} is over the limit", known);
    }
    for (Value& bound : bounds) bound = integer_behind(call, bound);
    if (std::ranges::count(bounds, Value())) return size_of(as_index(length));
  }
  if (call.known().depends_on_data(bounds[2]) && call.host().allowed()) {
    const Value span = bounds[0] - bounds[1];
    return size_of(maximum(-elementwise(Op::kFloorDiv, {span, bounds[2]}), 0));
  }
  const Size span = size_of(bounds[1]) - size_of(bounds[0]);
  const Size step = size_of(bounds[2]).value();
  const Size length = step.value() < 0 ? ceil_div(-span, -step) : ceil_div(span, step);
  return call.known().less(length, 0) ? 0 : length;
}

Value convert_range(Call& call) {
  const Value start = widen(reshape(call[0], {}));
  const Value steps = cast(iota(call.graph(), {range_length(call)}, 0), start.dtype());
  return cast(steps * widen(reshape(call[2], {})) + start, call[0].dtype());
}

Value convert_eye_like(Call& call) {
  const Value like = call.ranked(0, 2, 2);
  const Value diagonal = iota(call.graph(), like.shape(), 1) - iota(call.graph(), like.shape(), 0);
  return cast(eq(diagonal, call.integer("k", 0)),
              call.has("dtype") ? element_type(call.integer("dtype")).dtype : like.dtype());
}

Value convert_one_hot(Call& call) {
  const int axis = call.axis(call[0].rank() + 1, -1);
  const Size depth = call.known().sizes(as_index(reshape(call[1], {}))).front();
  const Value given = unsqueeze(as_index(call[0]), axis);
  const Value index = where(lt(given, 0), given + depth, given);
  const Value classes = iota(call.graph(), with_size(given.shape(), axis, depth), axis);
  return where(eq(index, classes), pick(call[2], 0, 1), pick(call[2], 0, 0));
}

// The sum of weights[k] * cos(k * angle), where the angle makes one turn over the window.
Value cosine_window(const Call& call, const std::vector<double>& weights) {
  const int64_t size = call.size(0).value();
  const double step = 2 * std::numbers::pi / (size - (call.flag("periodic", true) ? 0.0 : 1.0));
  const Value angle = cast(iota(call.graph(), {size}, 0), DType::kFloat64) * step;
  Value window = full_like(angle, weights[0]);
  for (int k = 1; k < std::ssize(weights); ++k)
    window = window + map(Op::kCos, angle * k) * weights[k];
  return cast(window, element_type(call.integer("output_datatype", 1)).dtype);
}

Value convert_hamming(Call& call) {
  if (call.opset() < 29) return cosine_window(call, {25.0 / 46, -21.0 / 46});
  return cosine_window(call, {call.real("alpha", 0.54), -call.real("beta", 0.46)});
}

}  // namespace

OpFamily generator_ops() {
  return {
      "Constants and sizes",
      {
          {"BlackmanWindow", [](Call& call) { return cosine_window(call, {0.42, -0.5, 0.08}); }},
          {"Constant", convert_constant},
          {"ConstantOfShape", convert_constant_of_shape},
          {"EyeLike", convert_eye_like},
          {"HammingWindow", convert_hamming},
          {"HannWindow", [](Call& call) { return cosine_window(call, {0.5, -0.5}); }},
          {"OneHot", convert_one_hot},
          {"Range", convert_range},
          {"Shape", convert_shape},
          {"Size",
           [](Call& call) {
             return full(call.graph(), {DType::kInt64, {}}, product(call[0].shape()));
           }},
      }};
}

}  // namespace sluice::onnx
