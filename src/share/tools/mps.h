#pragma once

#include <filesystem>
#include <optional>

namespace sluice::share {

// NVIDIA's MPS control program, if it is on the PATH.
std::optional<std::filesystem::path> find_mps_control();

// Starts or joins the MPS daemon that belongs to the state folder, and points this process's
// environment at it. The daemon ends after the last process that joined it.
void join_mps(const std::filesystem::path& state_folder, int priority);

// Starts or joins the agent's daemon, which `join_mps` then prefers. It is started again if it ends
// while this process lives, and outlives this process for as long as it has clients.
void keep_node_mps(const std::filesystem::path& state_folder);

// That daemon's folder, if it runs and serves this user.
std::optional<std::filesystem::path> find_node_mps(const std::filesystem::path& state_folder);

// The value of CUDA_MPS_CLIENT_PRIORITY for a client of that priority.
const char* mps_priority(int priority);

}  // namespace sluice::share
