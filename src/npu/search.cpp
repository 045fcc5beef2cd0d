#include "npu/search.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>
#include <random>

#include "support/error.h"
#include "support/log.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

constexpr double kEntriesPerSecond = 40'000;
constexpr int64_t kEntriesForSettings = 80'000;
constexpr double kLeastGain = 0.998;   // A smaller one is not worth a longer queue.
constexpr int kTrialsPerFamily = 120;  // Past this, a small model has nothing left to find.

// No plan beats the time that the products take, or the weights and caches.
bool has_room_to_gain(const BackEnd& back_end, const Plan& plan) {
  double te = 0, bytes = 0;
  for (const Layer& layer : back_end.ir.layers) {
    const cmdq::Layer demand = back_end.ir.demand_of(layer);
    bytes += demand.bytes_at({back_end.position, back_end.ir.tokens});
    te += demand.macs / cmdq::peak_macs_per_cycle(demand.qbits_weight, demand.qbits_activation,
                                                  back_end.costs.hardware());
  }
  return plan.schedule.cycles >
         1.03 * std::max(te, bytes / cmdq::dram_bytes_per_cycle(back_end.costs.hardware()));
}

// Of activations, beyond one pass over the model's inputs and outputs.
int64_t excess_traffic(const Ir& ir, const Plan& plan) {
  int64_t bytes = 0;
  for (const cmdq::Entry& entry : plan.allocation.entries) {
    const auto* transfer = std::get_if<cmdq::Transfer>(&entry.command);
    if (transfer && transfer->role == cmdq::Role::kActivation)
      bytes += cmdq::bytes_of(transfer->dram.type, transfer->shape.product());
  }
  for (const std::vector<IrPort>* ports : {&ir.inputs, &ir.outputs})
    for (const IrPort& port : *ports) bytes -= ir.tensors[port.tensor].bytes();
  return std::max<int64_t>(bytes, 0);
}

// Layers that look alike, as in the repeated blocks of a network, are tuned together.
std::vector<std::vector<int>> find_families(const Ir& ir) {
  std::map<std::pair<std::string, Ints>, std::vector<int>> by_look;
  for (int index = 0; index < std::ssize(ir.layers); ++index) {
    const Layer& layer = ir.layers[index];
    Ints sizes{ir.tensors[layer.output].rows, ir.tensors[layer.output].cols};
    for (const Ref& input : layer.inputs) sizes.push_back(ir.tensors[input.tensor].bytes());
    by_look[{layer.op_type, sizes}].push_back(index);
  }
  std::vector<std::vector<int>> families;
  families.reserve(by_look.size());
  for (auto& [look, layers] : by_look) families.push_back(std::move(layers));
  return families;
}

class Climb {
 public:
  Climb(const BackEnd& back_end, Strategy start, uint64_t seed)
      : back_end_(back_end),
        families_(find_families(back_end.ir)),
        random_(seed),
        best_(std::move(start)) {
    best_.layers.resize(back_end.ir.layers.size());
    consider(best_);
  }

  const Strategy& best() const { return best_; }
  int64_t entries_planned() const { return entries_planned_; }
  int64_t most_trials() const { return kTrialsPerFamily * std::ssize(families_); }

  void step() {
    Strategy trial = best_;
    if (below(8) == 0) {
      double& share =
          *std::array{&trial.prefetch, &trial.cooling, &trial.fusion, &trial.lead}[below(4)];
      share = std::clamp(share * std::array{0.5, 0.75, 1.33, 2.}[below(4)], 1. / 64, 0.8);
    } else {
      const std::vector<int>& family = families_[pick_family()];
      const LayerTuning tuning = changed(trial.layers[family[0]], back_end_.ir.layers[family[0]]);
      for (const int layer : family) trial.layers[layer] = tuning;
    }
    if (trial == best_ || std::ranges::count(rejected_, trial) > 0) return;
    try {
      consider(trial);
    } catch (const InputError& misfit) {
      log::debug("-O2: {}", misfit.what());
      rejected_.push_back(trial);
    }
  }

 private:
  // The standard distributions differ between libraries; the engine does not.
  size_t below(size_t limit) { return random_() % limit; }

  size_t pick_family() {
    const auto point = static_cast<int64_t>(below(summed_weights_.back()));
    return std::ranges::upper_bound(summed_weights_, point) - summed_weights_.begin();
  }

  LayerTuning changed(LayerTuning tuning, const Layer& layer) {
    const auto nudge = [&](int& steps) {
      steps = std::clamp(steps + std::array{-2, -1, 1, 2}[below(4)], -6, 6);
    };
    const bool is_product = layer.kind == Layer::Kind::kGemm || layer.kind == Layer::Kind::kConv ||
                            layer.kind == Layer::Kind::kMatMul;
    const bool has_cols =
        layer.kind == Layer::Kind::kWindow || layer.kind == Layer::Kind::kAttention;
    switch (below(is_product ? 6 : has_cols ? 3 : 2)) {
      case 0: tuning.other_fusion ^= true; break;
      case 1: nudge(tuning.rows); break;
      case 2: nudge(tuning.cols); break;
      case 3: nudge(tuning.depth); break;
      case 4: tuning.other_loop_order ^= true; break;
      default: nudge(tuning.rows); nudge(tuning.cols);
    }
    return tuning;
  }

  void consider(const Strategy& trial) {
    const Plan plan = back_end_.plan(trial);
    entries_planned_ += std::ssize(plan.allocation.entries);
    if (!summed_weights_.empty() && plan.schedule.cycles >= least_cycles_) {
      rejected_.push_back(trial);
      return;
    }
    log::debug(
        "-O2: {} cycles in {} entries, with prefetch {:.2f}, cooling {:.2f} and fusion {:.2f}",
        plan.schedule.cycles, plan.allocation.entries.size(), trial.prefetch, trial.cooling,
        trial.fusion);
    best_ = trial;
    least_cycles_ = plan.schedule.cycles;
    rejected_.clear();
    weigh_families(plan);
  }

  // Changes go mostly to the layers that keep engines busy for the longest.
  void weigh_families(const Plan& plan) {
    Ints busy(back_end_.ir.layers.size());
    for (size_t id = 0; id < plan.schedule.slots.size(); ++id) {
      const cmdq::Entry& entry = plan.allocation.entries[id];
      const Schedule::Slot& slot = plan.schedule.slots[id];
      busy[entry.layer] +=
          (slot.end - slot.start) / back_end_.costs.units(cmdq::engine_of(entry.opcode));
    }
    summed_weights_.clear();
    int64_t total = 0;
    for (const std::vector<int>& family : families_) {
      for (const int layer : family) total += busy[layer];
      summed_weights_.push_back(total += 1 + least_cycles_ / 2 / std::ssize(families_));
    }
  }

  const BackEnd& back_end_;
  std::vector<std::vector<int>> families_;
  std::mt19937_64 random_;
  Strategy best_;
  int64_t least_cycles_ = 0, entries_planned_ = 0;
  std::vector<Strategy> rejected_;  // Since the last gain.
  Ints summed_weights_;             // By family.
};

}  // namespace

Plan choose_strategy(const BackEnd& back_end, Strategy& strategy) {
  const std::vector<Layer>& layers = back_end.ir.layers;
  const bool has_windows = std::ranges::count(layers, Layer::Kind::kWindow, &Layer::kind) > 0;
  const bool has_depthwise = std::ranges::count(layers, "DEPTHWISE_CONV", &Layer::op_type) > 0;
  // Traffic that hides behind arithmetic still takes energy, so it counts for something.
  const double dram_rate = cmdq::dram_bytes_per_cycle(back_end.costs.hardware());
  const auto cost_of = [&](const Plan& plan) {
    return plan.schedule.cycles + excess_traffic(back_end.ir, plan) / dram_rate / 2;
  };
  Plan best = back_end.plan(strategy);
  int64_t entries_planned = std::ssize(best.allocation.entries);
  const auto consider = [&](auto Strategy::* setting, auto value) {
    Strategy trial = strategy;
    trial.*setting = value;
    entries_planned += std::ssize(best.allocation.entries);
    try {
      Plan plan = back_end.plan(trial);
      log::debug("-O1: {} cycles, against {}", plan.schedule.cycles, best.schedule.cycles);
      if (cost_of(plan) < kLeastGain * cost_of(best))
        std::tie(best, strategy) = std::pair(std::move(plan), trial);
    } catch (const InputError& misfit) {
      log::debug("-O1: {}", misfit.what());
    }
  };
  const auto attempt = [&](auto Strategy::* setting, auto value) {
    if (entries_planned + std::ssize(best.allocation.entries) <= kEntriesForSettings &&
        has_room_to_gain(back_end, best))
      consider(setting, value);
  };
  // Running ahead may be what crowds SPM, however large the model is.
  const bool is_crowded = cost_of(best) > 1.03 * best.schedule.cycles;
  if (is_crowded) consider(&Strategy::lead, 0.);
  if (has_depthwise) attempt(&Strategy::te_depthwise, 0.5);
  if (has_windows) attempt(&Strategy::window_grain, -1);
  attempt(&Strategy::prefetch, 0.3);
  attempt(&Strategy::fusion, 0.125);
  attempt(&Strategy::prefetch, 0.8);
  attempt(&Strategy::lead, is_crowded ? 0.4 : 0.);
  if (strategy.te_depthwise > 0) attempt(&Strategy::te_depthwise, 0.7);
  attempt(&Strategy::cooling, 0.4);
  return best;
}

Strategy search_strategy(const BackEnd& back_end, const Strategy& start, uint64_t seed,
                         double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  Climb climb(back_end, start, seed);
  Progress progress("searching for a faster queue", 1);
  for (int64_t trial = 0; trial < climb.most_trials(); ++trial) {
    const double spent = climb.entries_planned() / (seconds * kEntriesPerSecond);
    if (spent >= 1) break;
    progress.reach(std::max(spent, 1. * trial / climb.most_trials()));
    if (Clock::now() >= deadline) {
      log::warn("-O2 ran out of time after {} trials, so another run may give another queue",
                trial);
      break;
    }
    climb.step();
  }
  return climb.best();
}

}  // namespace sluice::npu
