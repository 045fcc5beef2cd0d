#pragma once

#include <unordered_map>

#include "onnx/known_values.h"
#include "onnx/model.h"

namespace sluice::onnx {

// What an ONNX name stands for: a tensor, a sequence of tensors, or nothing.
struct Item {
  Item(graph::Value tensor = {}, int bits = 0) : tensor(tensor), bits(bits) {}
  explicit Item(std::vector<graph::Value> sequence) : sequence(std::move(sequence)) {}

  graph::Value tensor;
  int bits = 0;  // As in ElementType.
  std::optional<std::vector<graph::Value>> sequence;
};

// The names of one body while it is translated.
struct Scope {
  Scope* outer = nullptr;  // Around a subgraph. A function sees nothing outside itself.
  const Body* body = nullptr;
  int opset = 0;
  int depth = 0;
  std::string prefix;                       // Of its nodes' names.
  const AttributeMap* arguments = nullptr;  // Of the function that it is in.
  std::unordered_map<std::string, Item> items;
};

// Adds the nodes of ONNX bodies to one graph. Functions are inlined.
class Translator {
 public:
  Translator(const Model& model, graph::Graph& graph, HostPolicy policy = {})
      : graph(graph), host(graph, std::move(policy)), known(graph, host), model_(model) {}

  // Gives the outputs of `scope.body`, whose inputs are in `scope.items`.
  std::vector<Item> translate(Scope& scope);
  void translate_node(const NodeDef& node, Scope& scope);
  // Counts toward the limit on nodes, which is how unrolling ends.
  void spend(int64_t steps);

  graph::Graph& graph;
  HostCalls host;
  KnownValues known;
  // Host ops by name, operands and numbers. One that is met again gives the same sizes.
  std::map<std::string, std::vector<graph::Value>> host_results;
  // The inputs of the node that failed, if one has.
  std::optional<std::vector<Item>> inputs_at_fault;

 private:
  std::vector<Item> apply(const NodeDef& node, const std::vector<Item>& inputs, Scope& scope);
  Item look_up(const std::string& name, Scope& scope);

  const Model& model_;
  int64_t steps_ = 0;
};

}  // namespace sluice::onnx
