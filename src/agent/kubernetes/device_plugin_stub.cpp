#include <fstream>

#include "agent/kubernetes/device_plugin.h"
#include "share/tools/launch.h"
#include "support/error.h"

namespace sluice::agent {

void require_device_plugin() {
  const auto program = share::installation() / "libexec" / "sluice-kubernetes";
  if (!exists(program)) fail("--kubernetes: this build was made without gRPC");
  std::vector<std::string> command;
  std::ifstream words("/proc/self/cmdline");
  for (std::string word; std::getline(words, word, '\0');) command.push_back(word);
  command.at(0) = program;
  share::execute(command);
  fail<Error>("--kubernetes: the device plugin didn't start");
}

std::unique_ptr<share::Timer> start_device_plugin(const Node&, const PluginOptions&) {
  fail<Error>("this program has no device plugin");
}

}  // namespace sluice::agent
