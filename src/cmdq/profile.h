#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cmdq/hardware.h"
#include "cmdq/opcode.h"

namespace sluice::cmdq {

// The cycles of one layer's commands on one kind of engine.
struct ProfileRow {
  std::string layer;
  Engine engine;
  double predicted = 0;  // The hardware's prices for the commands that the trace echoes.
  double measured = 0;   // In the trace. Transfers that overlap count for an equal share each.
};

// Reads any trace that the simulator writes, by layer and then engine. Perfetto's events echo no
// command, so a trace of those alone gives the prices that held when it was written.
std::vector<ProfileRow> read_profile(const std::filesystem::path& path, const Hardware& hardware);

}  // namespace sluice::cmdq
