#include <algorithm>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

// Results of up to this many elements are always worth keeping.
constexpr int64_t kSmallConstant = 1024;

bool has_static_type(const Node& node) {
  return std::ranges::all_of(node.type.shape, &Size::is_constant);
}

bool is_static(const Scalar& value) { return value.real() || value.integer()->is_constant(); }

bool has_static_attributes(const Node& node) {
  const auto fixed = [](const Shape& shape) {
    return std::ranges::all_of(shape, &Size::is_constant);
  };
  switch (node.op) {
    case Op::kFull: return is_static(node.get<Fill>().value);
    case Op::kSlice: return fixed(node.get<Slicing>().starts);
    case Op::kPad: return fixed(node.get<Padding>().before) && is_static(node.get<Padding>().value);
    default: return true;
  }
}

int64_t numel_of(const Node& node) { return product(node.type.shape).value(); }

// An element-wise op of uniform operands is uniform, whatever its shape.
Value fold_uniform(Graph& into, const Node& node, std::span<const Value> operands) {
  std::vector<Scalar> values;
  for (const Value operand : operands) {
    const auto value = uniform_value(operand);
    if (!value || !is_static(*value)) return {};
    values.push_back(*value);
  }
  Graph single;
  std::vector<Value> elements;
  elements.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    elements.push_back(full(single, {operands[i].dtype(), {}}, values[i]));
  }
  single.add_output(single.add(node.op, elements, node.attributes, {node.type.dtype, {}}));
  return full(into, node.type, *uniform_value(constant(single, interpret(single, {})[0])));
}

// Sources and views of them cost nothing as they are, so they are evaluated only for a user that
// folds. This gives the elements stored behind such a value, or nothing if it is not constant.
std::optional<int64_t> stored_elements(Value value) {
  constexpr int kLongestChain = 16;
  for (int length = 0; length < kLongestChain; ++length, value = value->operands[0]) {
    if (!has_static_type(*value) || !has_static_attributes(*value)) break;
    if (value->op == Op::kConstant) return numel_of(*value);
    if (value->op == Op::kFull || value->op == Op::kIota) return 0;
    if (!is_view(value->op)) break;
  }
  return std::nullopt;
}

Tensor materialize(const Node& node, std::span<const Value> operands) {
  std::vector<Tensor> tensors;
  for (const Value operand : operands) tensors.push_back(materialize(*operand, operand->operands));
  return evaluate(node, tensors);
}

bool is_worth_folding(const Node& node, std::span<const Value> operands, bool fold_large_views) {
  if (!has_static_type(node) || !has_static_attributes(node)) return false;
  int64_t stored = 0;
  int64_t largest = numel_of(node);
  for (Value operand : operands) {
    const auto elements = stored_elements(operand);
    if (!elements) return false;
    stored += *elements;
    for (; is_view(operand->op); operand = operand->operands[0]) {
      largest = std::max(largest, numel_of(*operand));
    }
    largest = std::max(largest, numel_of(*operand));
  }
  if (is_view(node.op)) {
    if (node.op == Op::kBroadcast || stored == 0) return false;
    const bool shares_storage = node.op == Op::kReshape && operands[0]->op == Op::kConstant;
    if (!shares_storage && !fold_large_views) stored = 0;
  }
  return largest <= std::max(stored, kSmallConstant);
}

}  // namespace

Graph fold_constants(const Graph& graph, bool fold_large_views) {
  return rebuild(
      graph, [&](Graph& into, const Node& node, std::span<const Value> operands) -> Value {
        if (operands.empty() || info(node.op).form == Form::kHost || node.op == Op::kDequantize)
          return {};
        if (is_elementwise(node.op)) {
          if (const Value uniform = fold_uniform(into, node, operands)) return uniform;
        }
        // Index arithmetic stays, since a kernel does it faster than it loads a table.
        const auto is_stored = [](Value operand) { return stored_elements(operand) > 0; };
        if (std::ranges::none_of(operands, is_stored)) return {};
        if (!is_worth_folding(node, operands, fold_large_views)) return {};
        return constant(into, materialize(node, operands));
      });
}

}  // namespace sluice::graph
