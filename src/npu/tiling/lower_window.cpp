// Pooling and depthwise convolution.

#include <algorithm>

#include "npu/tiling/banded_depthwise.h"
#include "npu/tiling/patch.h"
#include "npu/tiling/templates.h"
#include "npu/tiling/vector_tiling.h"

namespace sluice::npu {

void lower_window(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Rect taps{{0, layer.window.kernel_h}, {0, layer.window.kernel_w}};
  const int64_t all_channels = builder.output().cols, image = layer.out_h * layer.out_w;
  const auto patch_size = [&](int64_t pixels) {
    return std::max({pixels, patch_pixels(layer, pixels, taps.rows.size(), taps.cols.size()),
                     layer.inputs.size() > 1 ? taps.numel() : 0});
  };
  // Whole rows of all channels if they fit; else fewer channels, down to the lanes; else fewer
  // pixels.
  const int64_t room =
      builder.buffer_limit() * 8 / builder.tensor(layer.inputs[0].tensor).format.bits();
  const int64_t fit = std::min(room, builder.buffer_limit() * 8 / builder.output().format.bits());
  const int64_t fewest = std::min(builder.hardware().ve.lanes, fit / patch_size(1));
  const int64_t widest = tuned(std::min(all_channels, fit / patch_size(layer.out_w)),
                               std::min(0, builder.tuning().cols));
  BandedDepthwise banded(builder);
  const int64_t channels =
      even_step(std::max<int64_t>(1, all_channels - banded.channels()),
                std::min(std::max(widest, fewest), builder.buffer_limit() / Format{}.bytes(1)));
  const int64_t wanted = tuned(elements_per_tile(builder, builder.output().numel(), taps.numel()),
                               builder.strategy().window_grain) /
                         std::min(all_channels, channels + banded.channels());
  int64_t pixels = even_step(layer.out_h, std::min(image, wanted) / layer.out_w) * layer.out_w;
  while (pixels > 1 && patch_size(pixels) * channels > fit) {
    pixels = pixels > layer.out_w ? pixels - layer.out_w : pixels / 2;
  }
  const int64_t on_tes = pixels >= layer.out_w ? banded.channels() : 0;
  while (on_tes > 0 && banded.bytes_for(pixels) > builder.buffer_limit()) pixels -= layer.out_w;

  for (const Range run : split_pixels(layer, pixels)) {
    for (const Range cols : split({on_tes, all_channels}, channels)) {
      const Patch patch = fetch_patch(builder, run, taps, cols);
      cmdq::Vector ve{
          .shape = patch.shape, .in = patch.input, .clamp = layer.clamp, .window = patch.window};
      if (layer.inputs.size() > 1) {
        const Ref& weights = layer.inputs[1];
        const View kernel =
            *weights.view.reshaped({taps.rows.size(), taps.cols.size(), all_channels});
        ve.in2 = builder.fetch_shared(weights.tensor, kernel.sliced(2, cols));
      }
      if (layer.inputs.size() > 2) {
        ve.in3 = builder.fetch_shared(layer.inputs[2].tensor, layer.inputs[2].view.sliced(0, cols));
      }
      if (layer.scales != kNoTensor) {
        ve.scales = builder.fetch_shared(layer.scales, View::dense({all_channels}).sliced(0, cols));
      }
      ve.out = builder.allocate_output({patch.shape[0], patch.shape[1], cols.size()});
      builder.emit(layer.opcode, ve);
      builder.commit({run, cols}, ve.out);
    }
    for (const Range cols : split({0, on_tes}, banded.block())) banded.emit_tile(run, cols);
  }
}

}  // namespace sluice::npu
