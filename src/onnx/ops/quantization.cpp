#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

// A vector of one element means the same as a scalar.
Value scalar_if_single(Value x) { return x.shape() == Shape{1} ? reshape(x, {}) : x; }

Quantizing quantizing_of(const Call& call, Value scale, int bits) {
  if (scale.rank() == 0) return {.bits = bits};
  return {call.axis(call[0].rank(), 1), call.integer("block_size", 0), bits};
}

Value convert_quantize(Call& call) {
  const int64_t declared = call.integer("output_dtype", 0);
  ElementType type = declared ? element_type(declared) : ElementType{DType::kUInt8};
  if (call.optional(2)) type = {call[2].dtype(), call.items()[2].bits};
  const int64_t precision = call.integer("precision", 0);
  DType real = precision ? element_type(precision).dtype : call[1].dtype();
  if (!is_floating(real)) real = DType::kFloat32;

  const Value scale = cast(scalar_if_single(call[1]), real);
  const Value zero_point = call.optional(2) ? reshape(call[2], scale.shape())
                                            : full(call.graph(), {type.dtype, scale.shape()}, 0);
  const Quantizing quantizing = quantizing_of(call, scale, type.bits);
  call.set(0, {quantize(cast(call[0], real), scale, zero_point, quantizing), type.bits});
  return {};
}

Value convert_dequantize(Call& call) {
  const Value scale = scalar_if_single(call[1]);
  const Value zero_point = call.optional(2) ? reshape(call[2], scale.shape()) : Value();
  const Value y =
      dequantize(call[0], scale, zero_point, quantizing_of(call, scale, call.items()[0].bits));
  const int64_t declared = call.integer("output_dtype", 0);
  return declared ? cast(y, element_type(declared).dtype) : y;
}

Value convert_dynamic_quantize(Call& call) {
  const auto [q, scale, zero_point] = dynamically_quantized(call[0]);
  call.set(1, scale);
  call.set(2, zero_point);
  return q;
}

// A scale or a zero point of x, ready to broadcast. A vector runs along `axis`.
Value parameter_along(Value parameter, Value x, int axis) {
  parameter = scalar_if_single(parameter);
  if (parameter.rank() != 1) return parameter;
  return broadcast_along(parameter, x.shape(), axis);
}

Value centred(Value x, Value zero_point, int axis) {
  const Value wide = cast(x, DType::kInt32);
  return zero_point ? wide - parameter_along(cast(zero_point, DType::kInt32), x, axis) : wide;
}

Value integer_matmul(Value a, Value a_zero, Value b, Value b_zero) {
  return matmul(centred(a, a_zero, -2), centred(b, b_zero, -1));
}

Value integer_conv(const Call& call, Value x_zero, Value weight, Value weight_zero, Value bias) {
  return conv(centred(call[0], x_zero, 1), centred(weight, weight_zero, 0), bias,
              convolution_window(call, call[0], weight));
}

// The QLinear ops share their inputs: a, its scale and zero point, the same of b, and y's two.
Value requantize(const Call& call, Value sums, int a_axis, int b_axis) {
  const auto real = [&](int index, int axis) {
    return parameter_along(cast(call[index], DType::kFloat32), sums, axis);
  };
  const Value factor = real(1, a_axis) * real(4, b_axis) / real(6, a_axis);
  const Value steps = map(Op::kRound, cast(sums, DType::kFloat32) * factor);
  if (!is_integer(call[7].dtype())) fail("its zero point is {}", call[7].type());
  return round_into(steps + real(7, a_axis), call[7].dtype());
}

Value convert_matmul_integer(Call& call) {
  return integer_matmul(call[0], call.optional(2), call[1], call.optional(3));
}

Value convert_conv_integer(Call& call) {
  return integer_conv(call, call.optional(2), call[1], call.optional(3), {});
}

Value convert_qlinear_matmul(Call& call) {
  return requantize(call, integer_matmul(call[0], call[2], call[3], call[5]), -2, -1);
}

Value convert_qlinear_conv(Call& call) {
  const Value sums = integer_conv(call, call[2], call[3], call[5], call.optional(8));
  if (!call.host().policy.has_cpu_calls || product(call[1].shape()) != 1 ||
      product(call[6].shape()) != 1 || product(call[7].shape()) != 1 ||
      !is_integer(call[7].dtype()))
    return requantize(call, sums, 1, 1);
  // The same, in the form that graph::keep_bytes finds.
  const auto real = [&](int index) { return cast(scalar_if_single(call[index]), DType::kFloat32); };
  const Value factor = parameter_along(real(1) * real(4) / real(6), sums, 1);
  const Value one = full(call.graph(), {DType::kFloat32, {}}, 1.0);
  return quantize(cast(sums, DType::kFloat32) * factor, one, reshape(call[7], {}), {});
}

}  // namespace

std::array<Value, 3> dynamically_quantized(Value x) {
  const std::vector<int> all = axis_range(0, x.rank());
  const Value low = minimum(reduce(Reducer::kMin, x, all, false), 0);
  const Value high = maximum(reduce(Reducer::kMax, x, all, false), 0);
  const Value scale = where(eq(low, high), full_like(low, 1), (high - low) / 255);
  const Value zero_point = round_into(-low / scale, DType::kUInt8);
  return {quantize(x, scale, zero_point, {}), scale, zero_point};
}

OpFamily quantization_ops() {
  constexpr auto kSlow = "On CUDA, in plain loops.";
  return {"Quantization",
          {
              {"ConvInteger", convert_conv_integer, kSlow},
              {"DequantizeLinear", convert_dequantize, "By tensor, axis or block; 2 to 32 bits."},
              {"DynamicQuantizeLinear", convert_dynamic_quantize},
              {"MatMulInteger", convert_matmul_integer, kSlow},
              {"QLinearConv", convert_qlinear_conv, kSlow},
              {"QLinearMatMul", convert_qlinear_matmul, kSlow},
              {"QuantizeLinear", convert_quantize, "By tensor, axis or block; 2 to 16 bits."},
          }};
}

}  // namespace sluice::onnx
