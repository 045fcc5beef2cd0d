#pragma once

#include "loop/lowering.h"
#include "loop/schedule.h"

namespace sluice::loop {

// A kernel of matmuls that share their left factor, taken apart for a code generator.
struct Contraction {
  // The ids of its variables, besides kDepthVar. A node's ranges are in this order too.
  static constexpr int kBatch = 0, kRow = 1, kColumn = 2;

  // A sum along each row of the left factor, as a norm has. Every block works it out again.
  struct RowSum {
    Expr term;  // It may use the earlier ones.
    Size length;
  };

  explicit Contraction(const Kernel& kernel);
  static bool may_join(const Kernel& kernel, const ComputedBuffer& node);

  Size batches, rows, columns, depth;
  std::vector<RowSum> row_sums;
  Expr left = nullptr;  // In it, given(i) is row_sums[i].
  std::vector<Expr> rights;
  std::vector<Store> stores;  // In them, given(i) is the product with rights[i].
};

// Scores stay an expression. Any other Contraction gets a node, and so a kernel.
TensorBox lower_contraction(GraphLowering& lowering, const graph::Node& node,
                            std::span<const TensorBox> operands);
// Whether a Contraction takes its time reading its right factor.
bool has_few_rows(const graph::Node& contraction);

}  // namespace sluice::loop
