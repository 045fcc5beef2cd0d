#include "graph/transform.h"

#include <unordered_set>

#include "graph/copier.h"
#include "graph/hash.h"

namespace sluice::graph {
namespace {

// Evaluates the sizes in whatever it is applied to.
struct SymbolBinder {
  std::span<const int64_t> symbols;

  void operator()(Shape& shape) const { shape = to_shape(evaluate(shape, symbols)); }
  void operator()(Scalar& scalar) const {
    if (scalar.integer()) scalar = scalar.integer()->evaluate(symbols);
  }
  void operator()(Output& output) const { (*this)(output.strides); }
  void operator()(Placement& placement) const { (*this)(placement.strides); }
  void operator()(Fill& fill) const { (*this)(fill.value); }
  void operator()(Slicing& slicing) const { (*this)(slicing.starts); }
  void operator()(Padding& padding) const {
    (*this)(padding.before);
    (*this)(padding.value);
  }
  void operator()(Callee& callee) const {
    (*this)(callee.sizes);
    for (Shape& strides : callee.operand_strides) (*this)(strides);
  }
  void operator()(auto& /*holds no sizes*/) const {}
};

bool has_effects(const Node& node) {
  const auto* callee = std::get_if<Callee>(&node.attributes);
  return callee && callee->has_effects;
}

// Tells apart the attributes that many nodes without other differences tend to have.
size_t hash_attributes(const Node& node) {
  if (const auto* fill = std::get_if<Fill>(&node.attributes)) {
    const Scalar& value = fill->value;
    return value.real() ? std::hash<double>()(*value.real()) : value.integer()->hash();
  }
  if (const auto* literal = std::get_if<Literal>(&node.attributes)) {
    const Tensor& tensor = literal->tensor;
    if (tensor.nbytes() > Literal::kMostBytesCompared)
      return std::hash<const void*>()(tensor.data());
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(tensor.data()), tensor.nbytes()});
  }
  size_t hash = 0;
  if (const auto* slicing = std::get_if<Slicing>(&node.attributes)) {
    for (const Size& start : slicing->starts) hash = hash_of(hash, start.hash());
  }
  return hash;
}

struct SameComputation {
  size_t operator()(const Node* node) const {
    size_t hash = hash_of(hash_attributes(*node), node->op);
    for (const Value operand : node->operands) hash = hash_of(hash, operand->id);
    for (const Size& size : node->type.shape) hash = hash_of(hash, size.hash());
    return hash;
  }
  bool operator()(const Node* a, const Node* b) const {
    return a->op == b->op && a->operands == b->operands && a->type == b->type &&
           a->attributes == b->attributes;
  }
};

}  // namespace

Graph rebuild(const Graph& graph, const Rebuilder& rebuilder) {
  Copier copier(graph);
  copier.copy_symbols();
  for (const Value node : graph.nodes()) copier.copy(*node, rebuilder);
  return copier.finish();
}

Graph with_constant_inputs(const Graph& graph, const std::map<std::string, Tensor>& values) {
  Copier copier(graph);
  copier.copy_symbols();
  for (const Value original : graph.nodes()) {
    Node node = *original;
    if (node.op == Op::kInput && values.contains(node.name)) {
      node.op = Op::kConstant;
      node.attributes = Literal{values.at(node.name)};
    }
    copier.copy(node);
  }
  return copier.finish();
}

Graph specialize(const Graph& graph, std::span<const int64_t> symbols) {
  const SymbolBinder bind{symbols};
  Copier copier(graph);
  for (const Value original : graph.nodes()) {
    Node node = *original;
    bind(node.type.shape);
    std::visit(bind, node.attributes);
    copier.copy(node);
  }
  return copier.finish(bind);
}

Graph eliminate_dead_code(const Graph& graph) {
  const auto nodes = graph.nodes();
  std::vector<bool> live(nodes.size());
  for (const Output& output : graph.outputs()) live[output.value->id] = true;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if ((*node)->op == Op::kInput || has_effects(**node)) live[(*node)->id] = true;
    if (!live[(*node)->id]) continue;
    for (const Value operand : (*node)->operands) live[operand->id] = true;
  }
  Copier copier(graph);
  copier.copy_symbols();
  for (const Value node : nodes) {
    if (live[node->id]) copier.copy(*node);
  }
  return copier.finish();
}

Graph eliminate_common_subexpressions(const Graph& graph) {
  std::unordered_set<const Node*, SameComputation, SameComputation> seen;
  return rebuild(graph, [&](Graph& into, const Node& node, std::span<const Value> operands) {
    if (has_effects(node)) return Value();
    Node wanted{node.op, {operands.begin(), operands.end()}, node.attributes, node.type};
    if (const auto found = seen.find(&wanted); found != seen.end()) return Value(*found);
    const Value added = into.add(node.op, std::move(wanted.operands), std::move(wanted.attributes),
                                 std::move(wanted.type));
    seen.insert(&*added);
    return added;
  });
}

}  // namespace sluice::graph
