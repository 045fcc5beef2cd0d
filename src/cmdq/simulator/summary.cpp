#include "cmdq/simulator/summary.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sluice::cmdq {
namespace {

bool carries_kv(const Entry& entry) {
  const auto* transfer = std::get_if<Transfer>(&entry.command);
  return !transfer || transfer->role == Role::kKv;
}

// Counts engine time and transfers in flight from events that come in the order of their starts.
class EngineMeter {
 public:
  explicit EngineMeter(Summary& summary) : summary_(summary) {}

  void add(const Event& event) {
    const auto [start, end, lane] = event.interval;
    if (event.engine() == Engine::kTensor) summary_.te_cycles[lane] += end - start;
    if (event.engine() == Engine::kVector) summary_.ve_cycles[lane] += end - start;
    if (event.engine() != Engine::kDma) return;
    summary_.dma_cycles += std::max(end, busy_until_) - std::max(start, busy_until_);
    busy_until_ = std::max(end, busy_until_);
    // A transfer takes the lowest free lane.
    summary_.max_concurrent_transfers =
        std::max<int64_t>(summary_.max_concurrent_transfers, lane + 1);
  }

 private:
  Summary& summary_;
  int64_t busy_until_ = 0;
};

}  // namespace

void Totals::add(const Event& event, const Hardware& hardware) {
  ++commands;
  energy += energy_of(event.entry, event.cost, hardware);
  macs += event.cost.macs;
  if (event.engine() == Engine::kTensor) te_cycles += event.cycles();
  if (event.engine() == Engine::kVector) ve_cycles += event.cycles();
  if (event.engine() == Engine::kMove) move_cycles += event.cycles();
  if (event.engine() == Engine::kHost) {
    ++host_calls;
    host_bytes += event.cost.bytes;
    host_cycles += event.cycles();
  }
  if (event.engine() != Engine::kDma) return;
  dram_cycles += event.cost.cycles - event.cost.setup_cycles;
  dram_bytes_aligned += event.cost.aligned_bytes;
  (event.writes_dram() ? dram_bytes_write : dram_bytes_read) += event.cost.bytes;
  if (carries_kv(event.entry))
    (event.writes_dram() ? kv_bytes_written : kv_bytes_read) += event.cost.bytes;
}

Totals& Totals::operator+=(const Totals& other) {
  for (const auto member :
       {&Totals::cycles, &Totals::commands, &Totals::macs, &Totals::dram_bytes_read,
        &Totals::dram_bytes_write, &Totals::dram_bytes_aligned, &Totals::kv_bytes_read,
        &Totals::kv_bytes_written, &Totals::te_cycles, &Totals::ve_cycles, &Totals::move_cycles,
        &Totals::dram_cycles, &Totals::host_calls, &Totals::host_bytes, &Totals::host_cycles})
    this->*member += other.*member;
  energy += other.energy;
  if (!other.roofline_cycles) roofline_cycles.reset();
  if (roofline_cycles) *roofline_cycles += *other.roofline_cycles;
  return *this;
}

std::pair<int64_t, std::string_view> Totals::busiest(const Hardware& hardware) const {
  return std::max<std::pair<int64_t, std::string_view>>({{te_cycles / hardware.num_te, "TE"},
                                                         {ve_cycles / hardware.num_ve, "VE"},
                                                         {move_cycles, "MOVE"},
                                                         {dram_cycles, "DRAM"},
                                                         {host_cycles, "HOST"}});
}

std::string_view Totals::bound(const Hardware& hardware) const {
  const auto [busy, name] = busiest(hardware);
  return 2 * busy < cycles ? "latency" : name;
}

std::vector<Totals> layer_totals(const TimedRun& run,
                                 const std::function<void(const Event&)>& also) {
  const std::vector<Layer>& layers = run.queue->layers;
  std::vector<Totals> totals(layers.size() + 1);
  for (size_t i = 0; i < totals.size(); ++i) {
    if (i < layers.size())
      totals[i].roofline_cycles = roofline_cycles(layers[i], run.step, *run.hardware);
    if (!run.queue->has_roofline) totals[i].roofline_cycles.reset();
  }
  const auto totals_of = [&](const Entry& entry) -> Totals& {
    return entry.layer < 0 ? totals.back() : totals[entry.layer];
  };
  run.for_each_event([&](const Event& event) {
    totals_of(event.entry).add(event, *run.hardware);
    if (also) also(event);
  });
  for (const EntryId id : critical_path(*run.queue, run.timeline)) {
    const Interval& when = run.timeline.entries[id];
    totals_of(run.queue->entries[id]).cycles += when.end - when.start;
  }
  for (Totals& each : totals) each.energy.leakage = leakage_over(each.cycles, *run.hardware);
  return totals;
}

Summary summarize(const Workload& workload) {
  Summary summary{.te_cycles = std::vector<int64_t>(workload.hardware().num_te),
                  .ve_cycles = std::vector<int64_t>(workload.hardware().num_ve)};
  if (const auto& decoder = workload.program().decoder) summary.batch = decoder->batch;
  EngineMeter meter(summary);
  std::map<std::optional<std::string_view>, size_t> places;  // In summary.layers, by name.
  workload.for_each_run([&](const TimedRun& run) {
    const std::vector<Layer>& layers = run.queue->layers;
    const std::vector<Totals> by_layer =
        layer_totals(run, [&](const Event& event) { meter.add(event); });
    Totals totals;
    for (size_t i = 0; i < by_layer.size(); ++i) {
      totals += by_layer[i];
      if (by_layer[i].commands == 0) continue;
      const Layer* layer = i < layers.size() ? &layers[i] : nullptr;
      const auto name = layer ? std::optional<std::string_view>(layer->name) : std::nullopt;
      const auto [place, is_new] = places.try_emplace(name, summary.layers.size());
      if (is_new) summary.layers.push_back({layer});
      summary.layers[place->second].totals += by_layer[i];
    }
    summary.total += totals;
    summary.bank_conflict_cycles += run.timeline.bank_conflict_cycles;
    (run.in_prompt ? summary.prefill : summary.decode) += totals;
    (run.in_prompt ? summary.prompt_tokens : summary.decode_steps) += run.step.tokens;
  });
  return summary;
}

}  // namespace sluice::cmdq
