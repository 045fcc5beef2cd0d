#include "agent/kubernetes/device_plugin.h"

#include <grpcpp/server_builder.h>

#include <list>

#include "agent/kubernetes/kubelet.h"
#include "agent/kubernetes/resource.h"
#include "share/policy/admission.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::agent {
namespace {

using namespace std::chrono_literals;

constexpr share::Nanos kRegistrationCheck = 500ms;
constexpr share::Nanos kTimeToWatch = 5s;  // For the kubelet, after it has taken a registration.
constexpr int kLongestMessage = 1 << 20;

// A resource on its socket. A kubelet that starts deletes every such socket, and knows no plugin.
class Endpoint {
 public:
  Endpoint(const Node& node, const PluginOptions& options, int priority)
      : resource_(node, options, priority),
        kubelet_(options.kubelet_folder),
        socket_(kubelet_socket(kubelet_).replace_filename("sluice-" + resource_.name() + ".sock")) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("unix:" + socket_.string(), grpc::InsecureServerCredentials());
    builder.SetMaxReceiveMessageSize(kLongestMessage);
    server_ = builder.RegisterService(&resource_).BuildAndStart();
    if (!server_) fail("--kubernetes: can't listen on {}", socket_.string());
  }
  ~Endpoint() { server_->Shutdown(std::chrono::system_clock::now()); }

  bool is_deleted() const { return !exists(socket_); }

  void keep_registered() {
    const share::Nanos now = share::system_clock().now();
    if (resource_.is_watched() || now < next_try_) return;
    register_resource(kubelet_, "sluice.gpu/" + resource_.name(), socket_.filename());
    next_try_ = now + kTimeToWatch;
    log::info("offered sluice.gpu/{} to the kubelet", resource_.name());
  }

 private:
  Resource resource_;
  std::filesystem::path kubelet_, socket_;
  std::unique_ptr<grpc::Server> server_;
  share::Nanos next_try_{};
};

class DevicePlugin {
 public:
  DevicePlugin(const Node& node, PluginOptions options)
      : node_(node), options_(std::move(options)) {
    const auto sockets = kubelet_socket(options_.kubelet_folder).parent_path();
    if (!is_directory(sockets))
      fail("--kubernetes: there is no {}; see --kubelet-dir", sockets.string());
    install_for_containers(options_);
    listen();
  }

  share::Nanos step() {
    try {
      if (endpoints_.size() < 2 || std::ranges::any_of(endpoints_, &Endpoint::is_deleted)) listen();
      for (Endpoint& endpoint : endpoints_) endpoint.keep_registered();
      has_warned_ = false;
    } catch (const std::exception& error) {
      if (!std::exchange(has_warned_, true)) log::warn("{}; trying again", error.what());
    }
    return kRegistrationCheck;
  }

 private:
  void listen() {
    endpoints_.clear();
    for (const int priority : {share::kHighestPriority, share::kLowestPriority})
      endpoints_.emplace_back(node_, options_, priority);
  }

  const Node& node_;
  const PluginOptions options_;
  std::list<Endpoint> endpoints_;
  bool has_warned_ = false;
};

}  // namespace

void require_device_plugin() {}

std::unique_ptr<share::Timer> start_device_plugin(const Node& node, const PluginOptions& options) {
  const auto plugin = std::make_shared<DevicePlugin>(node, options);
  return share::system_clock().repeat("sluice-plugin", [plugin] { return plugin->step(); });
}

}  // namespace sluice::agent
