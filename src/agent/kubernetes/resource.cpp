#include "agent/kubernetes/resource.h"

#include <fmt/ranges.h>

#include "agent/kubernetes/kubelet.h"
#include "agent/placement.h"
#include "share/assignment.h"
#include "share/policy/admission.h"
#include "share/tools/launch.h"
#include "share/tools/mps.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::agent {
namespace {

constexpr const char* kLibraryInContainer = "/opt/sluice/lib/libsluice.so";
constexpr auto kHealthCheck = std::chrono::milliseconds(250);

grpc::Status refusing_errors(const std::function<void()>& answer) {
  try {
    answer();
    return grpc::Status::OK;
  } catch (const std::exception& error) {
    log::warn("{}", error.what());
    const bool is_callers = dynamic_cast<const InputError*>(&error) != nullptr;
    return {is_callers ? grpc::INVALID_ARGUMENT : grpc::INTERNAL, error.what()};
  }
}

void add_mount(v1beta1::Allocations::Container& container, const std::filesystem::path& source,
               const std::filesystem::path& target) {
  auto& mount = *container.add_mounts();
  mount.set_host_path(source.string());
  mount.set_container_path(target.string());
  mount.set_read_only(!is_directory(source));
}

}  // namespace

// Each is a new file, so a running container keeps the one that it mounted.
void install_for_containers(const PluginOptions& options) {
  constexpr size_t kLongestLibrary = 1 << 30;
  const auto library = share::find_preload_library();
  if (!library) fail<Error>("this build has no scheduler: it was made without CUDA's headers");
  make_folder(options.install_folder);
  write_file_atomically(options.install_folder / "libsluice.so",
                        read_file(*library, kLongestLibrary));
  write_file_atomically(options.install_folder / "ld.so.preload",
                        fmt::format("{}\n", kLibraryInContainer));
}

Resource::Resource(const Node& node, PluginOptions options, int priority)
    : node_(node),
      options_(std::move(options)),
      priority_(priority),
      name_(priority == share::kHighestPriority ? "high" : "low") {
  const int count = priority == share::kHighestPriority ? 1 : options_.jobs_per_gpu;
  for (const Gpu& gpu : node.state().gpus) {
    for (int index = 0; index < count; ++index) shares_.insert(share_id(gpu, name_, index));
  }
}

grpc::Status Resource::GetDevicePluginOptions(Call, const v1beta1::Empty*,
                                              v1beta1::Options* options) {
  options->set_wants_pre_start(true);
  options->set_has_preferences(true);
  return Status::OK;
}

grpc::Status Resource::ListAndWatch(Call call, const v1beta1::Empty*,
                                    grpc::ServerWriter<v1beta1::DeviceList>* stream) {
  ++watchers_;
  for (std::optional<std::set<std::string>> told; !call->IsCancelled();
       share::system_clock().sleep(kHealthCheck)) {
    const std::set<std::string> lost = node_.lost_gpus();
    if (std::exchange(told, lost) == lost) continue;
    v1beta1::DeviceList list;
    for (const std::string& id : shares_) {
      auto& device = *list.add_devices();
      device.set_id(id);
      device.set_health(lost.contains(gpu_of_share(id)) ? "Unhealthy" : "Healthy");
    }
    if (!stream->Write(list)) break;
  }
  --watchers_;
  return Status::OK;
}

// A job counts from when it has its share, since it may take minutes to reach the GPU. The kubelet
// tells that only to the jobs' own resource.
std::multiset<std::string> Resource::jobs(const std::set<std::string>& available) const {
  std::multiset<std::string> gpus;
  if (priority_ == share::kHighestPriority) {
    for (const share::ClientReport& client : node_.state().snapshot.clients)
      gpus.insert(client.gpu);
  } else {
    for (const std::string& id : shares_) {
      if (!available.contains(id)) gpus.insert(gpu_of_share(id));
    }
  }
  return gpus;
}

grpc::Status Resource::GetPreferredAllocation(Call, const v1beta1::Choices* choices,
                                              v1beta1::DeviceSets* chosen) {
  for (const auto& choice : choices->containers()) {
    ShareRequest request{.count = static_cast<size_t>(std::max(choice.count(), 0))};
    const auto is_ours = [&](const std::string& id) { return shares_.contains(id); };
    std::ranges::copy_if(choice.available(),
                         std::inserter(request.available, request.available.end()), is_ours);
    std::ranges::copy_if(choice.required(), std::back_inserter(request.required), is_ours);
    auto& shares = *chosen->add_containers();
    for (const std::string& id :
         choose_shares(request, node_.state().gpus, jobs(request.available)))
      shares.add_ids(id);
  }
  return Status::OK;
}

std::set<std::string> Resource::checked(const v1beta1::DeviceSet& shares) const {
  if (shares.ids().empty()) fail("no share of sluice.gpu/{} was named", name_);
  std::set<std::string> gpus;
  for (const std::string& id : shares.ids()) {
    if (!shares_.contains(id))
      fail("sluice.gpu/{} has no share '{:.80}'", name_, share::printable(id));
    if (!gpus.insert(gpu_of_share(id)).second) {
      fail("sluice.gpu/{}: {} asks for that many GPUs, and fewer have a share free here", name_,
           shares.ids_size());
    }
  }
  return {shares.ids().begin(), shares.ids().end()};
}

std::filesystem::path Resource::assignment_of(const std::set<std::string>& shares) const {
  return options_.install_folder / (*shares.begin() + ".env");
}

// Not by LD_PRELOAD, which would displace an image's own, and stop the programs of a musl image.
grpc::Status Resource::Allocate(Call, const v1beta1::DeviceSets* wanted,
                                v1beta1::Allocations* given) {
  return refusing_errors([&] {
    for (const v1beta1::DeviceSet& request : wanted->containers()) {
      const std::set<std::string> shares = checked(request);
      auto& container = *given->add_containers();
      add_mount(container, options_.install_folder / "libsluice.so", kLibraryInContainer);
      add_mount(container, options_.install_folder / "ld.so.preload", "/etc/ld.so.preload");
      add_mount(container, assignment_of(shares), share::kAssignmentFile);
      add_mount(container, node_.state_folder(), node_.state_folder());

      std::vector<std::string> gpus;
      std::ranges::transform(shares, std::back_inserter(gpus), gpu_of_share);
      auto& variables = *container.mutable_variables();
      variables["NVIDIA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(gpus, ","));
      if (const auto daemon = share::find_node_mps(node_.state_folder())) {
        variables["CUDA_MPS_PIPE_DIRECTORY"] = daemon->string();
        variables["CUDA_MPS_CLIENT_PRIORITY"] = share::mps_priority(priority_);
        add_mount(container, "/dev/shm", "/dev/shm");  // MPS talks through it.
      }
    }
  });
}

// Only now does the kubelet tell whose the shares are.
grpc::Status Resource::PreStartContainer(Call, const v1beta1::DeviceSet* request, v1beta1::Empty*) {
  return refusing_errors([&] {
    const std::set<std::string> shares = checked(*request);
    std::string text =
        fmt::format("SLUICE_PRIORITY={}\n{}={}\nSLUICE_CLIENT={}\n", name_, share::kStateVariable,
                    node_.state_folder().string(), *shares.begin());
    try {
      if (const auto owner = find_owner(options_.kubelet_folder, *shares.begin())) {
        text +=
            fmt::format("SLUICE_NAME={0}/{1}\nSLUICE_LABELS=namespace={0},pod={1},container={2}\n",
                        owner->namespace_name, owner->pod, owner->container);
      }
    } catch (const Error& error) {
      log::warn("{}; a container's metrics won't name its pod", error.what());
    }
    write_file_atomically(assignment_of(shares), text);
  });
}

}  // namespace sluice::agent
