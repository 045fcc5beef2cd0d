#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cmdq/format/opcode.h"

namespace sluice::cmdq {

// A command that ran on an engine.
struct TraceEvent {
  std::string layer;
  Opcode opcode;
  int64_t entry;  // Its id in the queue, or -1 if the trace gives none.
  int64_t start, end;
  bool decode;  // It belongs to a decoder's decode queue.
};

// Reads either kind of trace that the simulator writes, or their events alone, as an array or as
// JSON Lines.
std::vector<TraceEvent> read_trace(const std::filesystem::path& path);

}  // namespace sluice::cmdq
