#include "loop/attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "graph/contractions.h"
#include "support/error.h"
#include "support/rounding.h"

namespace sluice::loop {
namespace {

using Substitution = std::unordered_map<int, Index>;

// What one of a GPU's blocks holds.
constexpr int64_t kBlockRows = 64, kBlockColumns = 64;
// Registers hold no more: the gradients of keys and of values.
constexpr size_t kMostWeightedSums = 2;

bool depends_on(Expr expr, int var) { return (expr->vars & var_bit(var)) != 0; }

template <class T>
size_t number_in(std::vector<T>& items, const T& item) {
  const size_t number = std::ranges::find(items, item) - items.begin();
  if (number == items.size()) items.push_back(item);
  return number;
}

// Transposed scores have the columns' factor first.
Expr with_rows_on_the_left(Expr expr) {
  if (expr->kind != ExprNode::Kind::kDot) return expr;
  const auto fits = [](Expr left, Expr right) {
    return !depends_on(left, Attention::kColumn) && !depends_on(right, Attention::kRow);
  };
  const Expr a = expr->operands[0], b = expr->operands[1];
  if (fits(a, b)) return expr;
  if (!fits(b, a)) fail<UnsupportedError>("attention's scores are not by row and column");
  return ops::dot(b, a, expr->index.offset());
}

// Few rows would leave most of a GPU idle, so several blocks share their columns.
int64_t pieces_for(GraphLowering& lowering, const Size& batches, const Size& rows,
                   const Size& columns) {
  constexpr int64_t kBlocksPerWorker = 4, kMostPieces = 64;
  constexpr int64_t kLengthToExpect = 1024;  // Of a cache that grows.
  const Program& program = lowering.program();
  if (!lowering.target().is_gpu || rows.constant().value_or(INT64_MAX) > kBlockRows) return 1;
  const int64_t length =
      columns.constant().value_or(std::max(program.hint(columns), kLengthToExpect));
  const int64_t wanted =
      kBlocksPerWorker * lowering.target().workers / std::max<int64_t>(program.hint(batches), 1);
  const int64_t tiles = ceil_div(length, kBlockColumns);
  return ceil_div(tiles, ceil_div(tiles, std::clamp<int64_t>(wanted, 1, kMostPieces)));
}

// PyTorch turns a mask into a bias of 0 or minus infinity. This gives the mask back, or null.
Expr mask_behind(Expr bias) {
  if (bias->op == Op::kCast) bias = bias->operands[0];
  const bool is_a_mask =
      bias->op == Op::kWhere && bias->operands[1] == ops::constant(0, bias->dtype) &&
      bias->operands[2] == ops::constant(-std::numeric_limits<double>::infinity(), bias->dtype);
  return is_a_mask ? bias->operands[0] : nullptr;
}

// Its layout has one more axis than the op's result, the first, for the pieces.
TensorBox add_attention_node(Program& program, Op op, std::span<const TensorBox> x,
                             const FixedLayout& layout) {
  const Shape& scores = x[1].sizes();
  const Shape batch_sizes(scores.begin(), scores.end() - 2);
  auto& node = program.add_buffer<ComputedBuffer>(layout);
  node.kind = ComputedBuffer::Kind::kAttention;
  node.ranges = {graph::product(batch_sizes), scores.end()[-2], layout.sizes.back(),
                 layout.sizes[0]};
  node.order = row_major_order(node.ranges.size());
  const Indices own = variables(node.ranges);
  const Index &row = own[Attention::kRow], &feature = own[Attention::kFeature];
  const Index column = Index::variable(Attention::kColumn, scores.back());
  const auto at = [&](const Index& first, const Index& second) {
    Indices indices = unflatten(own[Attention::kBatch], batch_sizes);
    indices.insert(indices.end(), {first, second});
    return indices;
  };

  Rewriter orient(Indices{}, with_rows_on_the_left);
  std::vector<Expr> operands = {orient(x[0].load(at(row, column))),
                                orient(x[1].load(at(row, column)))};
  const Expr scores_element = operands[1];
  if (op != Op::kWeightedSum && scores_element->op == Op::kAdd) {
    if (const Expr mask = mask_behind(scores_element->operands[1]))
      operands = {ops::apply(Op::kAnd, {operands[0], mask}), scores_element->operands[0]};
  }
  if (op != Op::kLogSumExp) operands.push_back(x[2].load(at(column, feature)));
  Indices place = at(row, feature);
  place.insert(place.begin(), own[Attention::kPiece]);
  node.store = {&node, layout.address(place),
                ops::attend(op, std::move(operands), scores.back(), layout.dtype)};
  program.operations.emplace_back(&node);
  return TensorBox(node);
}

// The result of all the columns, from those of their pieces. It fuses into one kernel.
TensorBox join_pieces(Program& program, const TensorBox& log_sums, const TensorBox* sums) {
  const Shape& sizes = (sums ? *sums : log_sums).sizes();
  const auto over_pieces = [&](graph::Reducer reducer, Expr term) {
    return Reduction::create(program, reducer, {sizes, term}, {0}).element();
  };
  const auto number = [](double value) { return ops::constant(value, DType::kFloat32); };
  const Expr log_sum = broadcast_to(log_sums, sizes).element();
  const Expr top = over_pieces(graph::Reducer::kMax, log_sum);
  const Expr is_blind =
      ops::apply(Op::kEq, {top, number(-std::numeric_limits<double>::infinity())});
  const Expr shift = ops::where(is_blind, number(0), top);
  const Expr weight = ops::apply(Op::kExp, {ops::apply(Op::kSub, {log_sum, shift})});
  const Expr total = over_pieces(graph::Reducer::kSum, weight);
  Shape result = sizes;
  result[0] = 1;
  if (!sums) return {result, ops::apply(Op::kAdd, {shift, ops::apply(Op::kLog, {total})})};
  const Expr sum =
      over_pieces(graph::Reducer::kSum, ops::apply(Op::kMul, {weight, sums->element()}));
  return {result, ops::apply(Op::kDiv, {sum, ops::where(is_blind, number(1), total)})};
}

bool columns_depend_on_rows(const Kernel& kernel) {
  return std::ranges::any_of(kernel.expressions(), [](Expr expr) {
    const bool has_column_operand =
        expr->kind == ExprNode::Kind::kDot ||
        (expr->kind == ExprNode::Kind::kAttend && expr->op != Op::kLogSumExp);
    return has_column_operand && depends_on(expr->operands.back(), Attention::kRow);
  });
}

// Heads that share their keys and values become rows of one batch, so that those are read once.
Kernel with_heads_as_rows(Kernel kernel) {
  const Size batches = kernel.outer[Attention::kBatch];
  const int64_t rows = kernel.outer[Attention::kRow].constant().value_or(INT64_MAX);
  for (int64_t heads = kBlockRows / rows; heads > 1; --heads) {
    const std::optional<Size> groups = exact_quotient(batches, heads);
    if (!groups) continue;
    Kernel folded = kernel;
    folded.outer[Attention::kBatch] = *groups;
    folded.outer[Attention::kRow] = heads * rows;
    const Indices own = variables(folded.outer);
    const Indices head_and_row = unflatten(own[Attention::kRow], {heads, rows});
    folded.substitute({{Attention::kBatch, own[Attention::kBatch] * heads + head_and_row[0]},
                       {Attention::kRow, head_and_row[1]}});
    if (!columns_depend_on_rows(folded)) return folded;
  }
  return kernel;
}

bool varies_in_a_tile(Expr root) {
  return std::ranges::any_of(post_order(root), [](Expr expr) {
    return expr->kind == ExprNode::Kind::kGiven || depends_on(expr, Attention::Tile::kRowInTile) ||
           depends_on(expr, Attention::Tile::kColumnInTile);
  });
}

// The highest or the lowest that an integer is in a tile, or null if that can't be told.
Expr extreme(Expr value, bool highest) {
  if (!varies_in_a_tile(value)) return value;
  if (value->dtype != DType::kInt32 && value->dtype != DType::kInt64) return nullptr;
  if (value->kind == ExprNode::Kind::kIndex) {
    Index index = value->index;
    for (const auto& [step, atom] : value->index.terms()) {
      const Index place(atom);
      const bool is_in_a_tile =
          atom->var == Attention::Tile::kRowInTile || atom->var == Attention::Tile::kColumnInTile;
      if (!step.is_constant() || !is_in_a_tile) continue;
      const Size end = (step.value() > 0) == highest ? *place.highest() : 0;
      index = index + (end - place) * step;
    }
    const Expr result = ops::index_value(index);
    return varies_in_a_tile(result) ? nullptr : result;
  }
  if (value->op != Op::kCast && value->op != Op::kAdd && value->op != Op::kSub) return nullptr;
  const Expr first = extreme(value->operands[0], highest);
  if (value->op == Op::kCast) return first ? ops::cast(first, value->dtype) : nullptr;
  const Expr second = extreme(value->operands[1], highest == (value->op == Op::kAdd));
  return first && second ? ops::apply(value->op, {first, second}) : nullptr;
}

// A condition on a tile, under which `mask` is `truth` in all of it.
Expr implying(Expr mask, bool truth) {
  if (!varies_in_a_tile(mask)) return truth ? mask : ops::apply(Op::kNot, {mask});
  const std::vector<Expr>& x = mask->operands;
  if (mask->op == Op::kNot) return implying(x[0], !truth);
  if (mask->op == Op::kAnd || mask->op == Op::kOr) {
    return ops::apply((mask->op == Op::kAnd) == truth ? Op::kAnd : Op::kOr,
                      {implying(x[0], truth), implying(x[1], truth)});
  }
  if (mask->op == Op::kLt || mask->op == Op::kLe) {
    const Expr left = extreme(x[0], truth), right = extreme(x[1], !truth);
    if (left && right) return implying(ops::apply(mask->op, {left, right}), truth);
  }
  return ops::constant(0, DType::kBool);
}

}  // namespace

TensorBox lower_attention_sum(GraphLowering& lowering, const graph::Node& node,
                              std::span<const TensorBox> x) {
  Program& program = lowering.program();
  const auto& [dtype, sizes] = node.type;
  const Size batches = graph::product(std::span(sizes).first(sizes.size() - 2));
  const int64_t pieces = node.op == Op::kWeightedSum
                             ? 1
                             : pieces_for(lowering, batches, sizes.end()[-2], x[1].sizes().back());
  Shape with_pieces = sizes;
  with_pieces.insert(with_pieces.begin(), pieces);

  if (pieces == 1) {
    // Heads and positions lie as those of the values do, unless a user wants otherwise.
    AxisOrder order = row_major_order(sizes.size());
    if (node.op != Op::kLogSumExp) order = program.order_of(x[2].sizes(), x[2].element());
    std::ranges::stable_partition(order, [&](int axis) { return axis + 1 != std::ssize(sizes); });
    Shape strides =
        lowering.wanted_strides(node).value_or(FixedLayout::dense(dtype, sizes, order).strides);
    strides.insert(strides.begin(), graph::product(sizes));
    return reshape(add_attention_node(program, node.op, x, {dtype, with_pieces, strides}), sizes);
  }

  const auto partial = [&](Op op, const Shape& shape) {
    return add_attention_node(program, op, x, {DType::kFloat32, shape, contiguous_strides(shape)});
  };
  const bool has_values = node.op == Op::kSoftmaxSum;
  const TensorBox sums = has_values ? partial(Op::kSoftmaxSum, with_pieces) : TensorBox();
  with_pieces.back() = 1;
  const TensorBox log_sums = partial(Op::kLogSumExp, with_pieces);
  TensorBox result = cast(join_pieces(program, log_sums, has_values ? &sums : nullptr), dtype);
  result.realize(program, contiguous_strides(result.sizes()));
  return reshape(result, sizes);
}

bool Attention::may_join(const Kernel& kernel, const ComputedBuffer& node) {
  const Expr ours = kernel.stores[0].value, theirs = node.store.value;
  const auto has_same_range = [&](int var) { return kernel.outer[var] == node.ranges[var]; };
  if (!std::ranges::all_of(std::array{kBatch, kRow, kPiece}, has_same_range) ||
      ours->index != theirs->index || ours->operands[0] != theirs->operands[0]) {
    return false;
  }
  const bool is_weighted = ours->op == Op::kWeightedSum;
  if (is_weighted != (theirs->op == Op::kWeightedSum)) return false;
  if (!is_weighted && ours->operands[1] != theirs->operands[1]) return false;
  if (theirs->op == Op::kLogSumExp) return true;

  std::vector<Expr> sums = {theirs};
  for (const Store& store : kernel.stores) {
    if (store.value->op != Op::kLogSumExp) sums.push_back(store.value);
  }
  const auto has_our_type = [&](Expr sum) {
    return sum->operands[2]->dtype == theirs->operands[2]->dtype;
  };
  const int64_t width = (kernel.outer[kFeature] + node.ranges[kFeature]).value();
  return sums.size() == 1 || (sums.size() <= kMostWeightedSums && width <= graph::kWidestHead &&
                              std::ranges::all_of(sums, has_our_type));
}

Attention::Attention(Kernel kernel) {
  kernel = with_heads_as_rows(std::move(kernel));
  batches = kernel.outer[kBatch];
  rows = kernel.outer[kRow];
  pieces = kernel.outer[kPiece];
  columns = kernel.inner[0];

  Rewriter name_products(Indices{}, [&](Expr expr) {
    if (expr->kind != ExprNode::Kind::kDot) return expr;
    const int64_t width = expr->index.offset().value();
    Rewriter by_feature(Substitution{{kDepthVar, Index::variable(kFeature, width)}});
    products.push_back({number_in(by_row, {by_feature(expr->operands[0]), width}),
                        number_in(by_column, {by_feature(expr->operands[1]), width})});
    return ops::given(std::ssize(products) - 1);
  });
  for (Store store : kernel.stores) {
    const Expr sum = std::exchange(store.value, ops::cast(ops::given(0), store.value->dtype));
    has_softmax = sum->op != Op::kWeightedSum;
    visible = name_products(sum->operands[0]);
    Expr weighing = sum->operands[1];
    if (!has_softmax && weighing->op == Op::kMul &&
        weighing->operands[1]->kind == ExprNode::Kind::kConstant) {
      const Expr scaled = ops::apply(Op::kMul, {ops::given(0), weighing->operands[1]});
      store.value = ops::cast(scaled, store.value->dtype);  // Once, and not for each column.
      weighing = weighing->operands[0];
    }
    const size_t weight = number_in(weights, name_products(weighing));
    if (sum->op == Op::kLogSumExp) {
      log_sums.push_back(store);
    } else {
      const int64_t width = store.buffer->layout.sizes.back().value();
      sums.push_back({weight, number_in(by_column, {sum->operands[2], width}), store});
    }
  }
}

Attention::Tile Attention::tile(int64_t tile_rows, int64_t tile_columns) const {
  const auto first_of = [](int var, const Size& extent, int64_t step) {
    return Index::variable(var, ceil_div(extent, step)) * step;
  };
  const auto inside = [](int var, const Size& extent, int64_t step) {
    return Index::variable(var, std::min(extent.constant().value_or(step), step));
  };
  const Index first_column = first_of(Tile::kColumnTile, columns, tile_columns);
  Rewriter in_tile(Substitution{
      {kRow, first_of(Tile::kRowTile, rows, tile_rows) + inside(Tile::kRowInTile, rows, tile_rows)},
      {kColumn, first_column + inside(Tile::kColumnInTile, columns, tile_columns)}});
  const Expr mask = in_tile(visible);
  const Expr is_whole = ops::in_range(first_column + (tile_columns - 1), columns);
  Tile tile{implying(mask, false), ops::apply(Op::kAnd, {is_whole, implying(mask, true)}), mask};
  for (const Expr weight : weights) tile.weights.push_back(in_tile(weight));
  return tile;
}

}  // namespace sluice::loop
