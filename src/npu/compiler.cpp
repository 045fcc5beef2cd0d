#include "npu/compiler.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "cmdq/simulator/timing.h"
#include "npu/dump.h"
#include "npu/import/positions.h"
#include "npu/ir_builder.h"
#include "npu/quantization_annotator.h"
#include "npu/search.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

// Lays the KV caches out from `address` on, and gives the address after them. Heads lie as far
// apart as the widest needs, whatever their own width.
int64_t place_caches(Ir& ir, int64_t address, int64_t alignment) {
  for (Layer& layer : ir.layers) {
    std::vector<CachedHead>& heads = layer.attention.cache;
    const auto place = [&](int input, Format CachedHead::* format, int64_t CachedHead::* base,
                           int64_t CachedHead::* step) {
      const auto bytes_of = [&](const CachedHead& head) {
        const int64_t width = head.row_width(layer.inputs[input].view.shape[3]);
        return (head.*format).bytes(cache_rows(ir.cache_tokens) * width);
      };
      int64_t widest = 0;
      for (const CachedHead& head : heads) widest = std::max(widest, bytes_of(head));
      address = round_up(address, alignment);
      for (int64_t index = 0; index < std::ssize(heads); ++index) {
        heads[index].*base = address + index * (widest - bytes_of(heads[index]));
        heads[index].*step = std::ssize(heads) * widest;
      }
      address += layer.inputs[input].view.shape[0] * std::ssize(heads) * widest;
    };
    if (heads.empty()) continue;
    place(1, &CachedHead::key, &CachedHead::key_base, &CachedHead::key_step);
    place(2, &CachedHead::value, &CachedHead::value_base, &CachedHead::value_step);
  }
  return address;
}

// Corrects the cost model by how a trace of one queue differs from the uncorrected schedule.
bool learn_from_trace(BackEnd& back_end, const Strategy& strategy,
                      std::vector<cmdq::TraceEvent> trace, bool decode) {
  std::erase_if(trace, [&](const cmdq::TraceEvent& event) { return event.decode != decode; });
  const Plan plan = back_end.plan(strategy);
  std::vector<cmdq::TraceEvent> expected;
  for (int64_t id = 0; id < std::ssize(plan.schedule.slots); ++id) {
    const cmdq::Entry& entry = plan.allocation.entries[id];
    const Schedule::Slot& slot = plan.schedule.slots[id];
    if (entry.layer < 0) continue;
    expected.push_back(
        {back_end.ir.layers[entry.layer].name, entry.opcode, id, slot.start, slot.end, decode});
  }
  return back_end.costs.learn(trace, expected);
}

// Layer by layer, one TE does all the products and every result goes through DRAM.
double fewest_cycles_layer_by_layer(const Ir& ir, const cmdq::Hardware& hardware) {
  double cycles = 0;
  for (const Layer& layer : ir.layers) {
    const cmdq::Layer demand = ir.demand_of(layer);
    const double rate =
        cmdq::peak_macs_per_cycle(demand.qbits_weight, demand.qbits_activation, hardware);
    const double bytes = demand.weight_bytes + ir.tensors[layer.output].bytes();
    cycles += hardware.dma.t_setup +
              std::max(layer.kind == Layer::Kind::kGemm || layer.kind == Layer::Kind::kConv
                           ? demand.macs * hardware.num_te / rate
                           : 0,
                       bytes / cmdq::dram_bytes_per_cycle(hardware));
  }
  return cycles;
}

// Each level keeps the plan of the one below, unless its own is faster.
Plan optimize(const BackEnd& back_end, const Effort& effort, double seconds) {
  const auto cycles = [&](const Plan& plan) {
    if (!effort.profile.empty()) return plan.schedule.cycles;  // The trace knows best.
    const cmdq::Step step{back_end.position, back_end.ir.tokens};
    return cmdq::time_queue(back_end.generate(plan).queue, back_end.costs.hardware(), step).cycles;
  };
  Strategy strategy{.layer_by_layer = effort.level == 0};
  if (effort.level == 0) return back_end.plan(strategy);
  Plan best = choose_strategy(back_end, strategy);
  int64_t least = cycles(best);
  const auto consider = [&](const Strategy& other) {
    Plan plan = back_end.plan(other);
    // A decode step is timed at one position, and a tiny gain there may be a loss at another.
    const int64_t margin = back_end.position > 0 && !other.layer_by_layer ? least / 500 : 0;
    if (const int64_t own = cycles(plan); own < least - margin)
      std::tie(best, least) = std::tuple(std::move(plan), own);
  };
  if (least > fewest_cycles_layer_by_layer(back_end.ir, back_end.costs.hardware()))
    consider({.layer_by_layer = true});
  if (effort.level == 2) consider(search_strategy(back_end, strategy, effort.seed, seconds));
  return best;
}

// Charges for handing the host what its epilogue reads, once all else is done.
void call_epilogue(cmdq::Phase& phase, const std::vector<std::string>& names) {
  cmdq::HostCall call{.function = std::string(cmdq::HostCall::kEpilogue)};
  std::ranges::copy_if(phase.outputs, std::back_inserter(call.inputs), [&](const cmdq::Port& port) {
    return std::ranges::count(names, port.name) > 0;
  });
  std::deque<cmdq::Entry>& entries = phase.queue.entries;
  entries.back().opcode = cmdq::Opcode::kHostCall;
  entries.back().command = std::move(call);
  entries.push_back({.opcode = cmdq::Opcode::kEnd, .deps = {cmdq::EntryId(entries.size() - 1)}});
}

cmdq::Probe probe_of(const BackEnd& back_end) {
  const Plan plan = back_end.plan({.layer_by_layer = true});
  cmdq::Probe probe{back_end.generate(plan), plan.allocation.dram_bytes};
  for (const Layer& layer : back_end.ir.layers) {
    const IrTensor& tensor = back_end.ir.tensors[layer.output];
    probe.phase.outputs.push_back({"#" + layer.name,
                                   "float32",
                                   {tensor.rows, tensor.cols},
                                   {.bank = cmdq::kDram,
                                    .offset = plan.tiles.addresses[layer.output],
                                    .type = tensor.format.type,
                                    .scale = tensor.format.scale,
                                    .zero_point = tensor.format.zero_point}});
  }
  return probe;
}

std::string ask_for_calibration(const Workload& workload) {
  std::vector<std::string> flags;
  for (const graph::Value input : workload.graph.inputs()) {
    if (workload.decoding &&
        (input->name == kLastIndexPort || is_position_input(input, workload.decoding->ports)))
      continue;
    flags.push_back(fmt::format("--calibrate {}=samples.npy", input->name));
  }
  return fmt::format(
      "this queue was compiled without calibration data, so it is good for timing "
      "but computes no values; compile with {}, or with --qconfig fp32",
      fmt::join(flags, " "));
}

}  // namespace

Compilation compile(const Workload& workload, const cmdq::Hardware& hardware,
                    const QConfig& qconfig, const Effort& effort) {
  const auto& decoding = workload.decoding;
  const auto trace =
      effort.profile.empty() ? std::vector<cmdq::TraceEvent>() : cmdq::read_trace(effort.profile);
  Compilation result{.program = {.hardware = hardware}};
  cmdq::Program& program = result.program;

  const IrBuilder builder =
      decoding ? IrBuilder(decoding->cache_tokens, decoding->traits) : IrBuilder();
  result.stages.push_back({builder.run(workload.graph, workload.name)});
  if (decoding) result.stages.push_back({builder.run(decoding->step, workload.name)});

  QuantizationAnnotator annotator(hardware, qconfig, workload.calibration);
  for (auto& stage : result.stages) annotator.run(stage.ir);
  if (annotator.lacks_calibration()) program.why_no_values = ask_for_calibration(workload);
  program.constants = std::move(annotator.constants()).take_image();

  std::vector<cmdq::Phase> phases;
  bool learned = false;
  for (auto& [ir, plan] : result.stages) {
    const bool decode = !phases.empty();
    const int64_t dram_base =
        place_caches(ir, std::ssize(program.constants), dram_alignment(hardware));
    BackEnd back_end{ir, CostModel(hardware), dram_base, decode ? ir.cache_tokens / 2 : 0};
    if (!trace.empty())
      learned |= learn_from_trace(back_end, {.layer_by_layer = effort.level == 0}, trace, decode);
    // A decode step waits for DRAM whatever its schedule, so the prefill gets most of the search.
    plan = optimize(back_end, effort, effort.search_seconds * (!decoding ? 1 : decode ? 0.2 : 0.8));
    program.dram_bytes = std::max(program.dram_bytes, plan.allocation.dram_bytes);
    hardware.check_dram_holds(program.dram_bytes);
    if (effort.probes && !decode && program.why_no_values.empty())
      program.probe = probe_of(back_end);

    cmdq::Queue& queue = phases.emplace_back(back_end.generate(plan)).queue;
    queue.qbits_weight = *qconfig.defaults.weight;
    queue.qbits_activation = *qconfig.defaults.activation;
    queue.qbits_kv = *qconfig.defaults.kv;
  }
  if (!effort.profile.empty() && !learned) {
    fail("the profile {} has no command of any layer of this model", effort.profile.string());
  }

  program.main = std::move(phases[0]);
  program.epilogue = workload.epilogue;
  if (program.epilogue) call_epilogue(program.main, workload.epilogue_inputs);
  if (decoding) {
    const cmdq::Port& logits = program.main.outputs[0];
    program.decoder = {.decode = std::move(phases[1]),
                       .max_tokens = decoding->cache_tokens,
                       .vocabulary = logits.shape.back(),
                       .token_ids = decoding->ports.token_ids,
                       .position_ids = decoding->ports.position_ids,
                       .last_index = kLastIndexPort,
                       .logits = logits.name,
                       .batch = logits.shape.front()};
  }
  return result;
}

std::map<std::string, std::string> Compilation::dumps() const {
  std::map<std::string, std::string> files;
  for (const auto& [ir, plan] : stages) {
    const std::string prefix = files.empty() ? "" : "decode_";
    files[prefix + "ir.json"] = dump_ir(ir);
    files[prefix + "tile_graph.json"] = dump_tile_graph(ir, plan.tiles);
    files[prefix + "spm_allocation.json"] = dump_allocation(ir, plan);
    files[prefix + "schedule.json"] = dump_schedule(ir, plan);
  }
  return files;
}

}  // namespace sluice::npu
