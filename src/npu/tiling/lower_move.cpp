// Layers that only move data: copies, concatenations and lookups.

#include "npu/tiling/templates.h"
#include "npu/tiling/vector_tiling.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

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
