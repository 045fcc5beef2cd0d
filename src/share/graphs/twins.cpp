#include "share/graphs/twins.h"

#include "support/log.h"

namespace sluice::share {

void GraphTwins::add(CUgraphExec exec, CUgraph graph, Client& client, const Context& context) {
  drop(exec);  // One that a destroyed context left.
  cuuint64_t flags = 0;
  context.driver.cuGraphExecGetFlags(exec, &flags);
  const bool needs_twin = client.settings.priority != kHighestPriority &&
                          !client.gate.holds_on_host() &&
                          !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
  const CUdeviceptr word = needs_twin ? client.gate.address(context) : 0;
  if (!word) return;
  try {
    const DriverScope scope = context.enter();
    flags &= ~cuuint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
    auto gated = std::make_unique<GatedGraph>(graph, flags, client, context, word);
    twins_.put(exec, std::make_shared<Twin>(std::move(gated), &context));
  } catch (const std::exception& cause) {
    give_up(exec, cause);
  }
}

void GraphTwins::mirror(CUgraphExec exec, const std::function<void(GatedGraph&)>& change) {
  try {
    if (const auto twin = twins_.find(exec)) change(*twin->graph);
  } catch (const std::exception& cause) {
    give_up(exec, cause);
  }
}

bool GraphTwins::substitute(GraphLaunch& launch, Ticket& ticket) {
  const auto twin = twins_.find(launch.exec);
  if (!twin || twin->context != &ticket.queue->context) return false;
  Client& client = ticket.queue->client;
  // CUDA orders the launches of one executable, but only a stream orders it with its twin.
  const CUstream last_stream = std::exchange(twin->last_stream, launch.stream);
  if (!last_stream || ticket.is_first ||
      (last_stream == launch.stream && !ticket.queue->is_per_thread())) {
    twin->was_chosen = client.membership.company().may_hold_us() && !client.gate.holds_on_host();
  }
  const CUdeviceptr word = twin->was_chosen ? client.gate.address(*twin->context) : 0;
  if (!word) return false;
  try {
    twin->graph->wait_on(word);
  } catch (const std::exception& cause) {
    give_up(launch.exec, cause);
    return false;
  }
  launch.exec = twin->graph->exec();
  ticket.record.gates = twin->graph->classes();
  return true;
}

void GraphTwins::give_up(CUgraphExec exec, const std::exception& cause) {
  log::info("a graph gets only one gate, in front: {}", cause.what());
  drop(exec);
}

}  // namespace sluice::share
