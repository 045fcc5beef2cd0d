// Small errors add up. So each layer's harm is measured once, with all others exact, and that ranks
// the ways to widen. Runs of the real mixture then decide how many of them it takes.

#include "npu/accuracy/mixed_precision.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "npu/quantize/number_types.h"
#include "support/error.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

using Leaf = std::optional<int> Widths::*;

constexpr double kMacsToRank = 1e12;  // For all the measurements together, beyond one sample each.
constexpr size_t kMostSamples = 16, kMostRetries = 24;

struct Widening {
  std::string layer;
  Leaf leaf;
  int bits;
  double gain, cycles;
};

void set_leaf(QConfig& qconfig, const std::string& layer, Leaf leaf, int bits) {
  auto own = std::ranges::find(qconfig.overrides, layer, &QConfig::Override::layers);
  if (own == qconfig.overrides.end()) own = qconfig.overrides.insert(own, {layer});
  own->widths.*leaf = std::max(bits, (own->widths.*leaf).value_or(0));
}

class Search {
 public:
  Search(const Workload& workload, const cmdq::Hardware& hardware, const QConfig& base,
         const Samples& samples)
      : workload_(workload),
        hardware_(hardware),
        base_(base),
        runs_(inputs_by_run(workload, samples)) {
    hardware_.dma.dram_capacity_bytes = 0;
    runs_.resize(std::min(runs_.size(), kMostSamples));
    const Compilation exact = compile_exactly(workload, hardware);
    cmdq::Machine machine(exact.program);
    for (const cmdq::NamedTensors& inputs : runs_) expected_.push_back(machine.run(inputs));
  }

  QConfig run(double min_cosine) {
    const auto meets = [&](std::span<const Widening> some) {
      return cosine(with(some), runs_.size()) >= min_cosine;
    };
    if (meets({})) return base_;
    std::vector<Widening> steps = ranked_widenings();
    if (!meets(steps)) {  // What is left is the rounding of float16.
      base_.defaults.vector = 32;
      if (!meets(steps))
        fail("no widths reach a cosine of {}: the widest give {}", min_cosine,
             cosine(with(steps), runs_.size()));
    }
    Progress progress("choosing widths", std::bit_width(steps.size()) + kMostRetries);
    size_t too_few = 0;
    while (steps.size() - too_few > 1) {
      const size_t middle = std::midpoint(too_few, steps.size());
      meets(std::span(steps).first(middle)) ? steps.resize(middle) : void(too_few = middle);
      progress.advance();
    }
    // The last step may have made some before it needless.
    for (size_t i = steps.size(), tries = 0; i-- > 0 && tries < kMostRetries; ++tries) {
      std::vector<Widening> fewer = steps;
      fewer.erase(fewer.begin() + i);
      if (meets(fewer)) steps = std::move(fewer);
      progress.advance();
    }
    return with(steps);
  }

 private:
  QConfig with(std::span<const Widening> steps) const {
    QConfig qconfig = base_;
    for (const Widening& step : steps) set_leaf(qconfig, step.layer, step.leaf, step.bits);
    return qconfig;
  }

  // The least of any output, over the first `count` runs.
  double cosine(const QConfig& qconfig, size_t count) const {
    const Compilation compilation = compile(workload_, hardware_, qconfig, {.level = 0});
    cmdq::Machine machine(compilation.program);
    std::map<std::string, Deviation> deviations;
    for (size_t run = 0; run < count; ++run)
      for (const auto& [name, actual] : machine.run(runs_[run]))
        deviations[name].add(expected_[run].at(name), actual);
    double least = 1;
    for (const auto& [name, deviation] : deviations) least = std::min(least, deviation.cosine());
    return least;
  }

  std::vector<Widening> ranked_widenings() const {
    const Ir ir = compile(workload_, hardware_, base_, {.level = 0}).stages[0].ir;
    std::vector<std::pair<const Layer*, Leaf>> narrow;
    double macs = 1;
    for (const Layer& layer : ir.layers) {
      const IrTensor& output = ir.tensors[layer.output];
      const bool rounds = is_multiplied(layer, 0) || !(output.format.is_float() || output.integral);
      if (layer.op_type == "QUANTIZE") continue;
      if (ir.weights_of(layer)) narrow.emplace_back(&layer, &Widths::weight);
      if (rounds) narrow.emplace_back(&layer, &Widths::activation);
      if (!layer.attention.cache.empty()) narrow.emplace_back(&layer, &Widths::kv);
      macs += ir.demand_of(layer).macs;
    }
    const auto count =
        size_t(std::clamp<double>(kMacsToRank / macs / narrow.size(), 1, runs_.size()));
    std::vector<Widening> steps;
    Progress progress("measuring each layer's error", narrow.size());
    for (const auto& [layer, leaf] : narrow) {
      add_widenings(ir, *layer, leaf, count, steps);
      progress.advance();
    }
    std::ranges::stable_sort(steps, std::greater(),
                             [](const Widening& step) { return step.gain / step.cycles; });
    return steps;
  }

  void add_widenings(const Ir& ir, const Layer& layer, Leaf leaf, size_t count,
                     std::vector<Widening>& steps) const {
    const Widths widths = base_.widths_of(layer.name);
    int bits = *(widths.*leaf);
    if (bits == 32) return;
    QConfig alone = load_qconfig("fp32");
    alone.overrides.push_back(
        {layer.name,
         {.vector = leaf == &Widths::activation ? widths.vector : std::nullopt,
          .group_size = widths.group_size}});
    alone.overrides.back().widths.*leaf = bits;
    double harm = 1 - cosine(alone, count) + 1e-12;

    std::vector<int> wider = leaf == &Widths::weight       ? hardware_.widths.weight
                             : leaf == &Widths::activation ? hardware_.widths.activation
                                                           : hardware_.widths.kv;
    wider.push_back(32);
    std::ranges::sort(wider);
    for (const int next : wider) {
      if (next <= bits) continue;
      const double left = harm / std::pow(4, next - bits);
      steps.push_back({layer.name, leaf, next, harm - left,
                       1 + cycles_at(ir, layer, leaf, next) - cycles_at(ir, layer, leaf, bits)});
      std::tie(harm, bits) = std::tie(left, next);
    }
  }

  // By the roofline, and a little for each byte, so that no width is free.
  double cycles_at(const Ir& ir, const Layer& layer, Leaf leaf, int bits) const {
    cmdq::Layer demand = ir.demand_of(layer);
    const cmdq::Step step{ir.cache_tokens / 2, ir.tokens};
    if (leaf == &Widths::activation) {
      demand.qbits_activation = bits;
    } else {
      demand.weight_bytes = demand.weight_bytes * bits / demand.qbits_weight;
      demand.kv_bytes_per_token *= 1. * bits / demand.qbits_weight;
      demand.qbits_weight = bits;
    }
    const double bytes =
        demand.bytes_at(step) + ir.tensors[layer.output].numel() * demand.qbits_activation / 8.;
    return cmdq::roofline_cycles(demand, step, hardware_) +
           bytes / hardware_.spm.move_bytes_per_cycle;
  }

  const Workload& workload_;
  cmdq::Hardware hardware_;
  QConfig base_;
  std::vector<cmdq::NamedTensors> runs_, expected_;
};

}  // namespace

QConfig widen_until(double min_cosine, const Workload& workload, const cmdq::Hardware& hardware,
                    const QConfig& qconfig, const Samples& samples) {
  return Search(workload, hardware, qconfig, samples).run(min_cosine);
}

}  // namespace sluice::npu
