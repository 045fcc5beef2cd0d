#pragma once

#include <filesystem>
#include <string>

namespace sluice::share {

// Pauses or resumes a client on all its GPUs, and waits until its work has ended and its memory has
// moved. `client` is its name, its id or one of its pids: an InputError unless exactly one has it.
// Gives a line that says how things stand.
std::string set_paused(const std::filesystem::path& folder, const std::string& client,
                       bool is_paused);

}  // namespace sluice::share
