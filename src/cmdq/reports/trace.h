#pragma once

#include <functional>
#include <string_view>

#include "cmdq/simulator/summary.h"

namespace sluice::cmdq {

enum class TraceFormat : uint8_t {
  kBoth,       // One object with the keys of the next two, which don't clash.
  kPerfetto,   // Chrome's trace events. A cycle is shown as a microsecond.
  kCmdq,       // The format's own trace.
  kCmdqLines,  // The same as JSON Lines: a header, the events and samples, and the summary.
};

// `source` is the path of the queue, for the trace's metadata.
void write_trace(const Workload& workload, const Summary& summary, TraceFormat format,
                 std::string_view source, const std::function<void(std::string_view)>& sink);

}  // namespace sluice::cmdq
