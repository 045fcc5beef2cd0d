#include <algorithm>
#include <array>

#include "graph/eval/kernels.h"

namespace sluice::graph::eval {
namespace {

// A tile of the result stays in registers while a panel of b, which fits in L1, streams past.
constexpr int64_t kTileRows = 4;
constexpr int64_t kTileColumns = 16;
constexpr int64_t kPanelDepth = 256;

template <class T>
struct Matmul {
  const T* a;  // [m, k]
  const T* b;  // [k, n]
  T* c;        // [m, n], added to.
  int64_t m, n, k;
};

template <class T>
[[gnu::always_inline]] inline void add_matmul(const Matmul<T>& p) {
  // A vector of the width of AVX2, which the compiler splits on a narrower machine.
  using Lanes [[gnu::vector_size(32)]] = T;
  constexpr int64_t kLanes = sizeof(Lanes) / sizeof(T);
  constexpr int64_t kVectors = kTileColumns / kLanes;
  Lanes panel[kPanelDepth][kVectors] = {};
  for (int64_t k0 = 0; k0 < p.k; k0 += kPanelDepth) {
    const int64_t depth = std::min(kPanelDepth, p.k - k0);
    for (int64_t j0 = 0; j0 < p.n; j0 += kTileColumns) {
      const int64_t columns = std::min(kTileColumns, p.n - j0);
      for (int64_t k = 0; k < depth; ++k) {
        __builtin_memcpy(panel[k], p.b + (k0 + k) * p.n + j0, columns * sizeof(T));
      }
      for (int64_t i0 = 0; i0 < p.m; i0 += kTileRows) {
        std::array<const T*, kTileRows> rows;  // Past the end, the last row repeats unused.
        for (int64_t i = 0; i < kTileRows; ++i)
          rows[i] = p.a + std::min(i0 + i, p.m - 1) * p.k + k0;
        Lanes tile[kTileRows][kVectors] = {};
        for (int64_t k = 0; k < depth; ++k) {
          for (int64_t i = 0; i < kTileRows; ++i) {
            for (int64_t v = 0; v < kVectors; ++v) tile[i][v] += rows[i][k] * panel[k][v];
          }
        }
        T sums[kTileRows][kTileColumns];
        __builtin_memcpy(sums, tile, sizeof tile);
        for (int64_t i = 0; i < std::min(kTileRows, p.m - i0); ++i) {
          for (int64_t j = 0; j < columns; ++j) p.c[(i0 + i) * p.n + j0 + j] += sums[i][j];
        }
      }
    }
  }
}

template <class T>
void accumulate(const Matmul<T>& matmul) {
  add_matmul(matmul);
}

#ifdef __x86_64__
// Without FMA, so that every machine gives the same bits.
[[gnu::target("avx2")]] void accumulate_avx2(const Matmul<float>& matmul) { add_matmul(matmul); }

void accumulate(const Matmul<float>& matmul) {
  __builtin_cpu_supports("avx2") ? accumulate_avx2(matmul) : accumulate<float>(matmul);
}
#endif

template <class T>
Tensor multiply_as(const Tensor& left, const Tensor& right, const Tensor* bias, const Ints& shape) {
  constexpr DType kDType = kDTypeOf<T>;
  Strided along_rows{0, Ints(shape.size(), 0)};
  along_rows.strides.back() = 1;
  Tensor c = bias ? strided(bias->cast(kDType), shape, along_rows) : Tensor(kDType, shape);
  if (c.numel() == 0) return c;
  const Tensor a = left.cast(kDType), b = right.cast(kDType);
  const int64_t n = shape.back(), k = a.shape().back();
  const int64_t m = b.rank() == 2 ? c.numel() / n : shape[shape.size() - 2];
  for (int64_t batch = 0; batch < c.numel() / (m * n); ++batch) {
    accumulate(Matmul<T>{a.values<T>().data() + batch * m * k, b.values<T>().data() + batch * k * n,
                         c.values<T>().data() + batch * m * n, m, n, k});
  }
  return c;
}

}  // namespace

Tensor multiplied(const Tensor& a, const Tensor& b, const Tensor* bias, const Ints& shape) {
  return with_working_type(a.dtype(), [&]<class T>(T) {
    using Element = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    return multiply_as<Element>(a, b, bias, shape).cast(a.dtype());
  });
}

}  // namespace sluice::graph::eval
