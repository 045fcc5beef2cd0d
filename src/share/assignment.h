#pragma once

#include <optional>
#include <string_view>

// What a node's agent has decided for a container. A pod's own variables would replace the agent's,
// and `env -i` would drop them, so they come as a file of NAME=VALUE lines, which wins.
namespace sluice::share {

constexpr const char* kAssignmentFile = "/etc/sluice.env";

std::optional<std::string_view> assigned(std::string_view name);

}  // namespace sluice::share
