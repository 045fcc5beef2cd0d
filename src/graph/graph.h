#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/attributes.h"
#include "graph/op.h"

// The tensor-level IR, where both front ends end and both back ends start. A graph only grows:
// a pass builds a new one (see transform.h).
namespace sluice::graph {

class Graph;
struct Node;

struct Type {
  DType dtype = DType::kFloat32;
  Shape shape;
  bool operator==(const Type&) const = default;
};

// Such as "float32[s0, 3]".
std::string format_as(const Type& type);

// A node, seen as the tensor that it gives. Valid while its graph lives; null by default.
class Value {
 public:
  Value(const Node* node = nullptr) : node_(node) {}

  const Node* operator->() const { return node_; }
  const Node& operator*() const { return *node_; }
  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Value&) const = default;

  Graph& graph() const;
  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  // A negative axis counts from the end.
  const Size& size(int axis) const;

 private:
  const Node* node_;
};

struct Node {
  Op op;
  std::vector<Value> operands;
  Attributes attributes;
  Type type;
  std::string name;  // Of the layer or tensor that it came from. Any text; may be empty or repeat.
  int id = 0;        // Its position in Graph::nodes(), so that a vector can be a map from nodes.
  Graph* graph = nullptr;

  template <class T>
  const T& get() const {
    return std::get<T>(attributes);
  }
};

inline Graph& Value::graph() const { return *node_->graph; }
inline const Type& Value::type() const { return node_->type; }

struct Symbol {
  std::string name;
  int64_t hint = 0;  // A typical value, for tuning only; 0 if none is known.
};

// Each output is a fresh tensor, even if its value is an input or another output.
struct Output {
  Value value;
  std::string name;
  Shape strides;  // In elements, one for each axis. No two elements overlap.
  // If set, the value is not returned but stored in this input, as if after all else has run.
  std::optional<int> overwrites;
};

class Graph {
 public:
  Graph() = default;
  Graph(Graph&& other) noexcept { *this = std::move(other); }
  Graph& operator=(Graph&& other) noexcept;

  Size add_symbol(std::string name, int64_t hint = 0);
  // Empty strides mean row-major, here and in add_output.
  Value add_input(std::string name, Type type, Shape strides = {});
  void add_output(Value value, std::string name = {}, Shape strides = {},
                  std::optional<int> overwrites = {});
  // Checks the node, and throws an InputError that starts with the op's name if it is not valid.
  // builder.h has handier ways, which work out the type.
  Value add(Op op, std::vector<Value> operands, Attributes attributes, Type type);

  // Names the nodes that are added from now on.
  void set_scope(std::string name) { scope_ = std::move(name); }
  void rename(Value value, std::string name) { storage_[value->id]->name = std::move(name); }

  // Operands come before their users. Adding a node invalidates the span, but no Value.
  std::span<const Value> nodes() const { return nodes_; }
  const std::vector<Value>& inputs() const { return inputs_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Symbol>& symbols() const { return symbols_; }

 private:
  std::vector<std::unique_ptr<Node>> storage_;
  std::vector<Value> nodes_;
  std::vector<Value> inputs_;
  std::vector<Output> outputs_;
  std::vector<Symbol> symbols_;
  std::string scope_;
};

// By node id: how many operands and outputs name the node.
std::vector<int> count_uses(const Graph& graph);
// By node id: the nodes that have it as an operand, in order, each once.
std::vector<std::vector<Value>> find_users(const Graph& graph);

// The symbols' values, given the inputs' shapes. An InputError names an input that does not fit.
Ints bind_symbols(const Graph& graph, std::span<const Ints> input_shapes);

// An InputError unless the node obeys its row of the op table.
void verify(const Node& node);
// An InternalError unless every node is valid and uses only earlier nodes of this graph.
void verify(const Graph& graph);

// One line for each node, such as "%2 = add(%0, %1) : float32[s0, 3]  # name".
std::string to_string(const Graph& graph);
std::string to_string(const Node& node);

}  // namespace sluice::graph
