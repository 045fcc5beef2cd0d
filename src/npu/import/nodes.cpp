#include "npu/import/nodes.h"

#include <algorithm>

#include "graph/interpreter.h"
#include "npu/view.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

// The axis of the operand that becomes `axis` of the node, or -1.
int axis_in_operand(const graph::Node& node, graph::Value operand, int axis) {
  using enum graph::Op;
  if (node.op == kConv || node.op == kMaxPool || node.op == kAvgPool) return 1;
  if (axis < 0) return -1;
  if (node.op == kPermute) return node.get<graph::Axes>().axes[axis];
  if (node.op != kReshape) {
    const bool keeps_axes = graph::is_elementwise(node.op) || node.op == kConcat ||
                            node.op == kSlice || node.op == kTake;
    return keeps_axes && operand.rank() == std::ssize(node.type.shape) ? axis : -1;
  }
  const Ints from = graph::evaluate(operand.shape()), to = graph::evaluate(node.type.shape);
  const int64_t before = product(std::span(to).first(axis));
  for (int own = 0; own < operand.rank(); ++own)
    if (from[own] == to[axis] && product(std::span(from).first(own)) == before) return own;
  return -1;
}

}  // namespace

std::vector<int> channel_axes(const graph::Graph& graph) {
  std::vector<int> axes(graph.nodes().size(), -1);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    for (const graph::Value operand : (*node)->operands) {
      const int axis = axis_in_operand(**node, operand, axes[(*node)->id]);
      if (axis >= 0 && axis < operand.rank()) axes[operand->id] = axis;
    }
  }
  return axes;
}

std::vector<bool> constant_nodes(const graph::Graph& graph) {
  std::vector<bool> constant;
  const auto is_constant = [&](graph::Value operand) -> bool { return constant[operand->id]; };
  for (const graph::Value node : graph.nodes()) {
    constant.push_back(node->op != graph::Op::kInput &&
                       std::ranges::all_of(node->operands, is_constant));
  }
  return constant;
}

std::vector<std::string> statistic_keys(const graph::Graph& graph) {
  const std::vector<bool> constant = constant_nodes(graph);
  std::vector<std::string> keys(constant.size());
  std::unordered_map<std::string, int> seen;
  for (const graph::Value node : graph.nodes()) {
    if (constant[node->id]) continue;
    const bool borrows = node->op == graph::Op::kBroadcast || node->op == graph::Op::kTake;
    if (borrows && !constant[node->operands[0]->id]) {
      keys[node->id] = keys[node->operands[0]->id];
    } else {
      const std::string stem = fmt::format("{} {}", node->name, node->op);
      keys[node->id] = fmt::format("{} {}", stem, seen[stem]++);
    }
  }
  return keys;
}

Tensor NodeEvaluator::operator()(graph::Value root) {
  for (std::vector<graph::Value> stack{root}; !stack.empty();) {
    const graph::Value node = stack.back();
    if (known_.contains(node->id)) {
      stack.pop_back();
      continue;
    }
    if (node->op == graph::Op::kInput) {
      fail<UnsupportedError>("'{}' must not depend on the input '{}'", root->name, node->name);
    }
    std::vector<Tensor> operands;
    for (const graph::Value operand : node->operands) {
      const auto found = known_.find(operand->id);
      found == known_.end() ? stack.push_back(operand) : operands.push_back(found->second);
    }
    if (operands.size() == node->operands.size())
      known_[node->id] = graph::evaluate(*node, operands);
  }
  return known_.at(root->id);
}

}  // namespace sluice::npu
