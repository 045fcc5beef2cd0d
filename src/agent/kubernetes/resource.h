#pragma once

#include <device_plugin.grpc.pb.h>

#include <set>

#include "agent/kubernetes/device_plugin.h"

namespace sluice::agent {

// Puts what every container mounts where the kubelet can find it.
void install_for_containers(const PluginOptions& options);

// sluice.gpu/high or sluice.gpu/low: the answers to the kubelet's calls. It keeps no record of who
// has what, so a restart loses nothing.
class Resource final : public v1beta1::DevicePlugin::Service {
 public:
  Resource(const Node& node, PluginOptions options, int priority);

  const std::string& name() const { return name_; }
  // Whether a kubelet is listening for changes of health.
  bool is_watched() const { return watchers_ > 0; }

 private:
  using Call = grpc::ServerContext*;
  using Status = grpc::Status;

  Status GetDevicePluginOptions(Call, const v1beta1::Empty*, v1beta1::Options* options) override;
  Status ListAndWatch(Call call, const v1beta1::Empty*,
                      grpc::ServerWriter<v1beta1::DeviceList>* stream) override;
  Status GetPreferredAllocation(Call, const v1beta1::Choices* choices,
                                v1beta1::DeviceSets* chosen) override;
  Status Allocate(Call, const v1beta1::DeviceSets* wanted, v1beta1::Allocations* given) override;
  Status PreStartContainer(Call, const v1beta1::DeviceSet* shares, v1beta1::Empty*) override;

  // In order. Throws unless they are our own, each on a GPU of its own.
  std::set<std::string> checked(const v1beta1::DeviceSet& shares) const;
  std::multiset<std::string> jobs(const std::set<std::string>& available) const;
  std::filesystem::path assignment_of(const std::set<std::string>& shares) const;

  const Node& node_;
  const PluginOptions options_;
  const int priority_;
  const std::string name_;
  std::set<std::string> shares_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace sluice::agent
