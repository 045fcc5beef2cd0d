#include "agent/kubernetes/kubelet.h"

#include <device_plugin.grpc.pb.h>
#include <grpcpp/create_channel.h>
#include <pod_resources.grpc.pb.h>

#include "support/error.h"

namespace sluice::agent {
namespace {

// On a channel of its own: a kept one would back off for minutes once the kubelet had been away.
template <class Stub, class Request, class Response>
Response call_kubelet(const std::filesystem::path& socket,
                      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                      const Request& request) {
  grpc::ChannelArguments arguments;
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  Stub stub(grpc::CreateCustomChannel("unix:" + socket.string(), grpc::InsecureChannelCredentials(),
                                      arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(5));
  Response response;
  const grpc::Status status = (stub.*method)(&context, request, &response);
  if (!status.ok()) fail<Error>("the kubelet at {}: {}", socket.string(), status.error_message());
  return response;
}

}  // namespace

std::filesystem::path kubelet_socket(const std::filesystem::path& kubelet) {
  return kubelet / "device-plugins" / "kubelet.sock";
}

void register_resource(const std::filesystem::path& kubelet, const std::string& resource,
                       const std::string& endpoint) {
  v1beta1::Plugin plugin;
  plugin.set_version("v1beta1");
  plugin.set_endpoint(endpoint);
  plugin.set_resource_name(resource);
  plugin.mutable_options()->set_wants_pre_start(true);
  plugin.mutable_options()->set_has_preferences(true);
  call_kubelet(kubelet_socket(kubelet), &v1beta1::Registration::Stub::Register, plugin);
}

std::optional<Owner> find_owner(const std::filesystem::path& kubelet, const std::string& share) {
  const v1::PodList list = call_kubelet(kubelet / "pod-resources" / "kubelet.sock",
                                        &v1::PodResourcesLister::Stub::List, v1::PodQuery());
  for (const auto& pod : list.pods()) {
    for (const auto& container : pod.containers()) {
      for (const auto& devices : container.devices()) {
        if (std::count(devices.ids().begin(), devices.ids().end(), share))
          return Owner{pod.namespace_name(), pod.name(), container.name()};
      }
    }
  }
  return std::nullopt;
}

}  // namespace sluice::agent
