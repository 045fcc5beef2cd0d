// Reductions, and the norms and softmax of rows that are longer than a buffer. Such a row goes
// piece by piece, with a running result in float32.

#include <algorithm>
#include <functional>

#include "npu/tiling/templates.h"
#include "npu/tiling/vector_tiling.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

// Some rows of a layer's first input.
class RowPieces {
 public:
  RowPieces(TileBuilder& builder, Range rows, int64_t width)
      : builder_(builder),
        layer_(builder.layer()),
        input_(layer_.inputs[0], layer_.column_axes),
        rows_(rows),
        pieces_(split({0, input_.cols.numel()}, width)),
        fetched_(pieces_.size()) {}

  void reduce() {
    const bool finds = layer_.opcode == Opcode::kArgMax || layer_.opcode == Opcode::kArgMin;
    const Operand out = builder_.allocate_output({rows_.size()});
    if (finds && pieces_.size() > 1) {
      find_extreme(out);
    } else {
      fold(layer_.opcode, layer_.alpha, [&](size_t i) { return piece(i); }, out);
    }
    builder_.commit({rows_, {0, 1}}, out);
  }

  void softmax() {
    const Operand largest =
        fold(Opcode::kReduceMax, 1, [&](size_t i) { return piece(i); }, column());
    const auto powers = [&](size_t i) {
      const Operand shifted = apply(Opcode::kSub, i, piece(i), along_rows(largest));
      return apply(Opcode::kExp, i, shifted, {}, shifted);
    };
    const Operand total = fold(Opcode::kReduceSum, 1, powers, column());
    for (size_t i = 0; i < pieces_.size(); ++i)
      finish(Opcode::kDiv, i, {.in = powers(i), .in2 = along_rows(total)});
  }

  void normalize() {
    const float share = 1.f / input_.cols.numel();
    const Operand mean =
        layer_.opcode == Opcode::kLayerNorm
            ? fold(
                  Opcode::kReduceSum, share, [&](size_t i) { return piece(i); }, column())
            : Operand();
    const auto centered = [&](size_t i) {
      return mean ? apply(Opcode::kSub, i, piece(i), along_rows(mean)) : piece(i);
    };
    const auto squares = [&](size_t i) {
      const Operand x = centered(i);
      return apply(Opcode::kMul, i, x, x);
    };
    const Operand factor = fold(Opcode::kReduceSum, share, squares, column());
    on_column(Opcode::kAdd, {.in = factor, .out = factor, .beta = layer_.eps});
    on_column(Opcode::kRsqrt, {.in = factor, .out = factor});
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const auto parameter = [&](size_t index) {
        if (index >= layer_.inputs.size()) return Operand();
        return builder_.fetch(Matrix(layer_.inputs[index], layer_.column_axes),
                              {rows_, pieces_[i]});
      };
      const cmdq::Vector affine{.in = apply(Opcode::kMul, i, centered(i), along_rows(factor)),
                                .in2 = parameter(1),
                                .in3 = parameter(2)};
      finish(affine.in3 ? Opcode::kMulAdd : Opcode::kMul, i, affine);
    }
  }

 private:
  // It stays in SPM for later passes, as far as there is room.
  Operand piece(size_t i) {
    if (!fetched_[i]) fetched_[i] = builder_.fetch(input_, {rows_, pieces_[i]});
    return fetched_[i];
  }

  Ints shape_of(size_t i) const { return {rows_.size(), pieces_[i].size()}; }
  Operand column() { return builder_.allocate({}, {rows_.size()}); }
  static Operand along_rows(const Operand& column) { return viewed(column, {0, {}, {1, 0}}); }

  void on_column(Opcode opcode, cmdq::Vector ve) {
    ve.shape = {rows_.size()};
    builder_.emit(opcode, ve);
  }

  Operand apply(Opcode opcode, size_t i, const Operand& in, const Operand& in2, Operand out = {}) {
    if (!out) out = builder_.allocate({}, shape_of(i));
    builder_.emit(opcode,
                  cmdq::Vector{.shape = cmdq::Dims(shape_of(i)), .in = in, .in2 = in2, .out = out});
    return out;
  }

  void finish(Opcode opcode, size_t i, cmdq::Vector ve) {
    ve.shape = cmdq::Dims(shape_of(i));
    ve.out = builder_.allocate_output(shape_of(i));
    ve.clamp = layer_.clamp;
    builder_.emit(opcode, ve);
    builder_.commit({rows_, pieces_[i]}, ve.out);
  }

  Operand fold(Opcode opcode, float alpha, const std::function<Operand(size_t)>& term,
               const Operand& out) {
    const Opcode combine = opcode == Opcode::kReduceSum   ? Opcode::kAdd
                           : opcode == Opcode::kReduceMin ? Opcode::kMin
                                                          : Opcode::kMax;
    Operand total;
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const Operand in = term(i), part = pieces_.size() == 1 ? out : column();
      builder_.emit(
          opcode,
          cmdq::Vector{.shape = cmdq::Dims(shape_of(i)), .in = in, .out = part, .alpha = alpha});
      if (total)
        on_column(combine, {.in = total, .in2 = part, .out = i + 1 < pieces_.size() ? total : out});
      if (!total) total = part;
      if (i + 1 < pieces_.size()) builder_.end_task();
    }
    return out;
  }

  // The best so far and each piece's own lie side by side, so the command itself settles ties.
  void find_extreme(const Operand& out) {
    const Opcode extreme =
        layer_.opcode == Opcode::kArgMax ? Opcode::kReduceMax : Opcode::kReduceMin;
    const Operand pair = builder_.allocate({}, {rows_.size(), 2});
    const Operand best = viewed(pair, {0, {}, {2}}), own = viewed(pair, {1, {}, {2}});
    const auto of_rows = [&](Opcode opcode, const Ints& shape, const Operand& in,
                             const Operand& to) {
      builder_.emit(opcode, cmdq::Vector{.shape = cmdq::Dims(shape), .in = in, .out = to});
      return to;
    };
    of_rows(extreme, shape_of(0), piece(0), best);
    of_rows(layer_.opcode, shape_of(0), piece(0), out);
    for (size_t i = 1; i < pieces_.size(); ++i) {
      of_rows(extreme, shape_of(i), piece(i), own);
      const Operand place = of_rows(layer_.opcode, shape_of(i), piece(i), column());
      const Operand wins = of_rows(layer_.opcode, {rows_.size(), 2}, pair, column());
      on_column(Opcode::kAdd,
                {.in = place, .out = place, .beta = static_cast<float>(pieces_[i].begin)});
      on_column(Opcode::kSelect, {.in = wins, .in2 = place, .in3 = out, .out = out});
      of_rows(extreme, {rows_.size(), 2}, pair, best);
    }
  }

  TileBuilder& builder_;
  const Layer& layer_;
  Matrix input_;
  Range rows_;
  std::vector<Range> pieces_;
  std::vector<Operand> fetched_;
};

// Rows that lie across memory, as an image's channels do, go many at a time in short pieces: the
// source is then read once, in its own order.
int64_t rows_at_once(const Matrix& input, int64_t elements) {
  constexpr int64_t kShortestPiece = 128;
  const bool lies_across = input.rows.strides.back() == 1 && input.cols.strides.back() > 1;
  return lies_across ? even_step(input.rows.shape.back(), elements / kShortestPiece) : 1;
}

}  // namespace

void lower_reduction(TileBuilder& builder) {
  const Matrix input(builder.layer().inputs[0], builder.layer().column_axes);
  const int64_t length = input.cols.numel(), count = input.rows.numel();
  const int64_t fit = elements_that_fit(builder, builder.buffer_limit());
  const int64_t elements = elements_per_tile(builder, count * length);
  const int64_t fewest = count * length > fit ? rows_at_once(input, elements) : 1;
  const int64_t width = even_step(length, fewest > 1 ? elements / fewest : fit);
  const int64_t height =
      std::min(std::max(fewest, elements / width), builder.buffer_limit() / Format{}.bytes(2));
  for (const Range rows : split({0, count}, even_step(count, height)))
    RowPieces(builder, rows, width).reduce();
}

void lower_long_rows(TileBuilder& builder) {
  const Matrix input(builder.layer().inputs[0], builder.layer().column_axes);
  const int64_t elements = builder.buffer_limit() / Format{}.bytes(4);  // Several are in use.
  const int64_t height = rows_at_once(input, elements);
  for (const Range rows : split({0, input.rows.numel()}, height)) {
    RowPieces pieces(builder, rows, even_step(input.cols.numel(), elements / height));
    builder.layer().opcode == Opcode::kSoftmax ? pieces.softmax() : pieces.normalize();
  }
}

}  // namespace sluice::npu
