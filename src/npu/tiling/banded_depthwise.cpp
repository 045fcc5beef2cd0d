#include "npu/tiling/banded_depthwise.h"

#include <algorithm>
#include <cmath>

#include "npu/tiling/patch.h"

namespace sluice::npu {
namespace {

constexpr int64_t kMostNeighbours = 4, kFewestBandRows = 32;

bool tes_can_take(const TileBuilder& builder) {
  const Layer& layer = builder.layer();
  if (layer.opcode != cmdq::Opcode::kDepthwise || layer.window.dilation_w > 1) return false;
  // The zeros between the bands would turn one infinity into many NaNs.
  const auto offers = [&](const std::vector<int>& widths, int input) {
    const Format& format = builder.tensor(layer.inputs[input].tensor).format;
    return !format.is_float() && std::ranges::count(widths, format.bits()) > 0;
  };
  return offers(builder.hardware().widths.activation, 0) &&
         offers(builder.hardware().widths.weight, 1);
}

}  // namespace

BandedDepthwise::BandedDepthwise(TileBuilder& builder)
    : builder_(builder), layer_(builder.layer()) {
  const double share = builder.strategy().te_depthwise;
  if (share == 0 || !tes_can_take(builder)) return;
  const cmdq::Hardware& hardware = builder.hardware();
  const Format &input = builder.tensor(layer_.inputs[0].tensor).format,
               &weights = builder.tensor(layer_.inputs[1].tensor).format;
  const int64_t all = builder.output().cols, pixels = builder.output().rows;
  // Cycles for each channel.
  const double on_ves = 1. *
                        cmdq::vector_cycles(layer_.opcode, pixels, all, input.bits(), hardware,
                                            layer_.window.taps()) /
                        all / hardware.num_ve;
  double least = INFINITY;
  for (int64_t side = 1; side <= kMostNeighbours; side *= 2) {
    const int64_t block = std::min(all, hardware.te.array_n / side), k = depth(side, block);
    if (block == 0 || layer_.out_w % side != 0 || pixels / side < kFewestBandRows ||
        weights.bytes(k * side * block) > builder.buffer_limit())
      continue;
    const double on_tes = 1. *
                          cmdq::product_cycles(pixels / side, side * block, k, weights.bits(),
                                               input.bits(), hardware) /
                          block / hardware.num_te;
    if (on_tes >= least) continue;
    std::tie(least, side_, block_) = std::tie(on_tes, side, block);
    channels_ =
        std::min(std::lround(share * all * on_ves / (on_ves + on_tes) / block), all / block) *
        block;
  }
  if (bytes_for(layer_.out_w) > builder.buffer_limit()) channels_ = 0;
}

int64_t BandedDepthwise::span(int64_t side) const {
  return layer_.window.kernel_w + (side - 1) * layer_.window.stride_w;
}

int64_t BandedDepthwise::depth(int64_t side, int64_t block) const {
  return layer_.window.kernel_h * span(side) * block;
}

int64_t BandedDepthwise::bytes_for(int64_t pixels) const {
  const cmdq::Window& w = layer_.window;
  const int64_t patch = patch_pixels(layer_, pixels, w.kernel_h, w.kernel_w) * block_;
  return std::max(builder_.output().format.bytes(pixels * block_),
                  builder_.tensor(layer_.inputs[0].tensor)
                      .format.bytes(std::max(patch, pixels / side_ * depth(side_, block_))));
}

// Once for each pixel of a row.
cmdq::Operand BandedDepthwise::repeated(TensorId id, const View& vector) {
  cmdq::Operand once = builder_.fetch_shared(id, vector);
  if (side_ == 1) return once;
  once.strides = {0, once.strides[0]};
  const cmdq::Operand all = builder_.allocate(builder_.tensor(id).format, {side_, block_});
  builder_.emit(cmdq::Opcode::kCopy, cmdq::Move{.shape = {side_, block_}, .in = once, .out = all});
  return viewed(all, View::dense({side_ * block_}));
}

cmdq::Product BandedDepthwise::constants_for(Range channels) {
  const auto [known, is_new] = constants_.try_emplace(channels.begin);
  cmdq::Product& te = known->second;
  if (!is_new) return te;
  const cmdq::Window& w = layer_.window;
  const Ref& weights = layer_.inputs[1];
  const int64_t all = builder_.output().cols, k = depth(side_, block_), n = side_ * block_;
  te = {.n = int32_t(n), .k = int32_t(k), .clamp = layer_.clamp, .useful_k = int32_t(w.taps())};

  // Output pixel j of channel c takes tap (y, x) from row (y, x + j * stride, c) of the weights.
  const View kernel = weights.view.reshaped({w.kernel_h, w.kernel_w, all})->sliced(2, channels);
  cmdq::Operand taps = builder_.fetch_shared(weights.tensor, kernel);
  taps.strides = {0, taps.strides[0], taps.strides[1], taps.strides[2]};
  te.wgt = builder_.allocate(builder_.tensor(weights.tensor).format, {k, n});
  builder_.emit(cmdq::Opcode::kFill, cmdq::Move{.shape = {k, n}, .out = te.wgt});
  const View bands{0,
                   {side_, w.kernel_h, w.kernel_w, block_},
                   {(w.stride_w * n + 1) * block_, span(side_) * block_ * n, block_ * n, n + 1}};
  builder_.emit(
      cmdq::Opcode::kCopy,
      cmdq::Move{.shape = cmdq::Dims(bands.shape), .in = taps, .out = viewed(te.wgt, bands)});

  if (layer_.inputs.size() > 2)
    te.bias = repeated(layer_.inputs[2].tensor, layer_.inputs[2].view.sliced(0, channels));
  if (layer_.scales != kNoTensor) {
    te.scales = repeated(layer_.scales, View::dense({all}).sliced(0, channels));
    te.scales.strides = {n, 1};
  }
  return te;
}

void BandedDepthwise::emit_tile(Range pixels, Range channels) {
  cmdq::Product te = constants_for(channels);
  const cmdq::Window& w = layer_.window;
  Patch patch = fetch_patch(builder_, pixels, {{0, w.kernel_h}, {0, w.kernel_w}}, channels);
  patch.shape.set(1, patch.shape[1] / side_);
  patch.window.kernel_w = int32_t(span(side_));
  patch.window.stride_w *= int32_t(side_);

  const TensorId input = layer_.inputs[0].tensor;
  te.m = int32_t(pixels.size() / side_);
  te.ifm = builder_.allocate(builder_.tensor(input).format, {te.m, te.k}, input);
  cmdq::Move im2col{.shape = patch.shape, .in = patch.input, .out = te.ifm, .window = patch.window};
  im2col.out.strides = {};
  builder_.emit(cmdq::Opcode::kIm2col, im2col);
  te.ofm = builder_.allocate_output({te.m, te.n});
  builder_.emit(cmdq::Opcode::kGemm, te);
  builder_.commit({pixels, channels}, te.ofm);
}

}  // namespace sluice::npu
