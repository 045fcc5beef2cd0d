#pragma once

#include <filesystem>
#include <optional>

namespace sluice::share {

// NVIDIA's MPS control program, if it is on the PATH.
std::optional<std::filesystem::path> find_mps_control();

// Starts or joins the MPS daemon that belongs to the state folder, and points this process's
// environment at it. The daemon ends after the last process that joined it.
void join_mps(const std::filesystem::path& state_folder, int priority);

}  // namespace sluice::share
