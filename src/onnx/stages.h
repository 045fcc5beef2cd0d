#pragma once

#include "onnx/importer.h"

// A graph with host ops in it, as steps that take turns between a device and the host.
namespace sluice::onnx {

// Tensors pass from step to step in numbered slots. The first ones hold the graph's inputs.
using Slots = std::vector<int>;

struct HostCall {
  std::string op, node;
  graph::Shape numbers;
  Slots operands, results;           // -1 for a result that nothing uses.
  std::vector<graph::Type> stacked;  // Of a loop_end: the types of all its results, where used.
  std::vector<DataSize> sizes;
  int partner = 0;  // The step at the other end of a loop.
};

// A stage, which is compiled, and then a host op. The last step has none.
struct Step {
  graph::Shape conditions;  // None may be negative when the step begins.
  Slots inputs, outputs;    // Of the stage. With no outputs there is none.
  HostCall call;
};

struct Staged {
  std::vector<Step> steps;
  int slot_count = 0;
  int symbol_count = 0;
};

// The last stage gives the graph's outputs. Stages have all its symbols.
std::pair<Staged, std::vector<graph::Graph>> split_into_stages(const GeneralGraph& general);

}  // namespace sluice::onnx
