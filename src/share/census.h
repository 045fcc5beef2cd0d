#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "share/clock.h"

// What the clients in a state folder are doing, for people to read.
namespace sluice::share {

// All the processes of one client on one GPU.
struct ClientReport {
  struct Kernel {
    std::string name;
    Nanos duration;
  };

  std::string gpu;
  uint64_t id = 0;
  std::string name;
  int priority = 0;
  std::vector<int> pids;   // In their own namespaces.
  const char* state = "";  // busy, held, idle or stopped.
  uint64_t memory = 0;
  uint64_t memory_cap = 0;
  double slowdown = 0;
  std::vector<Kernel> longest;

  // Since it started.
  uint64_t kernels = 0;
  uint64_t operations = 0;
  uint64_t gates = 0;
  Nanos busy_time{};
  Nanos held_time{};

  // Over the last interval.
  double busy_share = 0;
  double held_share = 0;
  double launch_rate = 0;
};

// Watches for `interval`. Sorted by GPU and then by priority; names hold no control characters.
std::vector<ClientReport> take_census(const std::filesystem::path& folder, Nanos interval);

}  // namespace sluice::share
