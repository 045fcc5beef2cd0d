#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "graph/eval/kernels.h"
#include "graph/shapes.h"
#include "support/error.h"

namespace sluice::graph::eval {
namespace {

template <class T>
T greater_of(T a, T b) {
  return b > a || b != b ? b : a;  // NOLINT(misc-redundant-expression): true for NaN.
}

template <class T>
T lesser_of(T a, T b) {
  return b < a || b != b ? b : a;  // NOLINT(misc-redundant-expression): true for NaN.
}

// Unsigned arithmetic wraps, where signed overflow is undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <class T>
T integer_power(T base, T exponent) {
  if (std::cmp_less(exponent, 0)) {
    if (base == 1 || base == T(-1)) return exponent % 2 == 0 ? 1 : base;
    return 0;
  }
  uint64_t result = 1;
  for (uint64_t square = base; exponent > 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) result *= square;
  }
  return result;
}

// Applies a function to the elements of one operand or of two.
template <class T>
struct Mapper {
  const Tensor& left;
  const Tensor& right;

  template <class Result = T, class F>
  Tensor binary(F f) const {
    Tensor result(kDTypeOf<Result>, left.shape());
    const auto a = left.values<T>(), b = right.values<T>();
    const auto out = result.values<Result>();
    for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<Result>(f(a[i], b[i]));
    return result;
  }

  Tensor unary(T (*f)(T)) const {
    return binary([f](T a, T) { return f(a); });
  }
};

template <std::floating_point T>
Tensor map_own(Op op, const Mapper<T>& m, DType) {
  switch (op) {
    case Op::kAbs: return m.unary(std::abs);
    case Op::kFloor: return m.unary(std::floor);
    case Op::kCeil: return m.unary(std::ceil);
    case Op::kTrunc: return m.unary(std::trunc);
    case Op::kRound: return m.unary(std::nearbyint);
    case Op::kSqrt: return m.unary(std::sqrt);
    case Op::kRsqrt: return m.unary([](T a) { return 1 / std::sqrt(a); });
    case Op::kExp: return m.unary(std::exp);
    case Op::kExpm1: return m.unary(std::expm1);
    case Op::kLog: return m.unary(std::log);
    case Op::kLog1p: return m.unary(std::log1p);
    case Op::kLog2: return m.unary(std::log2);
    case Op::kLog10: return m.unary(std::log10);
    case Op::kSin: return m.unary(std::sin);
    case Op::kCos: return m.unary(std::cos);
    case Op::kTan: return m.unary(std::tan);
    case Op::kAsin: return m.unary(std::asin);
    case Op::kAcos: return m.unary(std::acos);
    case Op::kAtan: return m.unary(std::atan);
    case Op::kSinh: return m.unary(std::sinh);
    case Op::kCosh: return m.unary(std::cosh);
    case Op::kTanh: return m.unary(std::tanh);
    case Op::kAsinh: return m.unary(std::asinh);
    case Op::kAcosh: return m.unary(std::acosh);
    case Op::kAtanh: return m.unary(std::atanh);
    case Op::kErf: return m.unary(std::erf);
    case Op::kErfc: return m.unary(std::erfc);
    case Op::kLgamma: return m.unary(std::lgamma);
    case Op::kAtan2: return m.binary([](T a, T b) { return std::atan2(a, b); });
    case Op::kDiv: return m.binary(std::divides<T>());
    case Op::kRem: return m.binary([](T a, T b) { return std::fmod(a, b); });
    case Op::kPow: return m.binary([](T a, T b) { return std::pow(a, b); });
    default: fail<InternalError>("{} is not an op on floats", op);
  }
}

template <std::integral T>
Tensor map_own(Op op, const Mapper<T>& m, DType dtype) {
  const uint64_t width = 8 * size_of(dtype);
  switch (op) {
    case Op::kAbs: return m.unary([](T a) -> T { return std::cmp_less(a, 0) ? -uint64_t(a) : a; });
    case Op::kNot: return m.binary([=](T a, T) { return dtype == DType::kBool ? !a : ~a; });
    case Op::kAnd: return m.binary(std::bit_and<T>());
    case Op::kOr: return m.binary(std::bit_or<T>());
    case Op::kXor: return m.binary(std::bit_xor<T>());
    case Op::kPow: return m.binary(integer_power<T>);
    case Op::kDiv:
      return m.binary([](T a, T b) -> T {
        if (std::cmp_equal(b, -1)) return -uint64_t(a);
        return b == 0 ? 0 : a / b;
      });
    case Op::kRem:
      return m.binary([](T a, T b) { return b == 0 || std::cmp_equal(b, -1) ? 0 : a % b; });
    case Op::kShiftLeft:
      return m.binary([=](uint64_t a, uint64_t count) { return count < width ? a << count : 0; });
    case Op::kShiftRight:
      return m.binary(
          [=](T a, uint64_t count) { return count < width ? a >> count : a >> 63 >> 1; });
    default: fail<InternalError>("{} is not an op on integers", op);
  }
}

template <class T>
Tensor map_any(Op op, const Mapper<T>& m, DType dtype) {
  switch (op) {
    case Op::kNeg: return m.binary([](Wrapping<T> a, T) { return -a; });
    case Op::kAdd: return m.binary(std::plus<Wrapping<T>>());
    case Op::kSub: return m.binary(std::minus<Wrapping<T>>());
    case Op::kMul: return m.binary(std::multiplies<Wrapping<T>>());
    case Op::kMaximum: return m.binary([](T a, T b) { return greater_of(a, b); });
    case Op::kMinimum: return m.binary([](T a, T b) { return lesser_of(a, b); });
    case Op::kEq: return m.template binary<bool>(std::equal_to<T>());
    case Op::kNe: return m.template binary<bool>(std::not_equal_to<T>());
    case Op::kLt: return m.template binary<bool>(std::less<T>());
    case Op::kLe: return m.template binary<bool>(std::less_equal<T>());
    default: return map_own(op, m, dtype);
  }
}

// Floats fold in double.
template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, T, double>;

template <class T>
T join(Reducer reducer, T a, T b) {
  switch (reducer) {
    case Reducer::kSum: return Wrapping<T>(a) + Wrapping<T>(b);
    case Reducer::kProd: return Wrapping<T>(a) * Wrapping<T>(b);
    case Reducer::kMax:
    case Reducer::kArgMax: return greater_of(a, b);
    default: return lesser_of(a, b);
  }
}

template <class T>
int64_t position_of_extreme(Reducer reducer, std::span<const T> row) {
  size_t best = 0;
  for (size_t i = 1; i < row.size() && !std::isnan(row[best]); ++i) {
    if (join(reducer, row[i], row[best]) != row[best]) best = i;
  }
  return static_cast<int64_t>(best);
}

template <class T>
Tensor reduce_rows(const Tensor& rows, Reducer reducer, const Scalar& identity, const Ints& shape) {
  const bool finds = reducer >= Reducer::kArgMax;
  Tensor result(finds ? DType::kInt64 : kDTypeOf<T>, shape);
  const int64_t length = rows.numel() / std::max<int64_t>(result.numel(), 1);
  for (int64_t i = 0; i < result.numel(); ++i) {
    const auto row = rows.values<T>().subspan(i * length, length);
    if (finds) {
      result.values<int64_t>()[i] = position_of_extreme(reducer, row);
      continue;
    }
    using A = Accumulator<T>;
    A total = identity.real() ? A(*identity.real()) : A(identity.integer()->value());
    for (const T element : row) total = join<A>(reducer, total, element);
    result.values<T>()[i] = static_cast<T>(total);
  }
  return result;
}

}  // namespace

DType working_dtype(DType dtype) {
  if (is_floating(dtype)) return is_half(dtype) ? DType::kFloat32 : dtype;
  return dtype == DType::kUInt64 ? dtype : DType::kInt64;
}

Tensor map(Op op, std::span<const Tensor> operands) {
  const DType dtype = operands[0].dtype();
  const Tensor left = operands[0].cast(working_dtype(dtype));
  const Tensor right = operands.size() > 1 ? operands[1].cast(left.dtype()) : left;
  const Tensor result = with_working_type(
      dtype, [&]<class T>(T) { return map_any(op, Mapper<T>{left, right}, dtype); });
  return info(op).form == Form::kCompare ? result : result.cast(dtype);
}

Tensor select(const Tensor& condition, const Tensor& then, const Tensor& otherwise) {
  Tensor result = otherwise.clone();
  const size_t width = size_of(result.dtype());
  const auto chosen = condition.bytes();
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (chosen[i] != std::byte{0})
      std::memcpy(result.data() + i * width, then.data() + i * width, width);
  }
  return result;
}

Tensor reduced(const Tensor& x, const Reducing& reducing, const Ints& shape) {
  const Reducer reducer = reducing.reducer;
  std::vector<int> order = axis_range(0, x.rank());
  std::ranges::stable_partition(order,
                                [&](int a) { return std::ranges::count(reducing.axes, a) == 0; });
  const Tensor rows = permuted(x, order).cast(working_dtype(x.dtype()));
  const Tensor result = with_working_type(x.dtype(), [&]<class T>(T) {
    return reduce_rows<T>(rows, reducer, identity_of(reducer, x.dtype()), shape);
  });
  return reducer >= Reducer::kArgMax ? result : result.cast(x.dtype());
}

Tensor scanned(const Tensor& x, const Reducing& reducing) {
  const int64_t length = x.shape()[reducing.axes[0]];
  const int64_t stride = row_major_strides(x.shape())[reducing.axes[0]];
  return with_working_type(x.dtype(), [&]<class T>(T) {
    using A = Accumulator<T>;
    Tensor result = x.cast(kDTypeOf<A>).clone();
    const auto values = result.values<A>();
    for (int64_t i = 0; i < x.numel(); ++i) {
      if (i / stride % length > 0)
        values[i] = join(reducing.reducer, values[i - stride], values[i]);
    }
    return result.cast(x.dtype());
  });
}

Tensor combined(const Tensor& x, const Tensor& updates, const Ints& offsets, Reducer reducer) {
  return with_working_type(x.dtype(), [&]<class T>(T) {
    Tensor result = x.cast(kDTypeOf<T>).clone();
    const auto values = result.values<T>();
    const std::vector<T> added = updates.to_vector<T>();
    for (size_t i = 0; i < added.size(); ++i) {
      values[offsets[i]] = join(reducer, values[offsets[i]], added[i]);
    }
    return result.cast(x.dtype());
  });
}

}  // namespace sluice::graph::eval
