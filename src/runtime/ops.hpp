// What generated kernels call, on every device. It is compiled with each of them, so it includes
// nothing. op_NAME is the primitive NAME of graph/ops.def. 16-bit floats are computed as f32.
//
// The device's prelude comes first, and defines FN, widen(), narrow(), bit_cast(), and the
// functions of <cmath> as op_NAME.

// Where integers wrap without undefined behaviour.
template <class T, bool = sizeof(T) == 8>
struct Wrapping {
  using type = u32;
};
template <class T>
struct Wrapping<T, true> {
  using type = u64;
};
template <class T>
using Bits = typename Wrapping<T>::type;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr bool kIsFloat = T(0.5) != T(0) && T(2) != T(1);

// Memory to values and back.
template <class T> FN T load(const T* from) { return *from; }
FN bool load(const b8* from) { return from->bits != 0; }
FN f32 load(const f16* from) { return widen(f16{from->bits}); }
FN f32 load(const bf16* from) { return widen(bf16{from->bits}); }
template <class T> FN void store(T* to, T value) { *to = value; }
FN void store(b8* to, bool value) { to->bits = value; }
FN void store(f16* to, f32 value) { to->bits = narrow<f16>(value).bits; }
FN void store(bf16* to, f32 value) { to->bits = narrow<bf16>(value).bits; }

// Indices. Those that are divided are never negative.
template <class Index> FN Index quot(Index a, Index b) { return Bits<Index>(a) / Bits<Index>(b); }
template <class Index> FN Index rem(Index a, Index b) { return Bits<Index>(a) % Bits<Index>(b); }
template <class Index> FN Index least(Index a, Index b) { return a < b ? a : b; }
FN bool is_outside(i64 index, i64 size) { return (index < -size) | (index >= size); }
FN i64 position(i64 index, i64 size) {
  return is_outside(index, size) ? 0 : index < 0 ? index + size : index;
}

template <class To, class From>
FN To op_cast(From x) {
  if constexpr (!kIsFloat<From> || kIsFloat<To> || To(2) == To(1)) return To(x);
  else if constexpr (sizeof(To) < 4 || (sizeof(To) == 4 && kIsSigned<To>)) return To(i32(x));
  else if constexpr (sizeof(To) == 8 && !kIsSigned<To>) return x < 0 ? To(i64(x)) : To(x);
  else return To(i64(x));
}

template <class T> FN T op_add(T a, T b) { return T(Bits<T>(a) + Bits<T>(b)); }
template <class T> FN T op_sub(T a, T b) { return T(Bits<T>(a) - Bits<T>(b)); }
template <class T> FN T op_mul(T a, T b) { return T(Bits<T>(a) * Bits<T>(b)); }
template <class T> FN T op_neg(T x) { return T(-Bits<T>(x)); }
template <class T> FN T op_abs(T x) { return x < 0 ? op_neg(x) : x; }
template <class T>
FN T op_div(T a, T b) {
  return b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? op_neg(a) : T(a / b);
}
template <class T>
FN T op_rem(T a, T b) {
  return b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T>
FN T op_pow(T base, T exponent) {
  if (exponent < 0) return base == T(-1) ? T(exponent & 1 ? -1 : 1) : T(base == 1);
  T result = 1;
  for (; exponent != 0; exponent >>= 1, base = op_mul(base, base)) {
    if (exponent & 1) result = op_mul(result, base);
  }
  return result;
}

#define ARITHMETIC(T)                     \
  FN T op_add(T a, T b) { return a + b; } \
  FN T op_sub(T a, T b) { return a - b; } \
  FN T op_mul(T a, T b) { return a * b; } \
  FN T op_div(T a, T b) { return a / b; } \
  FN T op_neg(T x) { return -x; }
ARITHMETIC(f32)
ARITHMETIC(f64)

template <class T> FN T op_maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> FN T op_minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> FN T op_and(T a, T b) { return a & b; }
template <class T> FN T op_or(T a, T b) { return a | b; }
template <class T> FN T op_xor(T a, T b) { return a ^ b; }
template <class T> FN T op_not(T x) { return ~x; }
FN bool op_not(bool x) { return !x; }
template <class T>
FN T op_shift_left(T x, T count) {
  return Bits<T>(count) < 8 * sizeof(T) ? T(Bits<T>(x) << count) : T(0);
}
template <class T>
FN T op_shift_right(T x, T count) {
  return Bits<T>(count) < 8 * sizeof(T) ? T(x >> count) : T(x < 0 ? -1 : 0);
}
template <class T> FN bool op_eq(T a, T b) { return a == b; }
template <class T> FN bool op_ne(T a, T b) { return a != b; }
template <class T> FN bool op_lt(T a, T b) { return a < b; }
template <class T> FN bool op_le(T a, T b) { return a <= b; }
template <class T> FN T op_where(bool condition, T a, T b) { return condition ? a : b; }
