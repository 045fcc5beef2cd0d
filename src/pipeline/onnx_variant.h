#pragma once

#include <deque>

#include "onnx/stages.h"
#include "pipeline/onnx_devices.h"
#include "sluice/onnx.h"

namespace sluice::onnx {

// What random ops start from in one run of a model.
struct RandomState {
  uint64_t entropy = 0;  // For those that name no seed.
  uint64_t run = 0;
};

// A model for some values of the inputs that steer it, and a family of sizes.
class Variant {
 public:
  Variant() = default;
  Variant(GeneralGraph general, NamedTensors constants);

  using Shapes = std::map<std::string, graph::Ints>;
  // Whether it is right for these shapes, as far as the `observed` sizes tell. `values` has at
  // least the inputs that it takes for constants.
  bool serves(const Shapes& shapes, const NamedTensors& values,
              const ObservedSizes& observed) const;

  // The outputs; or nothing, if a size turns up that it does not serve. Adds to `observed`.
  std::optional<std::vector<Tensor>> run(const Engine& engine, const NamedTensors& inputs,
                                         RandomState random, ObservedSizes& observed) const;

  NamedTensors constants;
  std::vector<std::pair<std::string, graph::Shape>> inputs;  // The others.
  Staged staged;
  mutable std::deque<Stage> stages;  // One for each step.
  graph::Graph whole;                // Empty if it came compiled.

 private:
  class Run;
  // With 0 for the sizes that depend on data.
  std::optional<graph::Ints> bind(const Shapes& shapes) const;
};

Variant::Shapes shapes_of(const NamedTensors& tensors);

}  // namespace sluice::onnx
