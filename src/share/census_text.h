#pragma once

#include <span>
#include <string>

#include "share/census.h"

namespace sluice::share {

std::string as_table(std::span<const ClientReport> clients);
std::string as_json(std::span<const ClientReport> clients);
// The text format that node_exporter's textfile collector reads.
std::string as_prometheus(std::span<const ClientReport> clients);

}  // namespace sluice::share
