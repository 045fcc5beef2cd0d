#pragma once

#include <string>
#include <vector>

// The node's GPUs, from NVIDIA's management library. CUDA would take a hundred megabytes to list
// them, and would make the agent a client of MPS.
namespace sluice::agent {

struct Gpu {
  std::string uuid, model;
  bool is_healthy = true;
  double server_load = 0;  // The recent share of time in which priority 0 was busy.
};

// All but those that are split by MIG. An Error if there is no driver.
std::vector<Gpu> list_gpus();

// False once the GPU has fallen off its bus, or needs a reset.
bool answers(const Gpu& gpu);

}  // namespace sluice::agent
