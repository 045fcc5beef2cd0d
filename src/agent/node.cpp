#include "agent/node.h"

#include "share/ipc/client_table.h"
#include "share/settings.h"
#include "support/error.h"
#include "support/json.h"
#include "support/log.h"

namespace sluice::agent {
namespace {

using namespace std::chrono_literals;

constexpr share::Nanos kLookInterval = 1s;
constexpr share::Nanos kStuckAfter = 30s;  // A call to a failing driver may never return.
constexpr double kLoadSmoothing = 0.05;  // Of each look, so a load is that of the last 20 s or so.

double server_load(const share::Snapshot& snapshot, const Gpu& gpu) {
  double load = 0;
  for (const share::ClientReport& client : snapshot.clients) {
    if (client.gpu == gpu.uuid && client.priority == share::kHighestPriority)
      load += client.busy_share;
  }
  return std::min(load, 1.0);
}

}  // namespace

share::StateFolder open_state_folder() {
  umask(S_IWGRP | S_IWOTH);
  share::StateFolder folder;
  std::error_code unreachable;
  const bool is_new = !exists(folder.path(), unreachable);
  folder.prepare();
  // Sticky, so that no user can delete the tables.
  if (is_new && !share::variable(share::kStateVariable).empty())
    chmod(folder.path().c_str(), S_ISVTX | ACCESSPERMS);
  folder.prepare();
  return folder;
}

Node::Node(share::StateFolder folder, std::vector<Gpu> gpus)
    : folder_(std::move(folder)), state_{std::move(gpus)} {
  look(0ns);
  timer_ = share::system_clock().repeat("sluice-node", [this] { return look(kLookInterval), 0ns; });
}

void Node::look(share::Nanos interval) {
  const State last = state();
  State next{last.gpus};
  try {
    next.snapshot = share::take_snapshot(folder_.path(), interval);
    folder_.prepare();
    for (const Gpu& gpu : next.gpus)
      share::open_state_file(folder_.path() / (gpu.uuid + share::ClientTable::kExtension));
  } catch (const std::exception& error) {
    next.problem = error.what();
    if (next.problem != last.problem) log::warn("{}", next.problem);
    share::system_clock().sleep(interval);
  }
  for (Gpu& gpu : next.gpus) {
    gpu.server_load += kLoadSmoothing * (server_load(next.snapshot, gpu) - gpu.server_load);
    if (answers(gpu) == gpu.is_healthy) continue;
    gpu.is_healthy = !gpu.is_healthy;
    log::warn("{} {}", gpu.uuid, gpu.is_healthy ? "answers again" : "is lost");
  }
  next.time = share::system_clock().now();
  const std::lock_guard lock(mutex_);
  state_ = std::move(next);
}

Node::State Node::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

std::set<std::string> Node::lost_gpus() const {
  const std::lock_guard lock(mutex_);
  std::set<std::string> lost;
  for (const Gpu& gpu : state_.gpus) {
    if (!gpu.is_healthy) lost.insert(gpu.uuid);
  }
  return lost;
}

std::string Node::problem() const {
  const std::lock_guard lock(mutex_);
  const bool is_stuck = share::system_clock().now() - state_.time > kStuckAfter;
  return is_stuck ? "the driver or the state folder doesn't answer" : state_.problem;
}

std::string Node::metrics() const {
  const State now = state();
  std::string text =
      "# HELP sluice_gpu_healthy 0 if the GPU is lost\n# TYPE sluice_gpu_healthy gauge\n";
  for (const Gpu& gpu : now.gpus) {
    text += fmt::format("sluice_gpu_healthy{{gpu={},model={}}} {:d}\n", json_text(gpu.uuid),
                        json_text(gpu.model), gpu.is_healthy);
  }
  return text + share::as_prometheus(now.snapshot);
}

}  // namespace sluice::agent
