#pragma once

#include "npu/tiling/tile_builder.h"

// One lowering template for each kind of layer. Each cuts the builder's current layer into tiles
// and emits their commands.
namespace sluice::npu {

void lower_gemm(TileBuilder& builder);
void lower_conv(TileBuilder& builder);
void lower_matmul(TileBuilder& builder);
void lower_window(TileBuilder& builder);
void lower_attention(TileBuilder& builder);
void lower_vector(TileBuilder& builder);
void lower_reduction(TileBuilder& builder);
void lower_long_rows(TileBuilder& builder);  // Of a norm or softmax, where no buffer holds one.
void lower_copy(TileBuilder& builder);
void lower_gather(TileBuilder& builder);
void lower_host_call(TileBuilder& builder);

// Whether the layer only transposes a result for the host, which it does in its source's order.
bool turns_into_output(const Layer& layer, const IrTensor& output);

// The step that cuts `total` into as few pieces of at most `most` as possible, all about equal.
inline int64_t even_step(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

// Doubled for each step up and halved for each step down.
inline int64_t tuned(int64_t size, int steps) {
  return steps >= 0 ? size << steps : std::max<int64_t>(1, size >> -steps);
}

}  // namespace sluice::npu
