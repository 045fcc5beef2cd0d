// Layers of the vector engines, and those that only move data.

#include <algorithm>

#include "npu/tiling/patch.h"
#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

using cmdq::Form;
using cmdq::Opcode;
using cmdq::Operand;

// How many elements fit in a buffer, at the widest type that the layer meets.
int64_t elements_that_fit(const TileBuilder& builder, int64_t bytes) {
  int bits = builder.output().format.bits();
  for (const Ref& input : builder.layer().inputs) {
    if (input) bits = std::max(bits, builder.tensor(input.tensor).format.bits());
  }
  return std::max<int64_t>(1, bytes * 8 / bits);
}

// Enough tiles to keep every VE busy while others are fetched, each long enough to hide start-up.
int64_t elements_per_tile(const TileBuilder& builder, int64_t total, int64_t passes = 1) {
  const int64_t most = elements_that_fit(builder, builder.buffer_limit());
  if (builder.layer_by_layer()) return most;
  const cmdq::Hardware& hardware = builder.hardware();
  const int64_t start_up = hardware.ve.init_cycles + hardware.ve.finalize_cycles + 1;
  const int64_t shortest = 8 * start_up * hardware.ve.lanes / passes;
  const int64_t longest = hardware.spm_bytes() / 32 * 8 / builder.output().format.bits();
  const int64_t wanted = std::min(std::max(total / (4 * hardware.num_ve), shortest), longest);
  return std::clamp<int64_t>(tuned(wanted, builder.tuning().rows), 1, most);
}

void cut_rect(Rect rect, int64_t elements, int64_t widest, std::vector<Rect>& tiles) {
  const int64_t width = even_step(rect.cols.size(), widest);
  for (const Range rows : split(rect.rows, even_step(rect.rows.size(), elements / width))) {
    for (const Range cols : split(rect.cols, width)) tiles.push_back({rows, cols});
  }
}

// Follows the tiles of an input where it can, so that they are read in place as soon as they exist.
std::vector<Rect> vector_tiles(const TileBuilder& builder, const std::vector<Matrix>& inputs,
                               bool whole_rows) {
  const Rect all{{0, inputs[0].rows.numel()}, {0, inputs[0].cols.numel()}};
  std::vector<Rect> followed{all};
  TensorId newest = kNoTensor;
  for (const Matrix& input : inputs) {
    if (input.tensor < newest) continue;
    std::vector<Rect> tiles = builder.tiles_of(input);
    if (tiles.empty() || (whole_rows && tiles[0].cols.size() < all.cols.size())) continue;
    followed = std::move(tiles);
    newest = input.tensor;
  }
  const int64_t elements = elements_per_tile(builder, all.numel());
  const int64_t widest =
      whole_rows ? all.cols.size() : elements_that_fit(builder, builder.buffer_limit());
  std::vector<Rect> tiles;
  for (const Rect rect : followed) cut_rect(rect, elements, widest, tiles);
  return tiles;
}

// A row that is longer than a buffer is reduced piece by piece.
void lower_reduction(TileBuilder& builder, const Matrix& input) {
  const Layer& layer = builder.layer();
  const Opcode combine = layer.opcode == Opcode::kReduceSum   ? Opcode::kAdd
                         : layer.opcode == Opcode::kReduceMax ? Opcode::kMax
                                                              : Opcode::kMin;
  const int64_t length = input.cols.numel(), count = input.rows.numel();
  const int64_t width = even_step(length, elements_that_fit(builder, builder.buffer_limit()));
  const int64_t height = std::min(elements_per_tile(builder, count * length) / width,
                                  builder.buffer_limit() / Format{}.bytes(1));
  for (const Range rows : split({0, count}, even_step(count, height))) {
    Operand total;
    for (const Range cols : split({0, length}, width)) {
      const Ints shape{rows.size()};
      const Operand in = builder.fetch(input, {rows, cols});
      const Operand part =
          width == length ? builder.allocate_output(shape) : builder.allocate({}, shape);
      builder.emit(
          layer.opcode,
          cmdq::Vector{
              .shape = {rows.size(), cols.size()}, .in = in, .out = part, .alpha = layer.alpha});
      if (!total) {
        total = part;
        continue;
      }
      const Operand out = cols.end == length ? builder.allocate_output(shape) : total;
      builder.emit(combine,
                   cmdq::Vector{.shape = {rows.size()}, .in = total, .in2 = part, .out = out});
      total = out;
    }
    builder.commit({rows, {0, 1}}, total);
  }
}

// Inputs are [B, T, H, D], and the command's vector is one head of one token.
void lower_rotary(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Ints& shape = layer.inputs[0].view.shape;
  const int64_t elements = elements_per_tile(builder, product(shape));
  const int64_t token_step = even_step(shape[1], elements / shape[3]);
  for (const Range heads :
       split({0, shape[2]}, even_step(shape[2], elements / shape[3] / token_step))) {
    for (int64_t batch = 0; batch < shape[0]; ++batch) {
      for (const Range tokens : split({0, shape[1]}, token_step)) {
        const auto box = [&](int i) {
          return layer.inputs[i].view.at(0, batch).sliced(0, tokens).sliced(1, heads);
        };
        const cmdq::Vector ve{.shape = cmdq::Dims(box(0).shape),
                              .in = builder.fetch(layer.inputs[0].tensor, box(0)),
                              .in2 = builder.fetch_shared(layer.inputs[1].tensor, box(1)),
                              .in3 = builder.fetch_shared(layer.inputs[2].tensor, box(2)),
                              .out = builder.allocate_output(box(0).shape),
                              .clamp = layer.clamp};
        builder.emit(Opcode::kRotary, ve);
        builder.commit(
            {tokens.shifted(batch * shape[1]), {heads.begin * shape[3], heads.end * shape[3]}},
            ve.out);
      }
    }
  }
}

// Fills `out` with the rectangle, converting it if the formats differ.
void copy_or_convert(TileBuilder& builder, const Matrix& input, Rect rect, const Operand& out) {
  if (builder.tensor(input.tensor).format == format_of(out)) return builder.copy(input, rect, out);
  builder.emit(Opcode::kConvert, cmdq::Vector{.shape = {rect.rows.size(), rect.cols.size()},
                                              .in = builder.fetch(input, rect),
                                              .out = out});
}

// The rows of a table that `index` names, as a dense matrix.
Operand emit_gather(TileBuilder& builder, const Ref& table, const Operand& index, int64_t count,
                    Range cols) {
  const IrTensor& source = builder.tensor(table.tensor);
  const Operand rows = builder.allocate(source.format, {count, cols.size()}, table.tensor);
  int64_t done = 0;
  for (View from : table.view.at(0, 0).boxes(cols)) {
    const int64_t width = from.numel();
    from.shape.insert(from.shape.begin(), count);
    from.strides.insert(from.strides.begin(), table.view.strides[0]);
    const View to{done, {count, width}, {cols.size(), 1}};
    builder.emit(Opcode::kGather,
                 cmdq::Transfer{.role = source.is_constant() ? cmdq::Role::kEmbedding
                                                             : cmdq::Role::kActivation,
                                .shape = cmdq::Dims(from.shape),
                                .dram = builder.dram_operand(table.tensor, from),
                                .spm = viewed(rows, *to.reshaped(from.shape)),
                                .index = index,
                                .table_rows = table.view.shape[0]});
    done += width;
  }
  return rows;
}

}  // namespace

void lower_vector(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Form form = cmdq::info(layer.opcode).form;
  if (form == Form::kRotary) return lower_rotary(builder);
  std::vector<Matrix> inputs;
  inputs.reserve(layer.inputs.size());
  for (const Ref& input : layer.inputs) inputs.emplace_back(input, layer.column_axes);
  if (form == Form::kReduce) return lower_reduction(builder, inputs[0]);

  for (const Rect rect :
       vector_tiles(builder, inputs, form == Form::kNorm || form == Form::kSoftmax)) {
    cmdq::Vector ve{.shape = {rect.rows.size(), rect.cols.size()},
                    .alpha = layer.alpha,
                    .beta = layer.beta,
                    .clamp = layer.clamp};
    const std::array operands{&ve.in, &ve.in2, &ve.in3};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool same_in_every_row = inputs[i].rows.strides == Ints{0};
      *operands[i] = same_in_every_row ? builder.fetch_shared(inputs[i], rect)
                                       : builder.fetch(inputs[i], rect);
      if (form == Form::kNorm && i > 0) operands[i]->strides = {operands[i]->strides[1]};
    }
    if (form == Form::kNorm) ve.eps = layer.eps;
    ve.out = builder.allocate_output({rect.rows.size(), rect.cols.size()});
    builder.emit(layer.opcode, ve);
    builder.commit(rect, ve.out);
  }
}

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
  const int64_t channels = even_step(
      all_channels, std::min(std::max(widest, fewest), builder.buffer_limit() / Format{}.bytes(1)));
  const int64_t wanted =
      elements_per_tile(builder, builder.output().numel(), taps.numel()) / channels;
  int64_t pixels = even_step(layer.out_h, std::min(image, wanted) / layer.out_w) * layer.out_w;
  while (pixels > 1 && patch_size(pixels) * channels > fit) {
    pixels = pixels > layer.out_w ? pixels - layer.out_w : pixels / 2;
  }

  for (const Range run : split_pixels(layer, pixels)) {
    for (const Range cols : split({0, all_channels}, channels)) {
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
  }
}

void lower_copy(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const int64_t elements = elements_per_tile(builder, builder.output().numel());
  const int64_t widest = elements_that_fit(builder, builder.buffer_limit());
  int64_t row = 0, col = 0;
  for (const Ref& part : layer.inputs) {
    const Matrix input(part, layer.column_axes);
    const Rect all{{0, input.rows.numel()}, {0, input.cols.numel()}};
    std::vector<Rect> tiles;
    cut_rect(all, elements, widest, tiles);
    for (const Rect rect : tiles) {
      const Operand out = builder.allocate_output({rect.rows.size(), rect.cols.size()});
      copy_or_convert(builder, input, rect, out);
      builder.commit({rect.rows.shifted(row), rect.cols.shifted(col)}, out);
    }
    row += layer.joins_rows ? all.rows.size() : 0;
    col += layer.joins_rows ? 0 : all.cols.size();
  }
}

void lower_gather(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Ref& table = layer.inputs[0];
  const Matrix indices(layer.inputs[1], layer.inputs[1].view.rank());
  const IrTensor& output = builder.output();
  std::vector<Rect> tiles;
  cut_rect({{0, output.rows}, {0, output.cols}}, elements_per_tile(builder, output.numel()),
           elements_that_fit(builder, builder.buffer_limit()), tiles);
  for (const Rect rect : tiles) {
    const int64_t count = rect.rows.size();
    Operand index = builder.fetch(indices, {{0, 1}, rect.rows}, Repeats::kNo);
    index.strides = {};
    cmdq::Vector ve{.shape = {count, rect.cols.size()},
                    .in = emit_gather(builder, table, index, count, rect.cols)};
    if (layer.scales != kNoTensor) {  // One for each row of the table.
      const Ref scales{layer.scales, View::dense({table.view.shape[0], 1})};
      ve.in2 = emit_gather(builder, scales, index, count, {0, 1});
      ve.in2.strides = {1, 0};
    } else if (format_of(ve.in) == output.format) {
      builder.commit(rect, ve.in);
      continue;
    }
    ve.out = builder.allocate_output({count, rect.cols.size()});
    builder.emit(ve.in2 ? Opcode::kMul : Opcode::kConvert, ve);
    builder.commit(rect, ve.out);
  }
}

}  // namespace sluice::npu
