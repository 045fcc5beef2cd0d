#pragma once

#include <memory>

#include "agent/node.h"

namespace sluice::agent {

// The kubelet mounts the agent's folders by these paths, so they must be the same on the host.
struct PluginOptions {
  std::filesystem::path kubelet_folder;
  std::filesystem::path install_folder;  // For the library, and each container's assignment.
  int jobs_per_gpu;
};

// In a program without gRPC, this becomes the one with it, on the same command line, or throws.
void require_device_plugin();

// Offers the node's GPUs to the kubelet, and to each one that takes its place, while the result
// lives.
std::unique_ptr<share::Timer> start_device_plugin(const Node& node, const PluginOptions& options);

}  // namespace sluice::agent
