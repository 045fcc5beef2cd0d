#include "npu/cmdq_generator.h"

#include <set>

namespace sluice::npu {
namespace {

std::vector<cmdq::Port> describe_ports(const Ir& ir, const TileGraph& graph,
                                       const std::vector<IrPort>& ports) {
  std::vector<cmdq::Port> described;
  described.reserve(ports.size());
  for (const IrPort& port : ports) {
    const Format& format = ir.tensors[port.tensor].format;
    described.push_back({.name = port.name,
                         .dtype = std::string(name_of(port.dtype)),
                         .shape = port.shape,
                         .data = {.bank = cmdq::kDram,
                                  .offset = graph.addresses[port.tensor],
                                  .type = format.type,
                                  .scale = format.scale,
                                  .zero_point = format.zero_point}});
  }
  return described;
}

}  // namespace

cmdq::Phase CmdqGenerator::run(const Ir& ir, const TileGraph& graph,
                               const SpmAllocation& allocation, const Schedule& schedule) {
  cmdq::Phase phase{.inputs = describe_ports(ir, graph, ir.inputs),
                    .outputs = describe_ports(ir, graph, ir.outputs)};
  cmdq::Queue& queue = phase.queue;
  queue.graph_name = ir.name;
  queue.tokens = ir.tokens;
  queue.max_position = ir.max_position();
  std::set<int64_t> counted;  // Addresses of weights.
  for (const Layer& layer : ir.layers) {
    cmdq::Layer& demand = queue.layers.emplace_back(ir.demand_of(layer));
    if (ir.weights_of(layer) == 1 &&
        !counted.insert(ir.tensors[layer.inputs[1].tensor].address).second)
      demand.weight_bytes = 0;
  }

  std::vector<bool> awaited(allocation.entries.size());
  for (size_t id = 0; id < allocation.entries.size(); ++id) {
    cmdq::Entry& entry = queue.entries.emplace_back(allocation.entries[id]);
    entry.deps = schedule.slots[id].deps;
    entry.unit = schedule.slots[id].unit;
    if (entry.opcode == cmdq::Opcode::kBarrier) entry.command = cmdq::Control{entry.deps};
    for (const cmdq::EntryId dep : entry.deps) awaited[dep] = true;
  }
  cmdq::Entry& end = queue.entries.emplace_back(cmdq::Entry{.opcode = cmdq::Opcode::kEnd});
  for (cmdq::EntryId id = 0; id < std::ssize(awaited); ++id) {
    if (!awaited[id]) end.deps.push_back(id);
  }
  return phase;
}

}  // namespace sluice::npu
