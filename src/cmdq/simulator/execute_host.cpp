// The host computes with the graph IR's interpreter.

#include "cmdq/simulator/execute.h"
#include "cmdq/simulator/ports.h"
#include "graph/interpreter.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

graph::Attributes attributes_of(const HostCall& call, graph::Op op) {
  const std::optional<graph::Reducer> reducer = graph::parse_reducer(call.reducer);
  if (!reducer && !call.reducer.empty()) fail("'{:.100}' is no reducer", call.reducer);
  if (op == graph::Op::kGather || op == graph::Op::kScatter)
    return graph::Indexing{call.axes, reducer};
  if (reducer) return graph::Reducing{*reducer, call.axes};
  return graph::None();
}

}  // namespace

void execute_host_call(const HostCall& call, Memory& memory) {
  if (call.function == HostCall::kEpilogue) return;
  const std::optional<graph::Op> op = graph::parse_op(call.function);
  if (!op) fail("the host has no function '{:.100}'", call.function);
  graph::Graph graph;
  std::vector<Tensor> inputs;
  for (const Port& port : call.inputs) {
    const Tensor& input = inputs.emplace_back(read_port(port, memory));
    graph.add_input(port.name, {input.dtype(), graph::to_shape(port.shape)});
  }
  const Port& output = call.outputs[0];
  graph.add_output(graph.add(*op, graph.inputs(), attributes_of(call, *op),
                             {host_dtype(output), graph::to_shape(output.shape)}));
  write_port(output, graph::interpret(graph, inputs)[0], memory);
}

}  // namespace sluice::cmdq
