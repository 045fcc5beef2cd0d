#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "share/clock.h"

// What the clients in a state folder are doing, for people to read.
namespace sluice::share {

// All the processes of one client on one GPU.
struct ClientReport {
  // Of its processes' states, it has the last in this order.
  enum State { kStopped, kIdle, kSwapped, kHeld, kBusy, kWaiting, kPaused, kUnscheduled };
  struct Kernel {
    std::string name;
    Nanos duration;
    bool is_cut;
    std::string why_whole;  // If it is long, and a higher client would have it cut.
  };

  std::string gpu;
  uint64_t id = 0;
  std::string name;
  int priority = 0;
  std::vector<int> pids;  // In their own namespaces.
  State state = kStopped;
  uint64_t memory = 0, memory_cap = 0;
  uint64_t swapped = 0, movable = 0;  // Of its memory.
  bool is_swappable = false;
  std::string why_fixed;  // Of the rest, if it is swappable.
  double slowdown = 0;
  bool misses_target = false;
  std::vector<Kernel> longest;
  std::map<std::string, std::string> labels;  // Each key is a name that Prometheus takes.

  // Since it started.
  uint64_t kernels = 0, operations = 0, gates = 0, swaps_out = 0, swaps_in = 0;
  Nanos busy_time{}, held_time{};

  // Over the last interval.
  double busy_share = 0, held_share = 0, launch_rate = 0;

  uint64_t resident() const { return memory - std::min(swapped, memory); }
  uint64_t fixed() const { return resident() - std::min(movable, resident()); }
};

struct Snapshot {
  std::string folder;
  std::vector<ClientReport> clients;  // By GPU and then by priority.
};

// Watches for `interval`. No text in the result holds a control character.
Snapshot take_snapshot(const std::filesystem::path& folder, Nanos interval);

std::string as_table(const Snapshot& snapshot);
std::string as_json(const Snapshot& snapshot);
// The text format that node_exporter's textfile collector reads.
std::string as_prometheus(const Snapshot& snapshot);

std::string printable(std::string text);

}  // namespace sluice::share
