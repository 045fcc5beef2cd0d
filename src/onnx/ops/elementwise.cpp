#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

template <Op kOp>
Value unary(Call& call) {
  return map(kOp, call[0]);
}

template <Op kOp>
Value binary(Call& call) {
  return elementwise(kOp, {call[0], call[1]});
}

template <Op kOp>
Value variadic(Call& call) {
  Value total;
  for (const Value x : call.tensors()) total = total ? elementwise(kOp, {total, x}) : x;
  return total;
}

template <Value (*kFormula)(const Call&, Value)>
Value activation(Call& call) {
  return cast(kFormula(call, widen(call[0])), call[0].dtype());
}

Value unit_clamp(Value x) { return minimum(maximum(x, 0), 1); }

Value softplus(const Call&, Value x) {
  return maximum(x, 0) + map(Op::kLog1p, map(Op::kExp, -map(Op::kAbs, x)));
}

Value mish(const Call& call, Value x) { return x * map(Op::kTanh, softplus(call, x)); }

Value softsign(const Call&, Value x) { return x / (map(Op::kAbs, x) + 1); }

Value elu(const Call& call, Value x) {
  return where(lt(x, 0), map(Op::kExpm1, x) * call.real("alpha", 1), x);
}

Value celu(const Call& call, Value x) {
  const double alpha = call.real("alpha", 1);
  return maximum(x, 0) + minimum(map(Op::kExpm1, x / alpha) * alpha, 0);
}

Value selu(const Call& call, Value x) {
  const Value negative = map(Op::kExpm1, x) * call.real("alpha", 1.6732632423543772);
  return where(lt(0, x), x, negative) * call.real("gamma", 1.0507009873554805);
}

Value leaky_relu(const Call& call, Value x) {
  return where(lt(x, 0), x * call.real("alpha", 0.01), x);
}

Value thresholded_relu(const Call& call, Value x) {
  return where(lt(call.real("alpha", 1), x), x, full_like(x, 0));
}

Value hard_sigmoid(const Call& call, Value x) {
  return unit_clamp(x * call.real("alpha", 0.2) + call.real("beta", 0.5));
}

Value hard_swish(const Call&, Value x) { return x * unit_clamp(x * (1.0 / 6) + 0.5); }

Value swish(const Call& call, Value x) {
  const double alpha = call.real("alpha", 1);
  return alpha == 1 ? map(Op::kSilu, x) : x * map(Op::kSigmoid, x * alpha);
}

Value gelu(const Call& call, Value x) {
  return map(call.choice("approximate", {"none", "tanh"}) == "tanh" ? Op::kGeluTanh : Op::kGelu, x);
}

Value swiglu(const Call& call, Value x) { return swish(call, x) * widen(call[1]); }

Value geglu(const Call& call, Value x) { return gelu(call, x) * widen(call[1]); }

Value shrink(const Call& call, Value x) {
  if (!is_floating(x.dtype())) x = cast(x, DType::kFloat64);
  const double bias = call.real("bias", 0);
  const double lambda = call.real("lambd", 0.5);
  return where(lt(x, -lambda), x + bias, where(lt(lambda, x), x - bias, full_like(x, 0)));
}

Value sign(const Call&, Value x) {
  return where(lt(0, x), full_like(x, 1), where(lt(x, 0), full_like(x, -1), x));
}

Value convert_pow(Call& call) {
  const Value base = call[0];
  const Value exponent = call[1];
  DType common = base.dtype();
  if (exponent.dtype() != common && is_half(common)) common = DType::kFloat32;
  if (is_floating(exponent.dtype()) && !is_floating(common)) common = DType::kFloat64;
  return cast(elementwise(Op::kPow, {cast(base, common), cast(exponent, common)}), base.dtype());
}

Value convert_mod(Call& call) {
  return call.flag("fmod") ? binary<Op::kRem>(call) : binary<Op::kMod>(call);
}

Value convert_shift(Call& call) {
  const bool left = call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return left ? binary<Op::kShiftLeft>(call) : binary<Op::kShiftRight>(call);
}

Value convert_clip(Call& call) {
  Value x = call[0];
  if (call.has("min")) x = maximum(x, call.real("min"));
  if (call.has("max")) x = minimum(x, call.real("max"));
  if (call.optional(1)) x = maximum(x, reshape(call[1], {}));
  if (call.optional(2)) x = minimum(x, reshape(call[2], {}));
  return x;
}

Value convert_is_inf(Call& call) {
  const Value x = call[0];
  Value found = full(call.graph(), {DType::kBool, x.shape()}, 0);
  if (call.flag("detect_negative", true)) found = found | eq(x, -kInfinity);
  if (call.flag("detect_positive", true)) found = found | eq(x, kInfinity);
  return found;
}

DType cast_target(const Call& call) {
  const auto [dtype, bits] = element_type(call.integer("to"));
  if (bits) fail<UnsupportedError>("a cast to {}-bit integers is not supported", bits);
  return dtype;
}

Value convert_bitcast(Call& call) {
  const Value x = call[0].dtype() == DType::kBool ? cast(call[0], DType::kUInt8) : call[0];
  const DType target = cast_target(call);
  return cast(bitcast(x, target == DType::kBool ? DType::kUInt8 : target), target);
}

Value convert_dropout(Call& call) {
  if (call.optional(2) && call.number(2) != 0 && (!call.optional(1) || call.number(1) != 0))
    fail<UnsupportedError>("random dropping, as in training, is not supported");
  call.set(1, full(call.graph(), {DType::kBool, call[0].shape()}, 1));
  return call[0];
}

}  // namespace

OpFamily elementwise_ops() {
  return {
      "Element-wise",
      {
          {"Abs", unary<Op::kAbs>},
          {"Acos", unary<Op::kAcos>},
          {"Acosh", unary<Op::kAcosh>},
          {"Add", binary<Op::kAdd>},
          {"And", binary<Op::kAnd>},
          {"Asin", unary<Op::kAsin>},
          {"Asinh", unary<Op::kAsinh>},
          {"Atan", unary<Op::kAtan>},
          {"Atanh", unary<Op::kAtanh>},
          {"BitCast", convert_bitcast},
          {"BitShift", convert_shift},
          {"BitwiseAnd", binary<Op::kAnd>},
          {"BitwiseNot", unary<Op::kNot>},
          {"BitwiseOr", binary<Op::kOr>},
          {"BitwiseXor", binary<Op::kXor>},
          {"Cast", [](Call& call) { return cast(call[0], cast_target(call)); }},
          {"CastLike", [](Call& call) { return cast(call[0], call[1].dtype()); }},
          {"Ceil", unary<Op::kCeil>},
          {"Celu", activation<celu>},
          {"Clip", convert_clip},
          {"Cos", unary<Op::kCos>},
          {"Cosh", unary<Op::kCosh>},
          {"Div", binary<Op::kDiv>},
          {"Dropout", convert_dropout, "Inference only."},
          {"Elu", activation<elu>},
          {"Equal", binary<Op::kEq>},
          {"Erf", unary<Op::kErf>},
          {"Exp", unary<Op::kExp>},
          {"Expm1", unary<Op::kExpm1>},
          {"Floor", unary<Op::kFloor>},
          {"GeGLU", activation<geglu>},
          {"Gelu", [](Call& call) { return gelu(call, call[0]); }},
          {"Greater", [](Call& call) { return lt(call[1], call[0]); }},
          {"GreaterOrEqual", [](Call& call) { return le(call[1], call[0]); }},
          {"HardSigmoid", activation<hard_sigmoid>},
          {"HardSwish", activation<hard_swish>},
          {"IsInf", convert_is_inf},
          {"IsNaN", [](Call& call) { return ne(call[0], call[0]); }},
          {"LeakyRelu", activation<leaky_relu>},
          {"Less", binary<Op::kLt>},
          {"LessOrEqual", binary<Op::kLe>},
          {"Log", unary<Op::kLog>},
          {"Log1p", unary<Op::kLog1p>},
          {"Max", variadic<Op::kMaximum>},
          {"Mean", [](Call& call) { return variadic<Op::kAdd>(call) / ssize(call.items()); }},
          {"Min", variadic<Op::kMinimum>},
          {"Mish", activation<mish>},
          {"Mod", convert_mod},
          {"Mul", binary<Op::kMul>},
          {"Neg", unary<Op::kNeg>},
          {"Not", unary<Op::kNot>},
          {"Or", binary<Op::kOr>},
          {"Pow", convert_pow},
          {"PRelu", [](Call& call) { return where(lt(call[0], 0), call[0] * call[1], call[0]); }},
          {"Reciprocal", [](Call& call) { return 1 / call[0]; }},
          {"Relu", unary<Op::kRelu>},
          {"Round", unary<Op::kRound>},
          {"Selu", activation<selu>},
          {"Shrink", activation<shrink>},
          {"Sigmoid", unary<Op::kSigmoid>},
          {"Sign", activation<sign>},
          {"Sin", unary<Op::kSin>},
          {"Sinh", unary<Op::kSinh>},
          {"Softplus", activation<softplus>},
          {"Softsign", activation<softsign>},
          {"Sqrt", unary<Op::kSqrt>},
          {"Sub", binary<Op::kSub>},
          {"Sum", variadic<Op::kAdd>},
          {"SwiGLU", activation<swiglu>},
          {"Swish", activation<swish>},
          {"Tan", unary<Op::kTan>},
          {"Tanh", unary<Op::kTanh>},
          {"ThresholdedRelu", activation<thresholded_relu>},
          {"Where", [](Call& call) { return where(call[0], call[1], call[2]); }},
          {"Xor", binary<Op::kXor>},
      }};
}

}  // namespace sluice::onnx
