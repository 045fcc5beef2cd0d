#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cmdq/simulator/summary.h"
#include "support/json.h"

// A summary as JSON and as lines of text.
namespace sluice::cmdq {

// The `summary_metrics` of a trace.
Json summary_fields(const Summary& summary, const Workload& workload);
// `sluice simulate --json`: the same, and each layer's. `tokens` are those generated for each
// prompt, if they were computed.
std::string summary_json(const Summary& summary, const Workload& workload,
                         const std::vector<Tokens>& tokens = {});
// For a person to read.
std::string summary_text(const Summary& summary, const Workload& workload);

}  // namespace sluice::cmdq
