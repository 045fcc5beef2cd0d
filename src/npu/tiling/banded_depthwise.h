#pragma once

#include <map>

#include "npu/tiling/tile_builder.h"

namespace sluice::npu {

// Lets idle TEs take some channels of a depthwise convolution. A row of the product is a few
// neighbouring pixels of a few channels, which share most of their inputs. Its weights are a banded
// matrix, which is spread out in SPM from the kernel.
class BandedDepthwise {
 public:
  explicit BandedDepthwise(TileBuilder& builder);

  // It takes this many channels from the first on, `block()` at a time. Perhaps none.
  int64_t channels() const { return channels_; }
  int64_t block() const { return block_; }
  // The largest buffer that it needs for a tile of so many pixels.
  int64_t bytes_for(int64_t pixels) const;

  // For whole rows of the image.
  void emit_tile(Range pixels, Range channels);

 private:
  int64_t span(int64_t side) const;  // The input columns under so many neighbouring outputs.
  int64_t depth(int64_t side, int64_t block) const;
  cmdq::Product constants_for(Range channels);
  cmdq::Operand repeated(TensorId id, const View& vector);

  TileBuilder& builder_;
  const Layer& layer_;
  int64_t channels_ = 0, block_ = 1;
  int64_t side_ = 1;                            // The pixels in a row of the product.
  std::map<int64_t, cmdq::Product> constants_;  // By first channel.
};

}  // namespace sluice::npu
