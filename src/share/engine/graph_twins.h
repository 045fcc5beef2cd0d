#pragma once

#include <functional>

#include "share/engine/gated_graph.h"

// Which of the program's executable graphs have a gated twin. Whenever a twin can't follow its
// graph it is dropped, and the graph gets one gate in front. None of these throws.
namespace sluice::share {

// A twin is made even for a client that is alone, since a job often starts before its server.
void add_twin(CUgraphExec exec, CUgraph graph, cuuint64_t flags);
void drop_twin(CUgraphExec exec);

// `change` does to the twin what the program has just done to `exec`, or throws.
void mirror_on_twin(CUgraphExec exec, const std::function<void(GatedGraph&)>& change);

// `exec` or its twin, whichever suits the moment.
CUgraphExec choose_exec(CUgraphExec exec, CUstream stream);

}  // namespace sluice::share
