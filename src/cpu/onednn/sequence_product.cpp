// Constant weights times a sequence of vectors: a convolution along one axis, or one of a single
// tap, which a matmul is too. oneDNN generates code for each length, which takes longer than a
// sentence of speech does. The tile kernels serve every length, and oneDNN only packs their
// weights.

#include <algorithm>
#include <atomic>

#include "cpu/direct/tiles.h"
#include "cpu/onednn/primitive.h"
#include "cpu/threads.h"
#include "runtime/library_layouts.h"
#include "support/rounding.h"

namespace sluice::cpu::onednn {
namespace {

// A task is a block of the result: up to these rows, by the columns of one tile. It goes through
// the weights a panel at a time.
constexpr int64_t kSequenceBlockRows = 192;
constexpr int64_t kSequencePanelTerms = 256;

// Result rows that use the same taps of the weights. A transposed convolution has one for each
// step of its stride, and all else has one.
struct Phase {
  int64_t rows = 0, first_result = 0;
  int64_t taps = 1, first_tap = 0;
  int64_t origin = 0;  // The position in x of row 0's first tap.
};

struct SequenceShape {
  int64_t sequences = 1, length = 0, channels = 0, pitch = 0;  // Of x.
  int64_t result_length = 0, columns = 0;
  int64_t row_step = 1, tap_step = 1;                             // Through x.
  int64_t column_stride = 0, channel_stride = 0, tap_stride = 1;  // Of the weights.
  std::vector<Phase> phases;
};

std::optional<SequenceShape> matmul_as_sequence(const runtime::Call& call) {
  const runtime::MatmulLayout layout(call);
  if (!layout.batch.empty() || !layout.a.is_row_major) return {};
  return SequenceShape{.length = layout.m,
                       .channels = layout.k,
                       .pitch = layout.a.pitch,
                       .result_length = layout.m,
                       .columns = layout.n,
                       .column_stride = layout.b.is_row_major ? 1 : layout.b.pitch,
                       .channel_stride = layout.b.is_row_major ? layout.b.pitch : 1,
                       .phases = {{.rows = layout.m}}};
}

std::optional<SequenceShape> convolution_as_sequence(const runtime::Call& call) {
  const auto& window = std::get<graph::Window>(call.attributes);
  if (window.groups != 1 || !is_channels_last(call)) return {};
  const runtime::Ints &x = call.operands[0].sizes, &result = call.results[0].sizes;
  const runtime::Ints& strides = call.operands[1].strides;
  const bool is_transposed = call.op == graph::Op::kConvTranspose;
  SequenceShape shape{.channels = x[1],
                      .pitch = x[1],
                      .columns = result[1],
                      .column_stride = strides[is_transposed ? 1 : 0],
                      .channel_stride = strides[is_transposed ? 0 : 1]};
  const auto all_are = [](const runtime::Ints& values, int64_t wanted) {
    return std::ranges::count(values, wanted) == std::ssize(values);
  };
  if (all_are(window.kernel, 1) && all_are(window.strides, 1) && all_are(window.pad_before, 0) &&
      all_are(window.pad_after, 0) &&
      checked_numel(x) / x[1] == checked_numel(result) / result[1]) {
    shape.length = shape.result_length = checked_numel(x) / x[1];
    shape.phases = {{.rows = shape.length}};
    return shape;
  }
  if (window.kernel.size() != 1) return {};

  const int64_t taps = window.kernel[0], stride = window.strides[0], pad = window.pad_before[0];
  shape.sequences = x[0];
  shape.length = x[2];
  shape.result_length = result[2];
  shape.tap_stride = strides[2];
  if (!is_transposed) {
    shape.row_step = stride;
    shape.tap_step = window.dilations[0];
    shape.phases = {{.rows = result[2], .taps = taps, .origin = -pad}};
    return shape;
  }
  if (window.dilations[0] != 1 || taps < stride) return {};
  shape.tap_step = -1;
  for (int64_t first = 0; first < stride; ++first) {
    const int64_t tap = (first + pad) % stride;
    shape.phases.push_back({.rows = (result[2] - first + stride - 1) / stride,
                            .first_result = first,
                            .taps = ceil_div(taps - tap, stride),
                            .first_tap = tap,
                            .origin = (first + pad) / stride});
  }
  return shape;
}

class SequenceProduct {
 public:
  SequenceProduct(SequenceShape shape, const runtime::Call& call,
                  std::shared_ptr<PackedWeights> cache)
      : shape_(std::move(shape)),
        kernels_(direct::tile_kernels().front()),
        epilogue_(call.epilogue),
        has_bias_(has_bias(call)),
        cache_(std::move(cache)),
        strips_(ceil_div(shape_.columns, kernels_.columns)) {
    for (int64_t tap = 0; tap < std::ranges::max(shape_.phases, {}, &Phase::taps).taps; ++tap) {
      for (int64_t channel = 0; channel < shape_.channels; ++channel)
        term_offsets_.push_back(tap * shape_.tap_step * shape_.pitch + channel);
    }
    const int64_t terms = std::ssize(term_offsets_);
    panel_terms_ = round_up(ceil_div(terms, ceil_div(terms, kSequencePanelTerms)), kernels_.lanes);
    packed_lines_ = direct::fetch_offsets(
        {nullptr, DType::kFloat32, panel_terms_, width_of(0), kernels_.columns, 1});
  }

  void run(std::span<const runtime::Memory> operands, const runtime::Memory& result) {
    const int64_t rows = shape_.phases[0].rows, phases = std::ssize(shape_.phases);
    const int threads = threads_for((shape_.sequences * shape_.result_length / kernels_.lanes + 1) *
                                    shape_.columns * std::ssize(term_offsets_));
    int64_t blocks = ceil_div(rows, kSequenceBlockRows);
    Operands given{
        static_cast<const float*>(operands[0].data), static_cast<float*>(operands[1].data),
        has_bias_ ? static_cast<const float*>(operands[2].data) : nullptr,
        epilogue_.has_residual ? static_cast<const float*>(operands.back().data) : nullptr,
        static_cast<float*>(result.data)};
    // A first result comes sooner if each panel is packed as it is needed, and is not kept.
    if (std::ssize(term_offsets_) == shape_.channels && phases == 1 &&
        (shape_.column_stride == 1 || shape_.channel_stride == 1) && !is_packed_ &&
        cache_->meets_first(given.weights)) {
      given.lines = direct::fetch_offsets(panel_of(given, 0, 0));
    } else {
      std::call_once(packs_, [&] { pack(given.weights); });
    }
    if (blocks * phases * strips_ < 4 * threads) blocks = std::min(round_up(blocks, threads), rows);

    const auto run_tasks = [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t block = task / strips_ / phases;
        const Phase& phase = shape_.phases[task / strips_ % phases];
        run_block(given,
                  {&phase, block / blocks, task % strips_, phase.rows * (block % blocks) / blocks,
                   phase.rows * (block % blocks + 1) / blocks});
      }
    };
    share_out(shape_.sequences * blocks * phases * strips_, threads, run_tasks);
  }

 private:
  struct Operands {
    const float* x;
    float* weights;
    const float *bias, *residual;
    float* result;
    std::vector<int64_t> lines;  // Of a panel where it lies. Empty if the weights are packed.
  };
  struct Block {
    const Phase* phase;
    int64_t sequence, strip, first_row, end_row;
  };
  // Neighbouring rows for which the same terms fall inside x, and not on its padding.
  struct Run {
    int64_t first_row, rows, first_term, end_term;
  };

  int64_t width_of(int64_t strip) const {
    return std::min<int64_t>(shape_.columns - strip * kernels_.columns, kernels_.columns);
  }

  direct::Weights panel_of(const Operands& given, int64_t strip, int64_t term) const {
    return {given.weights + strip * kernels_.columns * shape_.column_stride +
                term * shape_.channel_stride,
            DType::kFloat32,
            std::min(panel_terms_, shape_.channels - term),
            width_of(strip),
            shape_.channel_stride,
            shape_.column_stride};
  }

  void pack(float* weights) {
    for (const Phase& phase : shape_.phases) {
      const dnnl::memory::dims sizes = {shape_.columns, shape_.channels, phase.taps};
      dnnl::memory::dims strides = {shape_.column_stride, shape_.channel_stride,
                                    shape_.tap_stride * std::ssize(shape_.phases)};
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (sizes[axis] == 1) strides[axis] = 1;
      }
      packed_.push_back(
          cache_->pack(weights + phase.first_tap * shape_.tap_stride, {sizes, kFloat, strides},
                       {sizes, kFloat, kernels_.columns == 64 ? Tag::Owi64o : Tag::Owi16o}));
    }
    is_packed_ = true;
  }

  // The taps from the first to before the second.
  std::pair<int64_t, int64_t> taps_inside(const Phase& phase, int64_t row) const {
    int64_t start = phase.origin + row * shape_.row_step;
    if (shape_.tap_step < 0) start = shape_.length - 1 - start;
    const int64_t step = std::abs(shape_.tap_step), last = start + (phase.taps - 1) * step;
    if (start >= 0 && last < shape_.length) return {0, phase.taps};
    const auto taps_before = [&](int64_t position) {
      return std::min(ceil_div(std::max<int64_t>(position - start, 0), step), phase.taps);
    };
    return {taps_before(0), taps_before(shape_.length)};
  }

  void run_block(const Operands& given, const Block& block) const {
    const Phase& phase = *block.phase;
    const int64_t count = block.end_row - block.first_row;
    int64_t rows[kSequenceBlockRows];
    Run runs[kSequenceBlockRows];
    int64_t run_count = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = phase.origin + (block.first_row + i) * shape_.row_step;
      rows[i] = (block.sequence * shape_.length + position) * shape_.pitch;
      const auto [first, end] = taps_inside(phase, block.first_row + i);
      const Run own{i, 0, first * shape_.channels, end * shape_.channels};
      if (i == 0 || runs[run_count - 1].first_term != own.first_term ||
          runs[run_count - 1].end_term != own.end_term)
        runs[run_count++] = own;
      ++runs[run_count - 1].rows;
    }

    const int64_t column = block.strip * kernels_.columns, width = width_of(block.strip);
    const int64_t pitch = shape_.columns * std::ssize(shape_.phases);
    const int64_t corner =
        (block.sequence * shape_.result_length + phase.first_result) * shape_.columns +
        block.first_row * pitch + column;
    alignas(direct::kCacheLine) float sums[kSequenceBlockRows * direct::kMostTileColumns];
    alignas(direct::kCacheLine) float panel[kSequencePanelTerms * direct::kMostTileColumns];
    float bias[direct::kMostTileColumns] = {};
    if (given.bias) kernels_.widen(given.bias + column, DType::kFloat32, bias, width);
    // Tiles store whole vectors.
    const bool in_place = width % kernels_.lanes == 0;
    float* const target = in_place ? given.result + corner : sums;
    direct::Tile tile{.x = given.x, .result_pitch = in_place ? pitch : kernels_.columns};

    const int64_t terms = phase.taps * shape_.channels;
    for (int64_t term = 0; term < terms; term += panel_terms_) {
      const int64_t next = std::min(term + panel_terms_, terms);
      const float* weights = panel;
      if (given.lines.empty()) {
        weights =
            static_cast<const float*>(packed_[&phase - shape_.phases.data()]->get_data_handle()) +
            (block.strip * terms + term) * kernels_.columns;
        tile.fetch_base = weights + (next - term) * kernels_.columns;
        tile.fetch = packed_lines_;
      } else {
        kernels_.pack(panel_of(given, block.strip, term), panel);
        tile.fetch_base = panel_of(given, block.strip + (next == terms), next % terms).data;
        tile.fetch = given.lines;
      }
      for (const Run& run : std::span(runs, run_count)) {
        const int64_t first = std::clamp(run.first_term, term, next);
        tile.terms =
            std::span(term_offsets_).subspan(first, std::clamp(run.end_term, first, next) - first);
        if (tile.terms.empty() && term != 0) continue;
        tile.rows = rows + run.first_row;
        tile.panel = weights + (first - term) * kernels_.columns;
        tile.result = target + run.first_row * tile.result_pitch;
        tile.start = term == 0 ? bias : tile.result;
        tile.start_pitch = term == 0 ? 0 : tile.result_pitch;
        direct::multiply_rows(kernels_, tile, run.rows, ceil_div(width, kernels_.lanes));
      }
    }
    const bool rectifies = epilogue_.activation == loop::Activation::kRelu;
    if (in_place && !given.residual && !rectifies) return;
    kernels_.finish({target, tile.result_pitch, given.residual ? given.residual + corner : nullptr,
                     given.result + corner, pitch, count, width, rectifies});
  }

  SequenceShape shape_;
  const direct::TileKernels& kernels_;
  loop::Epilogue epilogue_;
  bool has_bias_;
  std::shared_ptr<PackedWeights> cache_;
  int64_t strips_;
  std::vector<int64_t> term_offsets_;  // From a row's first tap, tap by tap.
  int64_t panel_terms_ = 0;
  std::vector<int64_t> packed_lines_;
  std::once_flag packs_;
  std::atomic<bool> is_packed_ = false;
  std::vector<std::shared_ptr<dnnl::memory>> packed_;  // By phase: [strip, tap, channel, column].
};

}  // namespace

runtime::Routine prepare_sequence_product(const runtime::Call& call,
                                          std::shared_ptr<PackedWeights> cache) {
  const loop::Activation activation = call.epilogue.activation;
  if (!cache || direct::tile_kernels().empty() || call.results[0].dtype != DType::kFloat32 ||
      call.operands[0].span_bytes() == 0 ||
      (activation != loop::Activation::kNone && activation != loop::Activation::kRelu))
    return {};
  auto shape =
      call.op == graph::Op::kMatMul ? matmul_as_sequence(call) : convolution_as_sequence(call);
  if (!shape) return {};
  const auto product = std::make_shared<SequenceProduct>(std::move(*shape), call, std::move(cache));
  return [product](auto operands, auto results, auto) { product->run(operands, results[0]); };
}

}  // namespace sluice::cpu::onednn
