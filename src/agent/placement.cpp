#include "agent/placement.h"

#include <fmt/format.h>

#include <algorithm>

namespace sluice::agent {

std::string share_id(const Gpu& gpu, const std::string& resource, int index) {
  return fmt::format("{}.{}{}", gpu.uuid, resource, index);
}

std::string gpu_of_share(const std::string& id) { return id.substr(0, id.find('.')); }

std::vector<std::string> choose_shares(const ShareRequest& request, std::span<const Gpu> gpus,
                                       const std::multiset<std::string>& jobs) {
  std::vector<std::string> chosen = request.required;
  std::set<std::string> left = request.available;
  for (const std::string& id : chosen) left.erase(id);

  const auto drawbacks = [&](const std::string& id) {
    const std::string uuid = gpu_of_share(id);
    const auto gpu = std::ranges::find(gpus, uuid, &Gpu::uuid);
    const double spare = gpu == gpus.end() ? 0 : 1 - gpu->server_load;
    return std::pair(std::ranges::count(chosen, uuid, gpu_of_share),
                     -spare / static_cast<double>(jobs.count(uuid) + 1));
  };
  while (chosen.size() < request.count && !left.empty())
    chosen.push_back(left.extract(std::ranges::min_element(left, {}, drawbacks)).value());
  return chosen;
}

}  // namespace sluice::agent
