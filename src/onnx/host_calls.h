#pragma once

#include <map>
#include <set>

#include "graph/graph.h"

namespace sluice::onnx {

// How much of a model may be left to the ops of host_ops.h.
enum class HostWork : uint8_t {
  kNone,         // Loops are unrolled, and what decides a size must be a constant.
  kWhereNeeded,  // For one graph to serve every input.
  kWhereFaster,  // Also sorting and long loops: for a device that shares the host's memory.
};

// Values of sizes that depend on data, by DataSize::key.
using ObservedSizes = std::map<std::string, int64_t>;

// A size that a host op finds at run time.
struct DataSize {
  std::string key;  // The same in every import of a model.
  int symbol = 0;
  graph::Size assumed;  // What the graph takes it for: its symbol, or else this must be checked.
  int call = 0;         // The Callee::id of the op.
};

// What one attempt at importing does with host ops.
struct HostPolicy {
  HostWork work = HostWork::kNone;
  bool has_cpu_calls = false;       // See graph/cpu_calls.h.
  bool keeps_codes_packed = false;  // Then kernels unpack MatMulNBits' weights as they read them.
  ObservedSizes observed;           // The symbols' hints. Other sizes are guessed.
  std::map<int, graph::Size> aliases;  // By symbol, in terms of earlier ones.
  bool fixes_sizes = false;            // At their hints.
  std::set<std::string> open_values;   // Inputs that steer the model, but are not to be constants.
  std::set<std::string> unrolled;      // Names of loops.
};

// Adds host ops to a graph, as Call nodes, and the symbols that they bind.
class HostCalls {
 public:
  HostCalls(graph::Graph& graph, HostPolicy policy) : policy(std::move(policy)), graph_(graph) {}

  bool allowed() const { return policy.work != HostWork::kNone; }
  int count() const { return count_; }

  // One more size that the next call gives. An InputError inside a loop.
  graph::Size new_size(int64_t guess);
  std::vector<graph::Value> call(std::string_view op, std::vector<graph::Value> operands,
                                 graph::Shape numbers, const std::vector<graph::Type>& results);

  const HostPolicy policy;
  std::string node;  // That is being translated.
  std::vector<DataSize> sizes;
  std::vector<std::string> open_loops;  // Whose bodies are being translated, the innermost last.

 private:
  graph::Graph& graph_;
  int count_ = 0;
  std::map<std::string, int> sizes_by_node_;
};

}  // namespace sluice::onnx
