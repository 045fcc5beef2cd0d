#pragma once

#include <string>

#include "cmdq/simulator/summary.h"

namespace sluice::cmdq {

// One self-contained page: an engine timeline, SPM occupancy, a roofline plot and a table of
// layers. Of a generation it shows the first run and the last.
std::string report_html(const Workload& workload, const Summary& summary);

}  // namespace sluice::cmdq
