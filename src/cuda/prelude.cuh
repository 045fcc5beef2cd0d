// CUDA's part of what generated kernels call. ptx.cuh comes before it, and runtime/ops.hpp after.

template <class To, class From>
FN To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

FN f32 widen(f16 x) { return unpack_f16(x.bits); }
FN f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
FN u32 pack(f16, f32 low, f32 high) { return pack_f16(low, high); }
FN u32 pack(bf16, f32 low, f32 high) { return pack_bf16(low, high); }
FN f32 high_half(f16, u32 pair) { return unpack_f16(pair >> 16); }
FN f32 high_half(bf16, u32 pair) { return bit_cast<f32>(pair & 0xffff0000); }
FN f32 rounded(f16, f32 x) { return unpack_f16(pack_f16(x, 0)); }
FN f32 rounded(bf16, f32 x) { return bit_cast<f32>(pack_bf16(0, x)); }
template <class T>
FN T narrow(f32 x) {
  return {u16(pack(T{}, x, 0))};
}
template <class T>
FN f32 round_to(f32 x) {
  return rounded(T{}, x);
}

#define UNARY(op, name)                     \
  FN f64 op_##op(f64 x) { return name(x); } \
  FN f32 op_##op(f32 x) { return name##f(x); }
#define BINARY(op, name)                              \
  FN f64 op_##op(f64 a, f64 b) { return name(a, b); } \
  FN f32 op_##op(f32 a, f32 b) { return name##f(a, b); }
// clang-format off
UNARY(abs, fabs) UNARY(floor, floor) UNARY(ceil, ceil) UNARY(trunc, trunc) UNARY(round, rint)
UNARY(sqrt, sqrt) UNARY(rsqrt, rsqrt) UNARY(exp, exp) UNARY(expm1, expm1) UNARY(log, log)
UNARY(log2, log2) UNARY(log10, log10)
UNARY(log1p, log1p) UNARY(erf, erf) UNARY(erfc, erfc) UNARY(lgamma, lgamma) UNARY(sin, sin)
UNARY(cos, cos) UNARY(tan, tan) UNARY(asin, asin) UNARY(acos, acos) UNARY(atan, atan)
UNARY(sinh, sinh) UNARY(cosh, cosh) UNARY(tanh, tanh) UNARY(asinh, asinh) UNARY(acosh, acosh)
UNARY(atanh, atanh) BINARY(atan2, atan2) BINARY(rem, fmod) BINARY(pow, pow)
// As in PyTorch on CUDA, -0 counts as less than 0.
FN f32 op_maximum(f32 a, f32 b) { return max_or_nan(a, b); }
FN f32 op_minimum(f32 a, f32 b) { return -max_or_nan(-a, -b); }
FN f64 op_maximum(f64 a, f64 b) { return (a != a) | (b != b) ? a + b : fmax(a, b); }
FN f64 op_minimum(f64 a, f64 b) { return (a != a) | (b != b) ? a + b : fmin(a, b); }
// clang-format on

// For results that are about to be rounded to 16 bits: good to about 1e-5, at a fraction of the
// instructions. At two bytes an element, arithmetic would otherwise take longer than memory.
constexpr f32 kLog2E = 1.44269504f;
FN f32 fast_exp(f32 x) { return approximate_exp2(x * kLog2E); }
FN f32 fast_div(f32 a, f32 b) { return approximate_quotient(a, b); }
FN f32 fast_tanh(f32 x) {
  const f32 power = approximate_exp2(fabsf(x) * -2.88539008f);
  return fabsf(x) < 0.005f ? x : copysignf(__fdividef(1 - power, 1 + power), x);
}
FN f32 fast_erf(f32 x) {
  const f32 t = fminf(fabsf(x), 4.0f);
  f32 sum = fmaf(t, 0.000230954019f, -0.00402008073f);  // A minimax fit of log2(erfc(t)) / t.
  sum = fmaf(t, fmaf(t, sum, 0.0312723167f), -0.149729144f);
  sum = fmaf(t, fmaf(t, sum, -0.918242255f), -1.62791151f);
  return fabsf(x) >= 0.005f ? copysignf(1 - approximate_exp2(t * sum), x) : x * 1.12837917f;
}
