#include "loop/contraction.h"

#include <algorithm>

#include "graph/contractions.h"

namespace sluice::loop {
namespace {

// As many as Q, K and V.
constexpr int kMostJoinedContractions = 3;

// Any others are row sums inside it.
Expr outermost_dot(Expr root) {
  const std::vector<Expr> exprs = post_order(root);
  return *std::find_if(exprs.rbegin(), exprs.rend(),
                       [](Expr expr) { return expr->kind == ExprNode::Kind::kDot; });
}

// A matrix with no batch serves all the rows of all batches.
Shape ranges_of(const graph::Node& contraction) {
  const Shape& sizes = contraction.type.shape;
  const Size batches = graph::product(std::span(sizes).first(sizes.size() - 2));
  const Size &rows = sizes.end()[-2], &columns = sizes.back();
  return contraction.operands[1].rank() == 2 ? Shape{1, batches * rows, columns}
                                             : Shape{batches, rows, columns};
}

// The load's value as a dot, if it reads a sum along a row of tensors that `factor` reads too.
Expr as_row_sum(Expr load, Expr factor) {
  const auto* sum = dynamic_cast<const ComputedBuffer*>(load->buffer);
  if (!sum || sum->kind != ComputedBuffer::Kind::kReduction || sum->fold != Op::kAdd ||
      load->dtype != DType::kFloat32 || load->guard || (load->vars & var_bit(kDepthVar)) ||
      sum->folded_axes != std::vector{sum->order.back()}) {
    return nullptr;
  }
  const std::vector<Expr> wanted = post_order(factor);
  const auto is_wanted = [&](const Buffer* read) {
    return std::ranges::count(wanted, read, &ExprNode::buffer) != 0;
  };
  if (!std::ranges::all_of(reads_of(sum), is_wanted)) return nullptr;

  const Indices in_order = unflatten(load->index, permuted(sum->layout.sizes, sum->order));
  Indices indices(in_order.size());
  for (size_t i = 0; i < indices.size(); ++i) indices[sum->order[i]] = in_order[i];
  const Size& length = sum->ranges[sum->order.back()];
  indices[sum->order.back()] = Index::variable(kDepthVar, length);
  const Expr term = Rewriter(indices)(sum->store.value);
  return ops::dot(term, ops::constant(1, term->dtype), length);
}

// With few rows, every block can afford a norm's sums, which saves their kernel.
Expr with_row_sums(Expr part, Expr factor) {
  return Rewriter(Indices{}, [&](Expr expr) {
    const Expr sum = expr->buffer ? as_row_sum(expr, factor) : nullptr;
    return sum ? with_row_sums(sum, factor) : expr;
  })(part);
}

}  // namespace

bool has_few_rows(const graph::Node& contraction) {
  const Size rows = ranges_of(contraction)[Contraction::kRow];
  return rows.constant().value_or(INT64_MAX) <= graph::kFewRows;
}

TensorBox lower_contraction(GraphLowering& lowering, const graph::Node& node,
                            std::span<const TensorBox> x) {
  const bool is_score = lowering.is_score(node);
  const Size& depth = x[0].sizes().back();
  TensorBox result = Pointwise::create(node.type.shape, [&](const Indices& indices) {
    Indices in_left = indices, in_right(indices.end() - std::ssize(x[1].sizes()), indices.end());
    in_right.end()[-2] = indices.back();
    in_left.back() = in_right.back() = Index::variable(kDepthVar, depth);
    Expr left = x[0].load(in_left);
    if (!is_score && has_few_rows(node)) left = with_row_sums(left, left);
    Expr sum = ops::dot(left, x[1].load(in_right), depth);
    if (x.size() > 2)
      sum = ops::apply(Op::kAdd, {sum, ops::cast(x[2].load({indices.back()}), sum->dtype)});
    return ops::cast(sum, node.type.dtype);
  });
  if (is_score) return result;

  const Shape ranges = ranges_of(node);
  ComputedBuffer& buffer =
      reshape(result, ranges).copy(lowering.program(), contiguous_strides(ranges));
  buffer.kind = ComputedBuffer::Kind::kContraction;
  buffer.order = row_major_order(ranges.size());
  return reshape(TensorBox(buffer), node.type.shape);
}

bool Contraction::may_join(const Kernel& kernel, const ComputedBuffer& node) {
  const ComputedBuffer& first = *kernel.contraction();
  const Expr ours = outermost_dot(first.store.value), theirs = outermost_dot(node.store.value);
  return first.ranges == node.ranges && ours->index == theirs->index &&
         ours->operands[0] == theirs->operands[0] &&
         std::ranges::count(kernel.nodes, node.kind, &ComputedBuffer::kind) <
             kMostJoinedContractions;
}

Contraction::Contraction(const Kernel& kernel)
    : batches(kernel.outer[kBatch]),
      rows(kernel.outer[kRow]),
      columns(kernel.outer[kColumn]),
      stores(kernel.stores) {
  // Neither factor depends on the other's variable, though an index may not show that.
  using Replacements = std::unordered_map<int, Index>;
  Rewriter by_row(Replacements{{kColumn, 0}}), by_column(Replacements{{kRow, 0}});
  Rewriter name_sums(Indices{}, [&](Expr expr) {
    if (expr->kind != ExprNode::Kind::kDot) return expr;
    if (expr->operands[0]->dtype == DType::kFloat32) {  // A factor is a half.
      row_sums.push_back({by_row(expr->operands[0]), expr->index.offset()});
      return ops::given(std::ssize(row_sums) - 1);
    }
    depth = expr->index.offset();
    left = by_row(expr->operands[0]);
    rights.push_back(by_column(expr->operands[1]));
    return ops::given(std::ssize(rights) - 1);
  });
  for (Store& store : stores) store.value = name_sums(store.value);
}

}  // namespace sluice::loop
