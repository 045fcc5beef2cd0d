#include "share/tools/outsiders.h"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "share/ipc/client_table.h"
#include "support/text.h"

namespace sluice::share {
namespace {

// Unlike /proc, the driver also tells of other users' processes.
std::set<int> known_to_the_driver() {
  const std::unique_ptr<FILE, int (*)(FILE*)> answer(
      popen("nvidia-smi --query-compute-apps=pid --format=csv,noheader 2>/dev/null", "r"), pclose);
  std::set<int> pids;
  for (int pid = 0; answer && std::fscanf(answer.get(), "%d", &pid) == 1;) pids.insert(pid);
  return pids;
}

// Where a process stands, from what it has mapped. Empty if it has no use of a GPU to report.
std::string standing_of(const std::filesystem::path& process, bool is_known_to_use) {
  // A program may load the driver and never start it, as `import torch` does.
  bool has_driver = false, has_started = !std::filesystem::exists("/dev/nvidiactl"),
       has_sluice = false;
  std::ifstream maps(process / "maps");
  if (!maps) return is_known_to_use ? "is another user's, and not a client here" : "";
  for (std::string line; std::getline(maps, line);) {
    const std::filesystem::path file = line.substr(std::min(line.find('/'), line.size()));
    if (file.extension() == ClientTable::kExtension)
      return "is in the state folder " + file.parent_path().string();
    has_driver |= file.filename().string().starts_with("libcuda.so");
    has_started |= file == "/dev/nvidia-uvm";
    has_sluice |= file.filename() == "libsluice.so";
  }
  return has_driver && has_started && !has_sluice ? "is outside Sluice" : "";
}

}  // namespace

std::vector<std::string> describe_outsiders(const Snapshot& snapshot) {
  std::set<int> inside{getpid()};
  for (const ClientReport& client : snapshot.clients)
    inside.insert(client.pids.begin(), client.pids.end());
  const std::set<int> users = known_to_the_driver();

  std::vector<std::string> lines;
  for (const auto& process : std::filesystem::directory_iterator("/proc")) {
    const std::optional<int> pid = parse_number<int>(process.path().filename().string());
    if (!pid || inside.contains(*pid)) continue;
    std::string name;
    std::getline(std::ifstream(process.path() / "comm"), name);
    const std::string standing = standing_of(process, users.contains(*pid));
    if (standing.empty() || standing.ends_with(snapshot.folder) || name.starts_with("nvidia-"))
      continue;
    lines.push_back(printable(fmt::format("{} (pid {}) {}", name, *pid, standing)));
  }
  return lines;
}

}  // namespace sluice::share
