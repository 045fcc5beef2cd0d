#pragma once

#include "onnx/translator.h"

namespace sluice::onnx {

// One ONNX node, as its converter sees it. Whatever is missing or malformed is an InputError.
class Call {
 public:
  Call(Translator& translator, Scope& scope, const NodeDef& node, const AttributeMap& attributes,
       const std::vector<Item>& inputs);

  graph::Graph& graph() const { return translator_.graph; }
  KnownValues& known() const { return translator_.known; }
  HostCalls& host() const { return translator_.host; }
  std::string name() const { return scope_.prefix + node_.name; }
  int opset() const { return scope_.opset; }

  // Inputs.
  const std::vector<Item>& items() const { return inputs_; }
  graph::Value operator[](int index) const;
  graph::Value optional(int index) const;  // Null if it is absent.
  graph::Value ranked(int index, int least_rank, int most_rank = kMaxRank) const;
  std::vector<graph::Value> tensors(int first = 0) const;  // At least one.
  const std::vector<graph::Value>& sequence(int index) const;

  // Inputs whose values are needed now.
  graph::Shape sizes(int index) const { return known().sizes((*this)[index]); }
  graph::Size size(int index) const;
  graph::Ints ints(int index) const;
  std::vector<double> doubles(int index) const;  // Empty if it is absent.
  double number(int index) const;

  // Attributes. One that has no fallback is required; an absent list is empty.
  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback); }
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  std::string text(std::string_view name) const;
  // The first choice is the default.
  std::string_view choice(std::string_view name,
                          std::initializer_list<std::string_view> choices) const;
  graph::Ints integers(std::string_view name) const;
  // Exactly `count` of them.
  graph::Ints integers(std::string_view name, size_t count, int64_t fallback) const;
  std::vector<double> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  const Weight& weight(std::string_view name) const;
  // The attribute "axis", made to lie in [0, rank).
  int axis(int rank, std::optional<int64_t> fallback = {}) const;
  // A list that old opsets hold in an attribute and newer ones in an input. Empty if absent.
  graph::Shape list(std::string_view name, int index) const;

  // Outputs.
  int output_count() const { return std::ssize(outputs_); }
  bool wants(int index) const { return index < output_count() && !node_.outputs[index].empty(); }
  void set(int index, Item item);
  std::vector<Item> outputs() && { return std::move(outputs_); }

  // The first output of another op, which is given this node's attributes or else `attributes`.
  graph::Value apply(std::string_view op, const std::vector<Item>& inputs) const {
    return apply(op, inputs, attributes_);
  }
  graph::Value apply(std::string_view op, const std::vector<Item>& inputs,
                     const AttributeMap& attributes) const;
  // An UnsupportedError if the node sets one of these attributes to other than 0, or has an input
  // or an output past these counts.
  void refuse_flags(std::initializer_list<std::string_view> names) const;
  void refuse_beyond(int inputs, int outputs) const;

  // The results of an op of host_ops.h, which are constants if the operands are. With a
  // `likely_count`, the op finds a count, and the results' types follow from that.
  using ResultTypes = std::function<std::vector<graph::Type>(const graph::Size& count)>;
  std::vector<graph::Value> on_host(std::string_view op, const std::vector<graph::Value>& operands,
                                    const graph::Shape& numbers, const ResultTypes& types,
                                    const std::optional<graph::Size>& likely_count = {}) const;

  // Translates the subgraph in the attribute `name` once more, and gives its outputs.
  std::vector<Item> run(std::string_view name, const std::vector<Item>& arguments);
  // Call it before adding nodes in proportion to a number that the file chooses.
  void unroll(int64_t steps) { translator_.spend(steps); }

 private:
  template <class T>
  const T& attribute(std::string_view name) const;
  template <class T>
  T single(std::string_view name, const std::optional<T>& fallback) const;

  Translator& translator_;
  Scope& scope_;
  const NodeDef& node_;
  const AttributeMap& attributes_;
  const std::vector<Item>& inputs_;
  std::vector<Item> outputs_;
};

}  // namespace sluice::onnx
