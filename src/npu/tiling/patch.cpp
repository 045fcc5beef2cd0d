#include "npu/tiling/patch.h"

#include <algorithm>

namespace sluice::npu {
namespace {

// One axis of a window, narrowed to some outputs and taps.
struct Reach {
  Range inputs;
  int32_t padding, counted_before, counted_after;
};

Reach reach_of(Range outputs, Range taps, int64_t size, int64_t stride, int64_t dilation,
               int64_t padding, int64_t counted_before, int64_t counted_after) {
  const int64_t begin = outputs.begin * stride + taps.begin * dilation - padding;
  const int64_t end = (outputs.end - 1) * stride + (taps.end - 1) * dilation - padding + 1;
  const Range inputs{std::max<int64_t>(begin, 0), std::min(end, size)};
  return {inputs, static_cast<int32_t>(inputs.begin - begin),
          static_cast<int32_t>(inputs.begin == 0 ? counted_before : 0),
          static_cast<int32_t>(inputs.end == size ? counted_after : 0)};
}

}  // namespace

std::vector<Range> split_pixels(const Layer& layer, int64_t pixels) {
  const int64_t image = layer.out_h * layer.out_w;
  const bool whole_rows = pixels >= layer.out_w;
  const int64_t step = whole_rows ? pixels - pixels % layer.out_w : pixels;
  std::vector<Range> runs;
  const Range all{0, layer.inputs[0].view.shape[0] * image};
  for (const Range outer : split(all, whole_rows ? image : layer.out_w)) {
    for (const Range run : split(outer, step)) runs.push_back(run);
  }
  return runs;
}

std::vector<Range> rectangular_runs(const Layer& layer, Range pixels) {
  std::vector<Range> runs;
  for (int64_t at = pixels.begin; at < pixels.end; at = runs.back().end) {
    const int64_t rows_end = std::min(pixels.end - pixels.end % layer.out_w,
                                      round_up(at + 1, layer.out_h * layer.out_w));
    const bool whole_rows = at % layer.out_w == 0 && rows_end > at;
    runs.push_back(
        {at, whole_rows ? rows_end : std::min(pixels.end, round_up(at + 1, layer.out_w))});
  }
  return runs;
}

int64_t patch_pixels(const Layer& layer, int64_t pixels, int64_t rows, int64_t cols) {
  const cmdq::Window& w = layer.window;
  const int64_t out_h = std::max<int64_t>(1, pixels / layer.out_w);
  const int64_t out_w = std::min(pixels, layer.out_w);
  return std::min<int64_t>(w.in_h, (out_h - 1) * w.stride_h + (rows - 1) * w.dilation_h + 1) *
         std::min<int64_t>(w.in_w, (out_w - 1) * w.stride_w + (cols - 1) * w.dilation_w + 1);
}

Patch fetch_patch(TileBuilder& builder, Range pixels, Rect taps, Range channels) {
  const Layer& layer = builder.layer();
  const int64_t image = pixels.begin / (layer.out_h * layer.out_w);
  const int64_t y = pixels.begin / layer.out_w % layer.out_h, x = pixels.begin % layer.out_w;
  const Range ys{y, y + std::max<int64_t>(1, pixels.size() / layer.out_w)};
  const Range xs{x, x + std::min(pixels.size(), layer.out_w)};

  Patch patch{.window = layer.window, .shape = {ys.size(), xs.size(), channels.size()}};
  cmdq::Window& w = patch.window;
  const Reach down = reach_of(ys, taps.rows, w.in_h, w.stride_h, w.dilation_h, w.pad_top,
                              w.counted_top, w.counted_bottom);
  const Reach across = reach_of(xs, taps.cols, w.in_w, w.stride_w, w.dilation_w, w.pad_left,
                                w.counted_left, w.counted_right);
  w.kernel_h = taps.rows.size();
  w.kernel_w = taps.cols.size();
  if (down.inputs.size() <= 0 || across.inputs.size() <= 0) return patch;

  w.in_h = down.inputs.size();
  w.in_w = across.inputs.size();
  std::tie(w.pad_top, w.counted_top, w.counted_bottom) =
      std::tie(down.padding, down.counted_before, down.counted_after);
  std::tie(w.pad_left, w.counted_left, w.counted_right) =
      std::tie(across.padding, across.counted_before, across.counted_after);
  const Ref& input = layer.inputs[0];
  const View box = input.view.at(0, image).sliced(0, down.inputs).sliced(1, across.inputs);
  patch.input = builder.fetch(input.tensor, box.sliced(2, channels));
  return patch;
}

}  // namespace sluice::npu
