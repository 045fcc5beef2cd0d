#pragma once

#include <vector>

#include "npu/tiling/tile_builder.h"

// The sizes of tiles for layers that need no TE.
namespace sluice::npu {

// How many elements fit in a buffer, at the widest type that the layer meets.
int64_t elements_that_fit(const TileBuilder& builder, int64_t bytes);

// Enough tiles to keep every VE busy while others are fetched, each long enough to hide start-up.
int64_t elements_per_tile(const TileBuilder& builder, int64_t total, int64_t passes = 1);

// Appends even tiles of up to `elements` elements and `widest` columns.
void cut_rect(Rect rect, int64_t elements, int64_t widest, std::vector<Rect>& tiles);

}  // namespace sluice::npu
