#pragma once

#include "loop/lowering.h"
#include "loop/schedule.h"

namespace sluice::loop {

// A kernel of attention, taken apart for a code generator. A task holds some rows, and takes the
// columns a tile at a time: it multiplies rows by columns, works out weights from those products,
// and adds up the columns' values by the weights. Rows are queries and columns keys, except in the
// gradients of keys and values.
struct Attention {
  // The ids of its variables. A node's ranges are the first four. A piece is a share of the
  // columns.
  static constexpr int kBatch = 0, kRow = 1, kFeature = 2, kPiece = 3, kColumn = kFirstInnerVar;

  // A vector for each row or column, along kFeature.
  struct Operand {
    Expr element;
    int64_t width;
    bool operator==(const Operand&) const = default;
  };
  struct Product {
    size_t left, right;  // In by_row and by_column.
  };
  struct Sum {
    size_t weight, values;  // In weights and by_column.
    Store store;            // Of given(0).
  };
  // The work on one tile, in variables that show what is the same for all of it.
  struct Tile {
    static constexpr int kRowTile = 4, kRowInTile = 5, kColumnTile = 6, kColumnInTile = 7;
    Expr is_hidden, is_visible;  // Wholly. Both are false if that can't be told.
    Expr visible;
    std::vector<Expr> weights;
  };

  explicit Attention(Kernel kernel);
  static bool may_join(const Kernel& kernel, const ComputedBuffer& node);
  Tile tile(int64_t tile_rows, int64_t tile_columns) const;

  Size batches, rows, columns, pieces;
  std::vector<Operand> by_row, by_column;
  std::vector<Product> products;
  // In these two, given(i) is products[i].
  Expr visible = nullptr;
  std::vector<Expr> weights;
  bool has_softmax = false;  // Of its only weights.
  std::vector<Sum> sums;
  std::vector<Store> log_sums;  // Of given(0).
};

TensorBox lower_attention_sum(GraphLowering& lowering, const graph::Node& node,
                              std::span<const TensorBox> operands);

}  // namespace sluice::loop
