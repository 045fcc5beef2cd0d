#pragma once

#include <mutex>
#include <set>

#include "agent/nvml.h"
#include "share/ipc/state_folder.h"
#include "share/tools/snapshot.h"

namespace sluice::agent {

// Makes the state folder if it is missing. One that SLUICE_STATE_DIR names is then open to all.
share::StateFolder open_state_folder();

// Keeps the state folder in place, and looks at its clients and at the GPUs each second. Clients
// never talk to it, so they don't notice when it stops.
class Node {
 public:
  struct State {
    std::vector<Gpu> gpus;
    share::Snapshot snapshot;
    std::string problem;  // With the state folder, or empty.
    share::Nanos time{};
  };

  Node(share::StateFolder folder, std::vector<Gpu> gpus);

  const std::filesystem::path& state_folder() const { return folder_.path(); }
  State state() const;
  std::set<std::string> lost_gpus() const;
  // Empty if all is well. A lost GPU is no problem of the agent's.
  std::string problem() const;
  std::string metrics() const;

 private:
  void look(share::Nanos interval);

  share::StateFolder folder_;
  mutable std::mutex mutex_;
  State state_;
  std::unique_ptr<share::Timer> timer_;
};

}  // namespace sluice::agent
