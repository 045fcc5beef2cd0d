#include "share/engine/graph_twins.h"

#include "share/engine/submit.h"

namespace sluice::share {
namespace {

struct Twin {
  std::unique_ptr<GatedGraph> graph;
  Client* client = nullptr;
  const Context* context = nullptr;
  uint64_t context_epoch = 0;
  CUstream last_stream = nullptr;
  bool was_chosen = false;
};

// A graph is for one thread at a time, so only the table needs the lock.
class Twins {
 public:
  void put(CUgraphExec exec, Twin twin) {
    const std::lock_guard lock(mutex_);
    table_[exec] = std::move(twin);
  }
  Twin* find(CUgraphExec exec) {
    const std::lock_guard lock(mutex_);
    const auto found = table_.find(exec);
    return found == table_.end() ? nullptr : &found->second;
  }
  auto take(CUgraphExec exec) {
    const std::lock_guard lock(mutex_);
    return table_.extract(exec);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<CUgraphExec, Twin> table_;
};

Twins& twins() {
  static auto* const instance = new Twins;
  return *instance;
}

void note_single_gate(const std::exception& cause) {
  log::info("a graph gets only one gate, in front: {}", cause.what());
}

}  // namespace

void add_twin(CUgraphExec exec, CUgraph graph, cuuint64_t flags) {
  attempt([&](Process& process) {
    // One left by a destroyed context went with that context.
    if (auto stale = twins().take(exec)) std::ignore = stale.mapped().graph.release();
    Client* client = process.own_client();
    if (!client || client->settings().priority == kHighestPriority ||
        (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)) {
      return;
    }
    const Context& context = process.context(current_context());
    const CUdeviceptr gate = client->gate_address(context);
    if (!gate) return;
    try {
      const DriverScope scope(context.handle);
      flags &= ~cuuint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
      twins().put(exec, {std::make_unique<GatedGraph>(graph, flags, *client, context, gate), client,
                         &context, process.context_epoch()});
    } catch (const std::exception& cause) {
      note_single_gate(cause);
    }
  });
}

void drop_twin(CUgraphExec exec) {
  attempt([&](Process& process) {
    twins().take(exec);
    for (Client* client : process.clients())
      client->unlearn({.kind = Kind::kGraph, .handle = exec});
  });
}

void mirror_on_twin(CUgraphExec exec, const std::function<void(GatedGraph&)>& change) {
  attempt([&](Process&) {
    try {
      if (Twin* twin = twins().find(exec)) change(*twin->graph);
    } catch (const std::exception& cause) {
      note_single_gate(cause);
      twins().take(exec);
    }
  });
}

CUgraphExec choose_exec(CUgraphExec exec, CUstream stream) {
  CUgraphExec chosen = exec;
  attempt([&](Process& process) {
    Twin* twin = twins().find(exec);
    if (!twin || twin->context_epoch != process.context_epoch()) return;
    // CUDA orders the launches of one executable, but only a stream orders it with its twin.
    const bool may_switch = (twin->last_stream == stream && stream != CU_STREAM_PER_THREAD) ||
                            !twin->last_stream || !twin->client->has_pending_work();
    if (may_switch) {
      twin->was_chosen = twin->client->may_be_held() &&
                         twin->client->gate_address(*twin->context) == twin->graph->gate();
    }
    twin->last_stream = stream;
    if (twin->was_chosen) chosen = twin->graph->exec();
  });
  return chosen;
}

}  // namespace sluice::share
