#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "cmdq/reports/profile.h"
#include "cmdq/simulator/cost.h"

namespace sluice::npu {

// What the compiler expects commands to cost: the hardware's prices, times whatever an earlier
// trace says that they were off by.
class CostModel {
 public:
  explicit CostModel(cmdq::Hardware hardware) : hardware_(std::move(hardware)) {}

  // Compares a trace, of one or more runs of a queue, with what the compiler expects of one run.
  // False if they have no layer in common.
  bool learn(std::span<const cmdq::TraceEvent> measured,
             std::span<const cmdq::TraceEvent> expected);

  const cmdq::Hardware& hardware() const { return hardware_; }
  // Measured over expected cycles. A layer that the trace lacks gets its engine's average.
  double correction(const std::string& layer, cmdq::Engine engine) const;
  int64_t units(cmdq::Engine engine) const;  // How many commands the engine runs at once.

 private:
  cmdq::Hardware hardware_;
  std::map<std::string, std::map<cmdq::Engine, double>> by_layer_;
  std::map<cmdq::Engine, double> by_engine_;
};

}  // namespace sluice::npu
