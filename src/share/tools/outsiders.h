#pragma once

#include <string>
#include <vector>

#include "share/tools/snapshot.h"

namespace sluice::share {

// A line for each process that uses a GPU and is not among these clients.
std::vector<std::string> describe_outsiders(const Snapshot& snapshot);

}  // namespace sluice::share
