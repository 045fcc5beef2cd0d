#include <cctype>

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Value convert_gemm(Call& call) {
  const auto oriented = [&](Value x, const char* transposed) {
    return call.flag(transposed) && x.rank() > 1 ? transpose(x, -2, -1) : x;
  };
  const Value a = oriented(call[0], "transA");
  const Value b = oriented(call.ranked(1, 2, 2), "transB");
  const double alpha = call.real("alpha", 1);
  const double beta = call.real("beta", 1);
  if (!call.optional(2) || beta == 0) return scaled(matmul(a, b), alpha);

  const Value c = scaled(call[2], beta);
  if (alpha == 1 && c.shape() == Shape{b.size(1)}) return matmul(a, b, c);
  const Value unbiased = scaled(matmul(a, b), alpha);
  return unbiased + broadcast_to(c, unbiased.shape());
}

// A tensor with one letter for each axis. The axes of an ellipsis get characters that are not
// letters, counted from the last, so that they line up as in broadcasting.
struct Labelled {
  Value value;
  std::string labels;

  bool has(char label) const { return labels.find(label) != labels.npos; }
};

std::string spell_out(std::string term, int ellipsis_rank) {
  std::string hidden;
  for (int from_last = ellipsis_rank; from_last > 0; --from_last) hidden += char(from_last);
  const size_t dots = term.find("...");
  const std::string letters = dots == term.npos ? term : std::string(term).erase(dots, 3);
  if (!std::ranges::all_of(letters, [](unsigned char letter) { return std::isalpha(letter); }))
    fail("its equation has the bad term '{}'", term);
  return dots == term.npos ? term : term.replace(dots, 3, hidden);
}

// Takes the diagonal wherever a label repeats.
Labelled label_operand(Value x, const std::string& term) {
  const std::string labels = spell_out(term, x.rank() + 3 - std::ssize(term));
  if (std::ssize(labels) != x.rank()) fail("the term '{}' does not fit {}", term, x.type());
  std::string distinct;
  Shape shape;
  std::vector<int> follows;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (distinct.find(labels[axis]) == distinct.npos) {
      distinct += labels[axis];
      shape.push_back(x.size(axis));
    }
    follows.push_back(distinct.find(labels[axis]));
  }
  return {distinct == labels ? x : gather(x, {}, follows, shape), distinct};
}

// Orders the axes as `labels`, and sums over the others.
Labelled arrange(const Labelled& x, const std::string& labels) {
  std::vector<int> order;
  for (const char label : labels) {
    if (!x.has(label)) fail("its equation's result has a label that no operand has");
    order.push_back(x.labels.find(label));
  }
  for (int axis = 0; axis < x.value.rank(); ++axis) {
    if (labels.find(x.labels[axis]) == labels.npos) order.push_back(axis);
  }
  return {sum(permute(x.value, order), axis_range(labels.size(), order.size()), false), labels};
}

// One batched product, which sums over the shared labels that nothing later needs.
Labelled contract(const Labelled& a, const Labelled& b, const std::string& needed) {
  std::string batch, rows, inner, columns;
  const auto is_needed = [&](char label) { return needed.find(label) != needed.npos; };
  for (const char label : a.labels) {
    if (b.has(label)) (is_needed(label) ? batch : inner) += label;
    if (!b.has(label) && is_needed(label)) rows += label;
  }
  for (const char label : b.labels) {
    if (!a.has(label) && is_needed(label)) columns += label;
  }

  const Value left = arrange(a, batch + rows + inner).value;
  const Value right = arrange(b, batch + inner + columns).value;
  const int split = batch.size();
  const Shape row_sizes = sub_shape(left.shape(), split, split + rows.size());
  const Shape column_sizes = sub_shape(right.shape(), split + inner.size(), right.rank());
  const Shape inner_sizes =
      broadcast_shapes(sub_shape(left.shape(), split + rows.size(), left.rank()),
                       sub_shape(right.shape(), split, split + inner.size()));
  const auto matrices = [&](Value x, const Shape& height, const Shape& width) {
    const Shape outer = sub_shape(x.shape(), 0, split);
    return reshape(broadcast_to(x, joined(outer, joined(height, width))),
                   joined(outer, {product(height), product(width)}));
  };
  const Value result =
      matmul(matrices(left, row_sizes, inner_sizes), matrices(right, inner_sizes, column_sizes));
  const Shape shape = joined(sub_shape(result.shape(), 0, split), joined(row_sizes, column_sizes));
  return {reshape(result, shape), batch + rows + columns};
}

Value convert_einsum(Call& call) {
  constexpr size_t kLongestEquation = 1000;
  std::string equation = call.text("equation");
  if (equation.size() > kLongestEquation) fail("its equation is over {} long", kLongestEquation);
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string terms = equation.substr(0, arrow);
  if (std::ranges::count(terms, ',') + 1 != std::ssize(call.items()))
    fail("its equation '{}' does not fit {} inputs", equation, call.items().size());

  std::vector<Labelled> operands;
  int ellipsis_rank = 0;
  size_t start = 0;
  for (const Value x : call.tensors()) {
    const std::string term = terms.substr(start, terms.find(',', start) - start);
    start += term.size() + 1;
    operands.push_back(label_operand(x, term));
    if (term.find("...") != term.npos)
      ellipsis_rank = std::max<int>(ellipsis_rank, x.rank() + 3 - term.size());
  }

  std::string implicit = "...";
  for (char letter = 'A'; letter <= 'z'; ++letter) {
    if (std::ranges::count(terms, letter) == 1) implicit += letter;
  }
  const std::string wanted =
      spell_out(arrow == equation.npos ? implicit : equation.substr(arrow + 2), ellipsis_rank);

  Labelled result = operands.front();
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = wanted;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += operands[later].labels;
    result = contract(result, operands[i], needed);
  }
  return arrange(result, wanted).value;
}

Value convert_det(Call& call) {
  const Value x = call.ranked(0, 2);
  if (!call.known().equal(x.size(-1), x.size(-2))) fail("{} is not square", x.type());
  const Type each{DType::kFloat64, sub_shape(x.shape(), 0, x.rank() - 2)};
  const auto types = [&](const Size&) { return std::vector{each}; };
  return cast(call.on_host("determinant", {cast(x, DType::kFloat64)}, {}, types)[0], x.dtype());
}

// The gather is read in place, so only the chosen groups' weights are touched.
Value convert_grouped_matmul(Call& call) {
  const Value x = call.ranked(0, 2, 2), groups = call.ranked(2, 2, 2);
  const Value weights = take(call.ranked(1, 3, 3), groups, 0);
  const int depth_axis = call.flag("transB") ? 3 : 2;
  const Value rows = reshape(x, with_size({x.size(0), 1, 1, 1}, depth_axis, x.size(1)));
  if (x.size(1) != weights.size(depth_axis)) fail("{} doesn't fit {}", x.type(), call[1].type());
  const Value y = sum(widen(rows) * widen(weights), {depth_axis}, false);
  return cast(call.optional(3) ? y + widen(take(call[3], groups, 0)) : y, x.dtype());
}

}  // namespace

OpFamily product_ops() {
  return {"Products",
          {
              {"Det", convert_det},
              {"Einsum", convert_einsum},
              {"Gemm", convert_gemm},
              {"GroupedMatMul", convert_grouped_matmul, "In generated loops."},
              {"MatMul", [](Call& call) { return matmul(call[0], call[1]); }},
          }};
}

}  // namespace sluice::onnx
