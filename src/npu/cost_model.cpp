#include "npu/cost_model.h"

#include <algorithm>

namespace sluice::npu {
namespace {

using BusyCycles = std::map<std::pair<std::string, cmdq::Engine>, double>;

// For one run. Transfers that overlap share DRAM, so each is charged its share of that time.
BusyCycles busy_cycles(std::span<const cmdq::TraceEvent> events) {
  const auto is_transfer = [](const cmdq::TraceEvent& event) {
    return cmdq::engine_of(event.opcode) == cmdq::Engine::kDma;
  };
  std::map<int64_t, double> shared_clock;  // At first: how the number in flight changes.
  for (const cmdq::TraceEvent& event : events) {
    if (!is_transfer(event)) continue;
    ++shared_clock[event.start];
    --shared_clock[event.end];
  }
  double in_flight = 0, elapsed = 0;
  int64_t before = 0;
  for (auto& [cycle, value] : shared_clock) {
    if (in_flight > 0) elapsed += (cycle - before) / in_flight;
    in_flight += std::exchange(value, elapsed);
    before = cycle;
  }

  BusyCycles busy;
  const auto is_first = [&](const cmdq::TraceEvent& event) {
    return event.entry == events[0].entry;
  };
  const bool has_ids = !events.empty() && events[0].entry >= 0;
  const double runs = has_ids ? std::ranges::count_if(events, is_first) : 1;
  for (const cmdq::TraceEvent& event : events) {
    const double cycles = is_transfer(event) ? shared_clock[event.end] - shared_clock[event.start]
                                             : event.end - event.start;
    busy[{event.layer, cmdq::engine_of(event.opcode)}] += cycles / runs;
  }
  return busy;
}

}  // namespace

bool CostModel::learn(std::span<const cmdq::TraceEvent> measured,
                      std::span<const cmdq::TraceEvent> expected) {
  const auto ratio = [](double a, double b) { return std::clamp(a / b, 1. / 64, 64.); };
  const BusyCycles seen = busy_cycles(measured);
  std::map<cmdq::Engine, std::pair<double, double>> totals;
  for (const auto& [key, cycles] : busy_cycles(expected)) {
    if (cycles <= 0 || !seen.contains(key)) continue;
    by_layer_[key.first][key.second] = ratio(seen.at(key), cycles);
    totals[key.second].first += seen.at(key);
    totals[key.second].second += cycles;
  }
  for (const auto& [engine, total] : totals) by_engine_[engine] = ratio(total.first, total.second);
  return !totals.empty();
}

double CostModel::correction(const std::string& layer, cmdq::Engine engine) const {
  const auto own = by_layer_.find(layer);
  if (own != by_layer_.end() && own->second.contains(engine)) return own->second.at(engine);
  return by_engine_.contains(engine) ? by_engine_.at(engine) : 1;
}

int64_t CostModel::units(cmdq::Engine engine) const {
  switch (engine) {
    case cmdq::Engine::kTensor: return hardware_.num_te;
    case cmdq::Engine::kVector: return hardware_.num_ve;
    case cmdq::Engine::kDma: return hardware_.transfers_in_flight();
    default: return 1;
  }
}

}  // namespace sluice::npu
