#include "npu/import/positions.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/transform.h"
#include "npu/import/nodes.h"
#include "npu/view.h"
#include "support/error.h"

namespace sluice::npu {

using graph::Op;

bool is_position_input(graph::Value node, const DecoderPorts& ports) {
  return node->op == Op::kInput &&
         (node->name == ports.position_ids || node->name == kPositionPort);
}

Tensor positions_from(int64_t first, graph::Value input) {
  const Ints shape = graph::evaluate(input.shape());
  Ints positions(product(shape));
  for (int64_t i = 0; i < std::ssize(positions); ++i) positions[i] = first + i % shape.back();
  return Tensor::of(shape, positions).cast(input.dtype());
}

std::vector<graph::Value> position_lookups(const graph::Graph& graph, const DecoderPorts& ports) {
  constexpr int kPositions = 1, kOthers = 2;
  std::vector<int> sources(graph.nodes().size());
  std::vector<graph::Value> lookups;
  for (const graph::Value node : graph.nodes()) {
    if (node->op == Op::kInput)
      sources[node->id] = is_position_input(node, ports) ? kPositions : kOthers;
    for (const graph::Value operand : node->operands) sources[node->id] |= sources[operand->id];
    if (node->op == Op::kTake && sources[node->operands[1]->id] == kPositions)
      lookups.push_back(node);
  }
  return lookups;
}

int64_t table_rows(graph::Value take) {
  return take->operands[0].size(take->get<graph::Axis>().axis).value();
}

graph::Graph expose_positions(const graph::Graph& graph, const DecoderPorts& ports,
                              const std::string& mask, int64_t past) {
  const auto input_named = [&](const std::string& name) {
    return *std::ranges::find(graph.inputs(), name, [](graph::Value input) { return input->name; });
  };
  const int64_t tokens = input_named(ports.token_ids).size(1).value();
  const bool fixed_past =
      std::ranges::all_of(input_named(ports.past[0]).shape(), &graph::Size::is_constant);
  if (fixed_past && ports.position_ids.empty()) {
    fail<UnsupportedError>(
        "can't tell how the decoder counts positions: export it with position_ids as an input");
  }
  const auto symbols_at = [&](int64_t length) {
    Ints symbols(graph.symbols().size(), length);
    const auto total = mask.empty() ? std::nullopt : input_named(mask).size(1).as_symbol();
    if (total) symbols[*total] = length + tokens;
    return symbols;
  };

  graph::Value positions;
  const auto counted = [&](graph::Graph& into, const graph::Size& size) {
    if (!positions) {
      const auto own = std::ranges::find_if(
          into.inputs(), [&](graph::Value input) { return is_position_input(input, ports); });
      positions = own != into.inputs().end()
                      ? graph::cast(*own, DType::kInt64)
                      : into.add_input(kPositionPort, {DType::kInt64, {1, tokens}});
    }
    const int64_t start = size.evaluate(symbols_at(past));
    const int64_t slope = size.evaluate(symbols_at(past + 1)) - start;
    const graph::Value first =
        graph::reshape(graph::slice(graph::slice(positions, 0, 0, 1), 1, 0, 1), {});
    return first * graph::Scalar(slope) + graph::Scalar(start - slope * past);
  };
  const auto rebuilder = [&](graph::Graph& into, const graph::Node& node,
                             std::span<const graph::Value> operands) -> graph::Value {
    const auto* fill = std::get_if<graph::Fill>(&node.attributes);
    if (fill && fill->value.integer() && !fill->value.integer()->is_constant()) {
      return graph::broadcast_to(
          graph::cast(counted(into, *fill->value.integer()), node.type.dtype), node.type.shape);
    }
    const auto* slicing = std::get_if<graph::Slicing>(&node.attributes);
    if (!slicing || std::ranges::all_of(slicing->starts, &graph::Size::is_constant)) return {};
    graph::Value x = operands[0];
    for (int axis = 0; axis < x.rank(); ++axis) {
      const graph::Size &start = slicing->starts[axis], &length = node.type.shape[axis];
      const int64_t step = slicing->steps[axis];
      x = start.is_constant()
              ? graph::slice(x, axis, start, length, step)
              : graph::take(
                    x, graph::iota(into, {length}, 0) * graph::Scalar(step) + counted(into, start),
                    axis);
    }
    return x;
  };
  const graph::Graph fixed = graph::specialize(graph::rebuild(graph, rebuilder), symbols_at(past));
  return graph::rebuild(fixed, [&](graph::Graph& into, const graph::Node& node,
                                   std::span<const graph::Value> operands) {
    std::vector<graph::Value> unmasked(operands.begin(), operands.end());
    for (graph::Value& operand : unmasked) {
      if (operand->op == Op::kInput && operand->name == mask)
        operand = graph::full_like(operand, 1);
    }
    return into.add(node.op, unmasked, node.attributes, node.type);
  });
}

int64_t longest_context(const graph::Graph& step, const DecoderPorts& ports, int64_t context) {
  NodeEvaluator evaluate;
  for (const graph::Value input : step.inputs()) {
    if (!is_position_input(input, ports)) continue;
    evaluate.bind(input, positions_from(context - 1, input));
  }
  // A lookup that leaves its table by n rows at the last position limits the context to n less.
  for (const graph::Value lookup : position_lookups(step, ports)) {
    const int64_t overshoot = std::ranges::max(evaluate(lookup->operands[1]).to_vector<int64_t>()) +
                              1 - table_rows(lookup);
    if (overshoot > 0 && overshoot < context)
      return longest_context(step, ports, context - overshoot);
  }
  return context;
}

}  // namespace sluice::npu
