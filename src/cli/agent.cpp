#include <sys/signalfd.h>

#include <csignal>

#include "agent/http_server.h"
#include "agent/kubernetes/device_plugin.h"
#include "cli/command.h"
#include "share/settings.h"
#include "share/tools/mps.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::cli {
namespace {

struct AgentFlags {
  bool mps = false;
  bool kubernetes = false;
  std::string listen = "127.0.0.1:9410";
  std::string kubelet_folder = "/var/lib/kubelet";
  std::string install_folder = "/var/lib/sluice";
  std::optional<int64_t> jobs_per_gpu;
};

agent::PluginOptions plugin_options(const AgentFlags& flags) {
  constexpr int64_t kMostJobs = 32;
  const int64_t jobs = flags.jobs_per_gpu.value_or(4);
  if (jobs < 1 || jobs > kMostJobs)
    fail("--jobs-per-gpu: expected 1 to {}, not {}", kMostJobs, jobs);
  return {std::filesystem::absolute(flags.kubelet_folder),
          std::filesystem::absolute(flags.install_folder), static_cast<int>(jobs)};
}

// Metrics need no driver, but a device plugin with nothing to offer is a mistake.
std::vector<agent::Gpu> find_gpus(bool are_needed) {
  try {
    std::vector<agent::Gpu> gpus = agent::list_gpus();
    if (gpus.empty()) fail<Error>("the driver sees none");
    return gpus;
  } catch (const Error& error) {
    if (are_needed) fail<Error>("--kubernetes: there is no GPU ({})", error.what());
    log::warn("no GPU ({})", error.what());
    return {};
  }
}

// Before any thread starts, so that all of them leave these signals alone.
Descriptor stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Descriptor(signalfd(-1, &signals, SFD_CLOEXEC));
}

int run_agent(const AgentFlags& flags) {
  const agent::PluginOptions options = plugin_options(flags);
  if (flags.kubernetes) {
    agent::require_device_plugin();
    if (share::variable(share::kStateVariable).empty())
      setenv(share::kStateVariable, "/run/sluice/state", 1);
  }
  agent::HttpServer server(flags.listen);
  share::StateFolder folder = agent::open_state_folder();
  if (flags.mps) share::keep_node_mps(folder.path());

  const Descriptor stop = stop_signals();
  const agent::Node node(std::move(folder), find_gpus(flags.kubernetes));
  const auto plugin = flags.kubernetes ? agent::start_device_plugin(node, options) : nullptr;
  fmt::print("State folder: {}\nListening on: {}\n", node.state_folder().string(),
             server.address());
  std::fflush(stdout);

  const auto metrics = [&] { return agent::Page{true, node.metrics()}; };
  const auto health = [&] {
    const std::string problem = node.problem();
    return agent::Page{problem.empty(), (problem.empty() ? "ok" : problem) + '\n'};
  };
  server.serve({{"/metrics", metrics}, {"/healthz", health}}, stop);
  return 0;
}

const Command agent_command(
    "agent", "Keep a node's state folder, and serve its metrics", [](Flags& declare) {
      auto flags = std::make_shared<AgentFlags>();
      declare.optional("--listen", flags->listen, "Where to serve /metrics and /healthz, or none");
      declare.toggle("--mps", flags->mps, "Keep an MPS daemon for the node");
      declare.toggle("--kubernetes", flags->kubernetes,
                     "Offer sluice.gpu/high and sluice.gpu/low to the kubelet");
      declare.optional("--jobs-per-gpu", flags->jobs_per_gpu,
                       "How many sluice.gpu/low each GPU has (default 4)");
      declare.optional("--kubelet-dir", flags->kubelet_folder, "The kubelet's root folder");
      declare.optional("--install-dir", flags->install_folder,
                       "Where to put the files that containers mount");
      return Action([flags] { return run_agent(*flags); });
    });

}  // namespace
}  // namespace sluice::cli
