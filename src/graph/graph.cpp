#include "graph/graph.h"

#include <fmt/ranges.h>

#include "graph/builder.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

Shape strides_or_row_major(Shape strides, const Shape& shape) {
  if (strides.empty()) return contiguous_strides(shape);
  if (strides.size() != shape.size()) {
    fail("strides {} don't fit the shape {}", to_string(strides), to_string(shape));
  }
  return strides;
}

}  // namespace

const Size& Value::size(int axis) const { return shape()[normalize_axis(axis, rank())]; }

Graph& Graph::operator=(Graph&& other) noexcept {
  storage_ = std::move(other.storage_);
  nodes_ = std::move(other.nodes_);
  inputs_ = std::move(other.inputs_);
  outputs_ = std::move(other.outputs_);
  symbols_ = std::move(other.symbols_);
  scope_ = std::move(other.scope_);
  for (const auto& node : storage_) node->graph = this;
  return *this;
}

Size Graph::add_symbol(std::string name, int64_t hint) {
  symbols_.push_back({std::move(name), hint});
  return Size::symbol(static_cast<int>(symbols_.size()) - 1);
}

Value Graph::add_input(std::string name, Type type, Shape strides) {
  Placement placement{static_cast<int>(inputs_.size()),
                      strides_or_row_major(std::move(strides), type.shape)};
  const Value input = add(Op::kInput, {}, std::move(placement), std::move(type));
  rename(input, std::move(name));
  return inputs_.emplace_back(input);
}

void Graph::add_output(Value value, std::string name, Shape strides,
                       std::optional<int> overwrites) {
  SLUICE_ASSERT(value && value->graph == this && value->op != Op::kCall);
  if (overwrites && inputs_.at(*overwrites).type() != value.type()) {
    fail("{} can't overwrite an input of {}", value.type(), inputs_[*overwrites].type());
  }
  outputs_.push_back({value, std::move(name),
                      strides_or_row_major(std::move(strides), value.shape()), overwrites});
}

Value Graph::add(Op op, std::vector<Value> operands, Attributes attributes, Type type) {
  auto node =
      std::make_unique<Node>(op, std::move(operands), std::move(attributes), std::move(type),
                             scope_, static_cast<int>(nodes_.size()), this);
  verify(*node);
  return nodes_.emplace_back(storage_.emplace_back(std::move(node)).get());
}

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.nodes().size());
  for (const Value node : graph.nodes()) {
    for (const Value operand : node->operands) ++uses[operand->id];
  }
  for (const Output& output : graph.outputs()) ++uses[output.value->id];
  return uses;
}

std::vector<std::vector<Value>> find_users(const Graph& graph) {
  std::vector<std::vector<Value>> users(graph.nodes().size());
  for (const Value node : graph.nodes()) {
    for (const Value operand : node->operands) {
      std::vector<Value>& list = users[operand->id];
      if (list.empty() || list.back() != node) list.push_back(node);
    }
  }
  return users;
}

Ints bind_symbols(const Graph& graph, std::span<const Ints> input_shapes) {
  const std::vector<Value>& inputs = graph.inputs();
  if (input_shapes.size() != inputs.size()) {
    fail("the graph takes {} inputs, not {}", inputs.size(), input_shapes.size());
  }
  constexpr int64_t kUnbound = -1;
  Ints values(graph.symbols().size(), kUnbound);
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t axis = 0; axis < std::min(inputs[i].shape().size(), input_shapes[i].size());
         ++axis) {
      const auto symbol = inputs[i].shape()[axis].as_symbol();
      if (symbol && values[*symbol] == kUnbound) values[*symbol] = input_shapes[i][axis];
    }
  }
  const auto bound = [&](int s) { return values[s] == kUnbound ? Size::symbol(s) : values[s]; };
  for (size_t i = 0; i < inputs.size(); ++i) {
    Shape wanted = inputs[i].shape();
    for (Size& size : wanted) size = size.substitute(bound);
    if (wanted != to_shape(input_shapes[i])) {
      fail("input '{}' must have the shape {}, not [{}]", inputs[i]->name, to_string(wanted),
           fmt::join(input_shapes[i], ", "));
    }
  }
  for (size_t s = 0; s < values.size(); ++s) {
    if (values[s] == kUnbound) fail("no input gives the size '{}'", graph.symbols()[s].name);
  }
  return values;
}

}  // namespace sluice::graph
