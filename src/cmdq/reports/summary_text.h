#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cmdq/simulator/summary.h"

// A summary as JSON and as lines of text.
namespace sluice::cmdq {

class JsonWriter;

// The fields of `sluice simulate --json`, which are also the `summary_metrics` of a trace.
void write_summary_fields(JsonWriter& json, const Summary& summary, const Workload& workload);
// The same as one object. `tokens` are those generated, if they were computed.
std::string summary_json(const Summary& summary, const Workload& workload,
                         const std::optional<std::vector<int64_t>>& tokens = {});
// For a person to read.
std::string summary_text(const Summary& summary, const Workload& workload);

}  // namespace sluice::cmdq
