#pragma once

#include <functional>

#include "npu/tiling/tile_builder.h"

// Picks the tiles and the loop order of a matrix product, by an estimate of its cycles.
namespace sluice::npu {

struct ProductProblem {
  int64_t m, n, k;
  Format left, right, result;
  bool left_in_dram, right_in_dram;
  int64_t group_size = 0;       // The weights along k that share a scale, if not all.
  Ints row_steps, depth_steps;  // The tile sizes to try along m and k, falling.
  // The height of the left operand's tiles, if tiles of that height need no copy.
  int64_t free_rows = 0;
  // For a convolution: the input elements from which im2col makes a tile of so many rows and steps.
  std::function<int64_t(int64_t rows, int64_t depth)> patch_elements;
};

struct ProductTiling {
  int64_t rows, cols, depth;
  bool rows_outermost;
  // Whether an operand's tile stays in SPM for its later uses, or is fetched again for each.
  bool keeps_left, keeps_right;
  // The row tiles that pass one block of weights while an array holds it.
  int64_t chain = 1;
};

// Tile sizes for `total`, falling: multiples of `unit` that cut it about evenly.
Ints tile_steps(int64_t total, int64_t unit);
// The same, and then smaller sizes than `unit`, for an SPM that holds no more.
Ints tile_steps_down_to_one(int64_t total, int64_t unit);

// Tile heights for `total` rows. An output-stationary array takes a block of rows at a time.
Ints row_steps(int64_t total, int64_t unit, const cmdq::Hardware& hardware);

ProductTiling choose_tiling(const TileBuilder& builder, const ProductProblem& problem);

}  // namespace sluice::npu
