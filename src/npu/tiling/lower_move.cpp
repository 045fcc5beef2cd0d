// Layers that only move data: copies, concatenations, lookups and calls to the host.

#include <algorithm>

#include "npu/tiling/templates.h"
#include "npu/tiling/vector_tiling.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

// The parts lie side by side in one matrix, which holds the output's elements in their order. Its
// rows may be longer than the output's: a whole line of an image, where those are its pixels.
class CopyLowering {
 public:
  explicit CopyLowering(TileBuilder& builder)
      : builder_(builder),
        row_(builder.output().cols),
        elements_(elements_per_tile(builder, builder.output().numel())),
        widest_(elements_that_fit(builder, builder.buffer_limit())) {
    for (const Ref& part : builder.layer().inputs) {
      parts_.emplace_back(part, builder.layer().column_axes);
      ends_.push_back(width_ += parts_.back().cols.numel());
    }
  }

  void run() {
    const bool follows_source = turns_into_output(builder_.layer(), builder_.output());
    for (const Rect rect : follows_source ? tiles_by_source() : tiles_in_order()) {
      const Operand out = builder_.allocate_output({rect.rows.size(), rect.cols.size()});
      for (size_t i = std::ranges::upper_bound(ends_, rect.cols.begin) - ends_.begin();
           i < parts_.size() && start_of(i) < rect.cols.end; ++i) {
        const Range cols{std::max(start_of(i), rect.cols.begin), std::min(ends_[i], rect.cols.end)};
        copy_or_convert(parts_[i], {rect.rows, cols.shifted(-start_of(i))},
                        out.advanced(cols.begin - rect.cols.begin));
      }
      builder_.commit(in_output(rect), out);
    }
  }

 private:
  int64_t start_of(size_t part) const { return part == 0 ? 0 : ends_[part - 1]; }
  int64_t height() const { return parts_[0].rows.numel(); }

  // Nothing waits for an output's tiles, so each is made as soon as its source is.
  std::vector<Rect> tiles_by_source() const {
    constexpr int64_t kFewestColumns = 64;  // For DRAM's sake.
    const int64_t channels = parts_[0].rows.shape.back();
    const int64_t rows = even_step(channels, elements_ / std::min(kFewestColumns, width_));
    int64_t columns = std::max<int64_t>(1, elements_ / rows);
    if (columns > kFewestColumns) columns -= columns % kFewestColumns;
    if (columns >= width_) return tiles_in_order();
    std::vector<Rect> tiles;
    for (const Range image : split({0, height()}, channels))
      for (const Range cols : split({0, width_}, columns))
        for (const Range some : split(image, rows)) tiles.push_back({some, cols});
    return tiles;
  }

  std::vector<Rect> tiles_in_order() const {
    std::vector<Rect> tiles;
    if (width_ == row_ || width_ <= elements_) {
      cut_rect({{0, height()}, {0, width_}}, elements_, widest_, tiles);
      return tiles;
    }
    const int64_t stretch = even_step(width_ / row_, elements_ / row_) * row_;
    for (const Range line : split({0, height()}, 1))
      for (const Range rows : split({0, width_}, stretch))
        for (const Range cols : split(rows, row_ <= widest_ ? stretch : even_step(row_, widest_)))
          tiles.push_back({line, cols});
    return tiles;
  }

  Rect in_output(Rect rect) const {
    if (width_ == row_) return rect;
    const int64_t first = rect.rows.begin * width_ + rect.cols.begin, count = rect.numel();
    return {{first / row_, ceil_div(first + count, row_)},
            Range{0, std::min(count, row_)}.shifted(first % row_)};
  }

  void copy_or_convert(const Matrix& input, Rect rect, const Operand& out) {
    if (builder_.tensor(input.tensor).format == format_of(out))
      return builder_.copy(input, rect, out);
    builder_.emit(Opcode::kConvert, cmdq::Vector{.shape = {rect.rows.size(), rect.cols.size()},
                                                 .in = builder_.fetch(input, rect),
                                                 .out = out});
  }

  TileBuilder& builder_;
  std::vector<Matrix> parts_;
  Ints ends_;  // By part: the column after its last.
  int64_t width_ = 0, row_, elements_, widest_;
};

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

bool turns_into_output(const Layer& layer, const IrTensor& output) {
  return layer.op_type == "COPY" && output.is_output &&
         Matrix(layer.inputs[0], layer.column_axes).rows.strides.back() == 1;
}

void lower_copy(TileBuilder& builder) { CopyLowering(builder).run(); }

void lower_host_call(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  cmdq::HostCall call = layer.host;
  for (size_t i = 0; i < layer.inputs.size(); ++i)
    call.inputs[i].data =
        builder.dram_operand(layer.inputs[i].tensor, {layer.inputs[i].view.offset});
  call.outputs[0].data = builder.dram_operand(layer.output, {});
  builder.emit(Opcode::kHostCall, std::move(call));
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
