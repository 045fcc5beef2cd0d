#pragma once

#include "share/graphs/gated_graph.h"

namespace sluice::share {

// Which of the program's executable graphs have a gated twin. Whenever a twin can't follow its
// graph it is dropped. A graph with none gets one gate in front.
class GraphTwins {
 public:
  // A twin is made even for a client that is alone, since a job often starts before its server.
  void add(CUgraphExec exec, CUgraph graph, Client& client, const Context& context);
  void drop(CUgraphExec exec) { twins_.take(exec); }
  // `change` does to the twin what the program has just done to `exec`, or throws.
  void mirror(CUgraphExec exec, const std::function<void(GatedGraph&)>& change);
  // Puts the twin in the launch, if that suits the moment, and says whether it did.
  bool substitute(GraphLaunch& launch, Ticket& ticket);

 private:
  struct Twin {
    // The first is launched. One that is reshaped follows fewer updates, so another is behind it.
    std::list<GatedGraph> graphs;
    const Context* context;
    CUstream last_stream = nullptr;
    bool was_chosen = false;
  };

  // A graph is for one thread at a time, so only the table needs a lock.
  LockedMap<CUgraphExec, std::shared_ptr<Twin>> twins_;
};

}  // namespace sluice::share
