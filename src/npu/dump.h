#pragma once

#include <string>

#include "npu/back_end.h"

// Each stage's result as JSON, with one tensor, layer, tile or entry to a line.
namespace sluice::npu {

std::string dump_ir(const Ir& ir);
std::string dump_tile_graph(const Ir& ir, const TileGraph& graph);
std::string dump_allocation(const Ir& ir, const Plan& plan);
std::string dump_schedule(const Ir& ir, const Plan& plan);

}  // namespace sluice::npu
