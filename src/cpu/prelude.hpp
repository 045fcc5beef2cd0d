// The CPU's part of what generated kernels call; runtime/ops.hpp follows it. The common functions
// have no branches and call no library, so that the compiler vectorises the loops around them.

#define FN static inline __attribute__((always_inline))

using Index = i64;

template <class To, class From> FN To bit_cast(From x) { return __builtin_bit_cast(To, x); }

FN f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
FN f32 widen(f16 x) {
  const u32 bits = x.bits;
  const u32 shifted = (bits & 0x7fff) << 13;
  const u32 subnormal = bit_cast<u32>(bit_cast<f32>(shifted + 0x38800000) - 0x1p-14f);
  const u32 rebiased = shifted + (shifted >= 0x0f800000 ? 0x70000000 : 0x38000000);
  return bit_cast<f32>((shifted < 0x00800000 ? subnormal : rebiased) | (bits & 0x8000) << 16);
}

template <class T> FN T narrow(f32 x);
template <>
inline __attribute__((always_inline)) bf16 narrow<bf16>(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return {u16((x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
template <>
inline __attribute__((always_inline)) f16 narrow<f16>(f32 x) {
  const u32 bits = bit_cast<u32>(x) & 0x7fffffff;
  // Adding a half leaves the subnormal's bits, rounded, at the bottom of the sum.
  const u32 subnormal = bit_cast<u32>(bit_cast<f32>(bits) + 0.5f) - 0x3f000000;
  const u32 normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  const u32 finite = bits < 0x38800000 ? subnormal : normal;
  const u32 magnitude = bits < 0x47800000 ? finite : bits > 0x7f800000 ? 0x7e00 : 0x7c00;
  return {u16(magnitude | (bit_cast<u32>(x) >> 16 & 0x8000))};
}
template <class T> FN f32 round_to(f32 x) { return widen(narrow<T>(x)); }

#define WIDE(op, name) FN f64 op_##op(f64 x) { return __builtin_##name(x); }
#define UNARY(op, name) WIDE(op, name) FN f32 op_##op(f32 x) { return __builtin_##name##f(x); }
#define BINARY(op, name)                                          \
  FN f64 op_##op(f64 a, f64 b) { return __builtin_##name(a, b); } \
  FN f32 op_##op(f32 a, f32 b) { return __builtin_##name##f(a, b); }
UNARY(abs, fabs) UNARY(floor, floor) UNARY(ceil, ceil) UNARY(trunc, trunc) UNARY(round, nearbyint)
UNARY(sqrt, sqrt) UNARY(expm1, expm1) UNARY(log1p, log1p) UNARY(erfc, erfc) UNARY(lgamma, lgamma)
WIDE(sin, sin) WIDE(cos, cos) UNARY(tan, tan) UNARY(asin, asin) UNARY(acos, acos)
UNARY(atan, atan) UNARY(sinh, sinh) UNARY(cosh, cosh) UNARY(asinh, asinh) UNARY(acosh, acosh)
UNARY(atanh, atanh) WIDE(exp, exp) WIDE(log, log) WIDE(tanh, tanh) WIDE(erf, erf)
WIDE(log2, log2) WIDE(log10, log10)
BINARY(atan2, atan2) BINARY(rem, fmod) BINARY(pow, pow)
template <class T> FN T op_rsqrt(T x) { return 1 / op_sqrt(x); }

// Written with masks, since GCC turns a chain of selections into branches, which don't vectorise.
FN f32 op_where(bool condition, f32 a, f32 b) {
  const u32 mask = -u32(condition);
  return bit_cast<f32>((bit_cast<u32>(a) & mask) | (bit_cast<u32>(b) & ~mask));
}
#define BYTES(T)                                                                        \
  FN T op_where(bool condition, T a, T b) { return b ^ ((a ^ b) & T(-T(condition))); } \
  FN T op_maximum(T a, T b) { return a > b ? a : b; }
BYTES(u8) BYTES(i8)
// Of two zeros they give the first, so relu(-0) is -0, as it is in PyTorch on the CPU.
FN f32 op_maximum(f32 a, f32 b) { return op_where(b != b, b, b > a ? b : a); }
FN f32 op_minimum(f32 a, f32 b) { return op_where(b != b, b, b < a ? b : a); }
FN f64 op_maximum(f64 a, f64 b) { return (b > a) | (b != b) ? b : a; }
FN f64 op_minimum(f64 a, f64 b) { return (b < a) | (b != b) ? b : a; }

FN f32 mad(f32 a, f32 b, f32 c) {
#if defined(__FP_FAST_FMAF) || defined(__FMA__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// The highest power comes first. The coefficients below are minimax fits, good to about an ulp.
FN f32 horner(f32, f32 sum) { return sum; }
template <class... Rest>
FN f32 horner(f32 x, f32 sum, f32 next, Rest... rest) {
  return horner(x, mad(sum, x, next), rest...);
}

// e^x as fraction * 2^power, for |x| up to 128.
FN f32 exp_fraction(f32 x, i32& power) {
  const f32 shifted = mad(x, 1.44269504f, 0x1.8p23f);
  power = bit_cast<i32>(shifted) - 0x4b400000;
  const f32 n = shifted - 0x1.8p23f;
  const f32 r = mad(n, 2.12194440e-4f, mad(n, -0.693359375f, x));
  return horner(r, 0.00138145982f, 0.00836871571f, 0.041668388f, 0.166665206f, 0.499999934f, 1, 1);
}
FN f32 two_to(i32 power) { return bit_cast<f32>(u32(power + 127) << 23); }
// For |x| up to 80.
FN f32 moderate_exp(f32 x) {
  i32 power;
  const f32 fraction = exp_fraction(x, power);
  return fraction * two_to(power);
}

FN f32 op_exp(f32 x) {
  // Underflow is slow, and a masked softmax is full of it.
  const bool vanishes = x < -104;
  i32 power;
  const f32 fraction = exp_fraction(vanishes ? 0 : x > 89 ? 89 : x, power);
  return vanishes ? 0 : fraction * two_to(power >> 1) * two_to(power - (power >> 1));
}

// The logarithm of x / 2^power, which lies in [sqrt(1/2), sqrt(2)).
FN f32 log_fraction(f32 x, f32& power) {
  const bool tiny = x < 0x1p-126f;
  const u32 bits = bit_cast<u32>(tiny ? x * 0x1p24f : x);
  const i32 exponent = i32(bits - 0x3f3504f3) >> 23;
  power = exponent - (tiny ? 24 : 0);
  const f32 f = bit_cast<f32>(bits - (u32(exponent) << 23)) - 1;
  const f32 s = f / (2 + f);
  return mad(s, s * s * horner(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3) - f, f);
}
// `result`, if x is positive and finite.
FN f32 logarithm_of(f32 x, f32 result) {
  const f32 special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? result : special;
}

// Constants come in two parts, so that the larger times the power is exact.
FN f32 op_log(f32 x) {
  f32 power;
  const f32 rest = log_fraction(x, power);
  return logarithm_of(x, mad(power, 0.693359375f, mad(power, -2.12194440e-4f, rest)));
}
FN f32 op_log2(f32 x) {
  f32 power;
  const f32 rest = log_fraction(x, power);
  return logarithm_of(x, mad(rest, 1.44269504f, power));
}
FN f32 op_log10(f32 x) {
  f32 power;
  const f32 rest = log_fraction(x, power) * 0.434294482f;
  return logarithm_of(x, mad(power, 0.30078125f, mad(power, 2.48745664e-4f, rest)));
}

FN f32 op_tanh(f32 x) {
  const f32 t = op_abs(x) > 10 ? 10 : op_abs(x);
  const f32 near = mad(t, t * t * horner(t * t, -0.00570499483f, 0.0206390951f, -0.0537397178f,
                                         0.133314422f, -0.333332819f), t);
  const f32 far = 1 - 2 / (moderate_exp(2 * t) + 1);
  return __builtin_copysignf(t < 0.625f ? near : far, x);
}

FN f32 op_erf(f32 x) {
  const f32 t = op_abs(x) > 4 ? 4 : op_abs(x);
  const f32 near = mad(t, horner(t * t, -0.000599963421f, 0.00499488381f, -0.0267677655f,
                                 0.112818477f, -0.376124967f, 0.12837915f), t);
  const f32 far = 1 - moderate_exp(t * horner(t, -1.52453858e-05f, 0.000360230626f,
      -0.00378423273f, 0.0240415355f, -0.106539505f, -0.634980469f, -1.12868782f));
  return __builtin_copysignf(t < 0.92f ? near : far, x);
}

// sin(x + 2 pi turns). 1 / (2 pi) comes in parts of 29 bits, whose products with a float are exact,
// so whole turns drop out of even the largest.
FN f64 part_turn(f64 turns) { return turns - op_round(turns); }
FN f32 shifted_sine(f64 x, f64 turns) {
  turns += part_turn(x * 0x1.45f306d0p-3);
  turns += part_turn(x * 0x1.93910540p-32);
  turns += part_turn(x * 0x1.4fe13ab0p-61);
  turns += part_turn(x * 0x1.d1f534d0p-90);
  turns += part_turn(x * 0x1.b81b6c50p-119);
  turns = part_turn(turns) + x * 0x1.5993c439041fep-150;
  const f64 t = op_abs(turns) > 0.25 ? __builtin_copysign(0.5, turns) - turns : turns;
  const f64 u = t * t;
  const f64 high = ((3.819952585 * u - 15.094642577) * u + 42.058693945) * u - 76.705859753;
  return t * (((high * u + 81.6052492761) * u - 41.3417022404) * u + 6.28318530718);
}
FN f32 op_sin(f32 x) { return op_where(x == 0, x, shifted_sine(x, 0)); }
FN f32 op_cos(f32 x) { return shifted_sine(x, 0.25); }

// A float as an integer of the same order, with NaN as the extreme that is sought. Unlike floats,
// integers have a maximum that vectorises.
template <class Key, class T>
FN Key order_key(T x, Key nan) {
  const Key bits = bit_cast<Key>(x);
  return x != x ? nan : bits < 0 ? bits ^ Key(~0ULL >> (65 - 8 * sizeof(Key))) : bits;
}
template <class T, class Key>
FN T from_order_key(Key key) {
  return bit_cast<T>(key < 0 ? key ^ Key(~0ULL >> (65 - 8 * sizeof(Key))) : key);
}
template <class T> FN T larger(T a, T b) { return a > b ? a : b; }
template <class T> FN T smaller(T a, T b) { return a < b ? a : b; }

// Starts to bring elements into the second-level cache. They needn't exist.
template <int kCount, class T>
FN void fetch(const T* first) {
#pragma GCC unroll 4
  for (int at = 0; at < kCount * sizeof(T); at += 64) __builtin_prefetch((const char*)first + at, 0, 2);
}
