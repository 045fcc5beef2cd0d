#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "agent/nvml.h"

// Which GPU a pod gets. A share is one unit of a resource: a place for one container on one GPU.
namespace sluice::agent {

std::string share_id(const Gpu& gpu, const std::string& resource, int index);
std::string gpu_of_share(const std::string& id);

struct ShareRequest {
  std::set<std::string> available;
  std::vector<std::string> required;  // Among those available.
  size_t count = 1;
};

// On different GPUs as far as that goes, and first where a job would get the most time: what the
// server leaves, divided among the jobs. `jobs` has the GPU of each job on the node.
std::vector<std::string> choose_shares(const ShareRequest& request, std::span<const Gpu> gpus,
                                       const std::multiset<std::string>& jobs);

}  // namespace sluice::agent
