#pragma once

#include <filesystem>
#include <optional>
#include <string>

// The agent's calls to the kubelet, whose folder is the first argument. They throw if it is away.
namespace sluice::agent {

struct Owner {
  std::string namespace_name, pod, container;
};

std::filesystem::path kubelet_socket(const std::filesystem::path& kubelet);

// `endpoint` is the name of a socket beside the kubelet's own.
void register_resource(const std::filesystem::path& kubelet, const std::string& resource,
                       const std::string& endpoint);

// The container that has this share.
std::optional<Owner> find_owner(const std::filesystem::path& kubelet, const std::string& share);

}  // namespace sluice::agent
