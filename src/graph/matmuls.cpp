// Rewrites that reshape matmuls to suit a GPU.
#include <algorithm>
#include <map>

#include "graph/builder.h"
#include "graph/copier.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

constexpr int64_t kRowUnit = 8;  // Halves in 16 bytes.
constexpr int64_t kManyRows = 2048, kManyColumns = 8192;

bool is_transposed(Value matrix) { return matrix->op == Op::kPermute; }

// Keeps the order in which the matrices lie in memory, so that the copy is a plain one.
Value side_by_side(std::vector<Value> matrices) {
  if (!std::ranges::all_of(matrices, is_transposed)) return concat(matrices, 1);
  for (Value& matrix : matrices) matrix = matrix->operands[0];
  return transpose(concat(matrices, 0), 0, 1);
}

// By node id: whether it is an input or a constant, or just a view or cast of one.
std::vector<bool> find_parameters(const Graph& graph) {
  std::vector<bool> is_parameter(graph.nodes().size());
  for (const Value node : graph.nodes()) {
    const bool passes_on = is_view(node->op) || node->op == Op::kCast;
    is_parameter[node->id] = node->op == Op::kInput || node->op == Op::kConstant ||
                             (passes_on && is_parameter[node->operands[0]->id]);
  }
  return is_parameter;
}

// A library's weights are joined anew in each run, which must cost less than a launch saves. A
// Contraction reads its own where they lie.
bool is_worth_merging(const Node& matmul, const std::vector<bool>& is_parameter) {
  constexpr int64_t kMostBytes = 2 << 20;
  const bool is_generated = matmul.op == Op::kContraction;
  if ((matmul.op != Op::kMatMul && !is_generated) || matmul.operands[1].rank() != 2) return false;
  const Value weight = matmul.operands[1];
  const auto elements = (weight.size(0) * weight.size(1)).constant();
  return elements && *elements > 0 && matmul.type.dtype == weight.dtype() &&
         (is_generated || *elements * size_of(weight.dtype()) <= kMostBytes) &&
         matmul.type.shape.back().value() % kRowUnit == 0 && is_parameter[weight->id] &&
         is_parameter[matmul.operands.back()->id];
}

// Contractions of one size share a kernel as they are, and so can a gate that joins them.
bool is_worth_merging(const std::vector<Value>& group) {
  constexpr size_t kMostGenerated = 4;
  const auto is_unlike = [&](Value other) { return other.shape() != group[0].shape(); };
  if (group[0]->op == Op::kMatMul) return group.size() > 1;
  return group.size() <= kMostGenerated && std::ranges::any_of(group, is_unlike);
}

Value merged_matmul(const std::vector<Value>& group, const Copier& copies) {
  std::vector<Value> weights, biases;
  for (const Value matmul : group) {
    weights.push_back(copies[matmul->operands[1]]);
    if (matmul->operands.size() > 2) biases.push_back(copies[matmul->operands[2]]);
  }
  const Value left = copies[group[0]->operands[0]];
  const Value bias = biases.empty() ? Value() : concat(biases, 0);
  return group[0]->op == Op::kMatMul ? matmul(left, side_by_side(weights), bias)
                                     : contraction(left, concat(weights, 0), bias, left.dtype());
}

int64_t shortfall(int64_t size) { return (kRowUnit - size % kRowUnit) % kRowUnit; }

Value with_zeros(Value matrix, int64_t rows, int64_t columns) {
  if (!is_transposed(matrix)) return pad(matrix, {0, 0}, {rows, columns});
  return transpose(with_zeros(matrix->operands[0], columns, rows), 0, 1);
}

// Copying the operands pays if each of their elements is used many times.
Value padded_matmul(Value a, Value b, Value bias, int64_t m, int64_t n, int64_t k) {
  // Only the length of what lies contiguous in memory matters.
  const int64_t rows = is_transposed(a) ? shortfall(m) : 0;
  const int64_t depth = !is_transposed(a) || is_transposed(b) ? shortfall(k) : 0;
  const int64_t columns = shortfall(n);
  if (rows + depth + columns == 0) return {};
  const Value padded = matmul(with_zeros(a, rows, depth), with_zeros(b, depth, columns),
                              bias ? pad(bias, {0}, {columns}) : bias);
  return slice(slice(padded, 0, 0, m), 1, 0, n);
}

// With few rows, as in a vocabulary's logits, the result is cheaper to copy than the weight. A
// second matmul covers the odd columns, and overlaps the first so that it is aligned too.
Value split_matmul(Value a, Value b, Value bias, int64_t n) {
  const auto columns = [&](int64_t first, int64_t count) {
    return matmul(a, slice(b, 1, first, count), bias ? slice(bias, 0, first, count) : bias);
  };
  const int64_t odd = n % kRowUnit;
  return concat(
      {columns(0, n - odd), slice(columns(n - kRowUnit, kRowUnit), 1, kRowUnit - odd, odd)}, 1);
}

Value aligned_matmul(const Node& node, std::span<const Value> in, bool any_result_rows) {
  constexpr int64_t kLarge = 512, kFewestRows = 32;
  if (node.op != Op::kMatMul || !is_half(node.type.dtype) || in[0].rank() != 2) return {};
  const Value a = in[0], b = in[1], bias = in.size() > 2 ? in[2] : Value();
  const auto m = a.size(0).constant(), n = b.size(1).constant(), k = a.size(1).constant();
  if (!m || !n || !k) return {};
  const bool has_odd_logits = *n >= kManyColumns && shortfall(*n) > 0 && shortfall(*k) == 0 &&
                              is_transposed(b) && !is_transposed(a);
  if (has_odd_logits && any_result_rows && !bias && keeps_odd_rows(*m, *n)) return {};
  if (std::min({*m, *n, *k}) >= kLarge) return padded_matmul(a, b, bias, *m, *n, *k);
  return has_odd_logits && *m >= kFewestRows ? split_matmul(a, b, bias, *n) : Value();
}

}  // namespace

Graph merge_matmuls(const Graph& graph) {
  struct Group {
    std::vector<Value> matmuls;
    Value merged;
    Size columns_taken;
  };
  const std::vector<bool> is_parameter = find_parameters(graph);
  // By op, left operand, and whether there is a bias.
  std::map<std::tuple<Op, int, size_t>, Group> groups;
  const auto group_of = [&](const Node& node) -> Group* {
    if (!is_worth_merging(node, is_parameter)) return nullptr;
    return &groups[{node.op, node.operands[0]->id, node.operands.size()}];
  };
  for (const Value node : graph.nodes()) {
    if (Group* group = group_of(*node)) group->matmuls.push_back(node);
  }

  Copier copier(graph);
  copier.copy_symbols();
  // The first matmul of a group needs the weights of the later ones.
  std::vector<bool> copied(graph.nodes().size());
  const std::function<void(Value)> copy_parameter = [&](Value value) {
    if (copied[value->id]) return;
    copied[value->id] = true;
    std::ranges::for_each(value->operands, copy_parameter);
    copier.copy(*value);
  };
  std::ranges::for_each(graph.inputs(), copy_parameter);

  const Rebuilder take_columns = [&](Graph&, const Node& node, std::span<const Value>) -> Value {
    Group* group = group_of(node);
    if (!group || !is_worth_merging(group->matmuls)) return {};
    if (!group->merged) {
      for (const Value matmul : group->matmuls) {
        std::for_each(matmul->operands.begin() + 1, matmul->operands.end(), copy_parameter);
      }
      group->merged = merged_matmul(group->matmuls, copier);
    }
    const Size& columns = node.type.shape.back();
    group->columns_taken = group->columns_taken + columns;
    return slice(group->merged, -1, group->columns_taken - columns, columns);
  };
  for (const Value node : graph.nodes()) {
    if (!copied[node->id]) copier.copy(*node, take_columns);
    copied[node->id] = true;
  }
  return eliminate_dead_code(copier.finish());
}

bool keeps_odd_rows(int64_t rows, int64_t columns) {
  return rows >= kManyRows && columns >= kManyColumns;
}

Graph align_matmuls(const Graph& graph, bool any_result_rows) {
  const auto align = [&](Graph&, const Node& node, std::span<const Value> operands) {
    return aligned_matmul(node, operands, any_result_rows);
  };
  return eliminate_dead_code(eliminate_common_subexpressions(rebuild(graph, align)));
}

}  // namespace sluice::graph
