#pragma once

#include "runtime/library.h"

// How the operands of a Call lie in memory, in the terms that vendor libraries use.
namespace sluice::runtime {

// A MatMul as a batch of plain matmuls: a is m by k, b is k by n, and the result is row-major.
struct MatmulLayout {
  explicit MatmulLayout(const Call& call);

  struct Matrix {
    bool is_row_major;
    int64_t pitch;  // Elements from one row to the next, or from one column to the next.
  };
  // In elements.
  struct Offsets {
    int64_t a = 0, b = 0, result = 0;
  };
  struct BatchAxis {
    int64_t size;
    Offsets strides;
  };

  // Where each matmul starts.
  std::vector<Offsets> starts() const;

  int64_t m, n, k;
  Matrix a, b;
  std::vector<BatchAxis> batch;  // As few as can be: what m or a neighbour can absorb is gone.
};

// Whether it has these strides, on the axes where they matter.
bool lies_as(const TensorSpec& spec, const Ints& strides);
// Whether a convolution's input and result are both channels-last.
bool is_channels_last(const Call& call);
// The strides of a dense tensor whose axis 1 varies fastest.
Ints channels_last_strides(const Ints& sizes);
// Whether a bias follows the two factors.
bool has_bias(const Call& call);
// Whether a sum has no terms, which libraries refuse.
bool has_empty_operand(const graph::Node& node);

}  // namespace sluice::runtime
