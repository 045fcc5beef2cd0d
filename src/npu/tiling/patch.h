#pragma once

#include "npu/tiling/tile_builder.h"

// What convolutions and pooling share: tiles of output pixels, and the input that they slide over.
namespace sluice::npu {

// Runs of `pixels` output pixels: whole rows of one image, or else parts of one row.
std::vector<Range> split_pixels(const Layer& layer, int64_t pixels);

// Any pixels as such runs: the rest of a row, whole rows of each image, and the start of a row.
std::vector<Range> rectangular_runs(const Layer& layer, Range pixels);

// The input pixels under such a run, for a kernel of `rows` by `cols` taps.
int64_t patch_pixels(const Layer& layer, int64_t pixels, int64_t rows, int64_t cols);

struct Patch {
  cmdq::Operand input;  // Absent if every tap is padding.
  cmdq::Window window;
  cmdq::Dims shape;  // [out_h, out_w, channels]
};

// The input for one of those runs, for some of the kernel's taps and some channels.
Patch fetch_patch(TileBuilder& builder, Range pixels, Rect taps, Range channels);

}  // namespace sluice::npu
