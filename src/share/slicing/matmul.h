#pragma once

#include <cstddef>
#include <cstdint>

#include "share/profile/profile.h"

namespace sluice::share {

// A matrix as a matmul sees it, after any transposition. Steps are in bytes.
struct Operand {
  const void* data = nullptr;
  int64_t element_size = 0;
  int64_t row_step = 0;
  int64_t column_step = 0;
  int64_t batch_step = 0;
};

enum class Axis : uint8_t { kRows, kColumns, kBatch };

// D = alpha A B + beta C, for each of a batch. A is m by k, and B is k by n.
struct Matmul {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 1;
  Operand a, b, c, d;
  bool rows_may_be_cut = true;
  bool columns_may_be_cut = true;
  bool batch_may_be_cut = true;
  int64_t batch_granule = 1;  // A slice may start only at its multiples.

  int64_t extent(Axis axis) const;
  // The matmul that computes `count` rows, columns or matrices of D. K is never cut, since that
  // would change the order of its sums.
  Matmul part(Axis axis, int64_t first, int64_t count) const;
  Cost cost() const;
};

}  // namespace sluice::share
