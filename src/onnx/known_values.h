#pragma once

#include <unordered_map>

#include "onnx/host_calls.h"

namespace sluice::onnx {

// ONNX computes shapes with ordinary ops. This follows a growing graph, and knows the elements of
// each small tensor that depends only on constants and sizes.
class KnownValues {
 public:
  KnownValues(graph::Graph& graph, HostCalls& host) : graph_(graph), host_(host) {}

  // Whether it depends on no input and no symbol.
  bool is_fixed(graph::Value value);
  // Whether it depends on an input's or a host op's elements.
  bool depends_on_data(graph::Value value);
  // The elements, however many. ValuesNeeded if they depend on inputs; an InputError if on symbols.
  Tensor tensor(graph::Value value);
  // The elements of an integer tensor, which may depend on symbols. With `asks_host`, those that
  // depend on data become new symbols if that is allowed.
  graph::Shape sizes(graph::Value value, bool asks_host = true);
  // A constant in place of `value` if that is known, uniform if it can be; else `value`.
  graph::Value folded(graph::Value value);

  // Comparisons go by the symbols' hints, and record what they assumed.
  bool less(const graph::Size& a, const graph::Size& b);
  bool equal(const graph::Size& a, const graph::Size& b) { return !less(a, b) && !less(b, a); }
  graph::Size clamp(const graph::Size& x, const graph::Size& low, const graph::Size& high);
  int64_t hint(const graph::Size& size) const;
  // What was assumed: none of these is negative.
  const std::vector<graph::Size>& conditions() const { return conditions_; }

 private:
  bool is_known(graph::Value value) const;
  // What `value` is computed from but is not known, by id, so that operands come first.
  std::map<int, graph::Value> unknown_sources(graph::Value value, bool through_symbols) const;
  bool is_steered(graph::Value value) const;
  void resolve(graph::Value value, int depth);
  void require_valid(const graph::Node& node);
  void catch_up();
  void learn(const graph::Node& node);
  std::optional<graph::Shape> symbolic_result(const graph::Node& node);
  std::optional<graph::Size> symbolic_element(graph::Op op, std::span<const graph::Size> operands);
  graph::Shape moved_elements(const graph::Node& node);
  graph::Shape elements(graph::Value value) const;

  graph::Graph& graph_;
  HostCalls& host_;
  size_t nodes_seen_ = 0;
  std::vector<bool> is_fixed_;  // By node id.
  // By node id. A node is in one of these at most.
  std::unordered_map<int, Tensor> tensors_;
  std::unordered_map<int, graph::Shape> symbolic_;
  std::vector<graph::Size> conditions_;
};

}  // namespace sluice::onnx
