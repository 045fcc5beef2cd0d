#include "share/graphs/twins.h"

#include "support/log.h"

namespace sluice::share {

void GraphTwins::add(CUgraphExec exec, CUgraph graph, Client& client, const Context& context) {
  drop(exec);  // One that a destroyed context left.
  cuuint64_t flags = 0;
  context.driver.cuGraphExecGetFlags(exec, &flags);
  const bool needs_twin = client.settings.may_be_held() && !client.gate.holds_on_host() &&
                          !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
  const CUdeviceptr word = needs_twin ? client.gate.address(context) : 0;
  if (!word) return;
  const DriverScope scope = context.enter();
  flags &= ~cuuint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
  const auto twin = std::make_shared<Twin>();
  twin->context = &context;
  for (const bool reshapes : {true, false}) {
    try {
      if (!twin->graphs.emplace_back(graph, flags, client, context, word, reshapes).is_reshaped())
        break;
    } catch (const std::exception& cause) {
      log::info("a graph gets {}: {}", reshapes ? "no node reshaped" : "only one gate, in front",
                cause.what());
    }
  }
  twins_.put(exec, twin);
}

void GraphTwins::mirror(CUgraphExec exec, const std::function<void(GatedGraph&)>& change) {
  const auto twin = twins_.find(exec);
  if (!twin) return;
  twin->graphs.remove_if([&](GatedGraph& graph) {
    try {
      return change(graph), false;
    } catch (const std::exception& cause) {
      log::info("a graph's twin can't follow it: {}", cause.what());
      return true;
    }
  });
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
  mirror(launch.exec, [&](GatedGraph& graph) { graph.wait_on(word); });
  if (twin->graphs.empty()) return false;
  launch.exec = twin->graphs.front().exec();
  ticket.record.gates = twin->graphs.front().classes();
  return true;
}

}  // namespace sluice::share
