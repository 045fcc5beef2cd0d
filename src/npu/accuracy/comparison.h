#pragma once

#include <string>
#include <vector>

#include "cmdq/simulator/machine.h"
#include "npu/compiler.h"
#include "npu/quantize/samples.h"

// How far a compiled program lies from its model in float32. Both run on the simulator.
namespace sluice::npu {

// Over all the samples.
class Deviation {
 public:
  void add(const Tensor& expected, const Tensor& actual);

  double cosine() const;
  double relative_error() const;  // Root-mean-square, over that of the expected values.
  double largest_error() const { return largest_; }

 private:
  double expected_ = 0, actual_ = 0, both_ = 0, error_ = 0, largest_ = 0;
};

struct Comparison {
  struct Row {
    cmdq::Port port;
    std::optional<cmdq::Layer> layer;  // None for an output of the model.
    Deviation deviation;               // With all that earlier layers have added.
  };

  std::vector<Row> layers, outputs;
};

// The inputs of the main queue for each run that the samples make. A decoder's tokens repeat, or
// are cut, to fill one prefill.
std::vector<cmdq::NamedTensors> inputs_by_run(const Workload& workload, const Samples& samples);

// Every layer in float32, one after another.
Compilation compile_exactly(const Workload& workload, cmdq::Hardware hardware, bool probes = false);

// `program` was compiled from the workload. Without a probe, only its outputs are compared.
Comparison compare(cmdq::Program program, const Workload& workload, const Samples& samples);

}  // namespace sluice::npu
