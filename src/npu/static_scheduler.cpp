#include "npu/static_scheduler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <queue>

#include "npu/dependencies.h"

namespace sluice::npu {
namespace {

using cmdq::Engine;
using cmdq::EntryId;

constexpr size_t kEngineKinds = static_cast<size_t>(Engine::kHost) + 1;

template <class T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

struct Job {
  Engine engine;
  double alone;   // Cycles that pass whatever else runs.
  double shared;  // Then, for a transfer, cycles of DRAM, which those in flight share.
};

// List scheduling, with the file's order as the priority.
class Rehearsal {
 public:
  Rehearsal(const std::vector<Job>& jobs, const std::array<int64_t, kEngineKinds>& units,
            Schedule& schedule)
      : jobs_(jobs), slots_(schedule.slots), dependants_(jobs.size()), waiting_(jobs.size()) {
    for (size_t kind = 0; kind < kEngineKinds; ++kind) {
      for (int32_t unit = 0; unit < units[kind]; ++unit) idle_[kind].push_back(unit);
    }
    for (EntryId id = 0; id < std::ssize(jobs); ++id) {
      for (const EntryId dep : slots_[id].deps) dependants_[dep].push_back(id);
      waiting_[id] = static_cast<int>(slots_[id].deps.size());
      if (waiting_[id] == 0) ready_[kind_of(id)].push(id);
    }
  }

  int64_t run() {
    for (issue(); !timers_.empty() || !streams_.empty(); issue()) advance();
    return std::llround(now_);
  }

 private:
  size_t kind_of(EntryId id) const { return static_cast<size_t>(jobs_[id].engine); }

  void issue() {
    for (size_t kind = 0; kind < kEngineKinds; ++kind) {
      for (; !ready_[kind].empty() && !idle_[kind].empty(); ready_[kind].pop()) {
        const EntryId id = ready_[kind].top();
        slots_[id].unit = idle_[kind].front();
        slots_[id].start = std::llround(now_);
        idle_[kind].pop_front();
        timers_.emplace(now_ + jobs_[id].alone, id);
      }
    }
  }

  // Moves to the next moment at which something ends.
  void advance() {
    const double sharing = streams_.size();
    double next = timers_.empty() ? std::numeric_limits<double>::infinity() : timers_.top().first;
    if (sharing > 0) {
      const double stream_end = now_ + (streams_.top().first - streamed_) * sharing;
      streamed_ = stream_end <= next ? streams_.top().first : streamed_ + (next - now_) / sharing;
      next = std::min(next, stream_end);
    }
    now_ = next;
    for (; !streams_.empty() && streams_.top().first <= streamed_; streams_.pop()) {
      complete(streams_.top().second);
    }
    for (; !timers_.empty() && timers_.top().first <= now_; timers_.pop()) {
      const EntryId id = timers_.top().second;
      if (jobs_[id].shared > 0) {
        streams_.emplace(streamed_ + jobs_[id].shared, id);
      } else {
        complete(id);
      }
    }
  }

  void complete(EntryId id) {
    slots_[id].end = std::llround(now_);
    idle_[kind_of(id)].push_back(slots_[id].unit);
    for (const EntryId next : dependants_[id]) {
      if (--waiting_[next] == 0) ready_[kind_of(next)].push(next);
    }
  }

  const std::vector<Job>& jobs_;
  std::vector<Schedule::Slot>& slots_;
  std::vector<std::vector<EntryId>> dependants_;
  std::vector<int> waiting_;
  std::array<MinHeap<EntryId>, kEngineKinds> ready_;
  std::array<std::deque<int32_t>, kEngineKinds> idle_;
  MinHeap<std::pair<double, EntryId>> timers_;   // By the time at which they end.
  MinHeap<std::pair<double, EntryId>> streams_;  // By the value of `streamed_` at which they end.
  double now_ = 0;
  double streamed_ = 0;  // DRAM cycles that a transfer would have had, were it always in flight.
};

// A barrier waits for everything since the one before, and everything after it waits for it.
void add_edges(const Ir& ir, const std::deque<cmdq::Entry>& entries, Schedule& schedule) {
  DependencyFinder finder(ir.max_position());
  std::vector<bool> awaited(entries.size());
  // Any other product would push the weights out of the array, so products then keep their order.
  const bool has_chains = std::ranges::any_of(entries, [](const cmdq::Entry& entry) {
    const auto* product = std::get_if<cmdq::Product>(&entry.command);
    return product && product->same_weights;
  });
  EntryId barrier = -1, last_product = -1;
  for (EntryId id = 0; id < std::ssize(entries); ++id) {
    std::vector<EntryId> deps = finder.add(id, entries[id]);
    if (has_chains && cmdq::engine_of(entries[id].opcode) == Engine::kTensor) {
      if (last_product >= 0 && !std::ranges::count(deps, last_product))
        deps.push_back(last_product);
      last_product = id;
    }
    std::erase_if(deps, [&](EntryId dep) { return dep < barrier; });
    if (entries[id].opcode == cmdq::Opcode::kBarrier) {
      for (EntryId earlier = std::max(barrier, 0); earlier < id; ++earlier) {
        if (!awaited[earlier]) deps.push_back(earlier);
      }
      barrier = id;
    } else if (deps.empty() && barrier >= 0) {
      deps.push_back(barrier);
    }
    for (const EntryId dep : deps) awaited[dep] = true;
    schedule.slots.push_back({std::move(deps)});
  }
}

}  // namespace

Schedule StaticScheduler::run(const Ir& ir, const SpmAllocation& allocation,
                              int64_t position) const {
  Schedule schedule;
  add_edges(ir, allocation.entries, schedule);

  const auto job_of = [&](const cmdq::Entry& entry) {
    const Engine engine = cmdq::engine_of(entry.opcode);
    if (engine == Engine::kControl) return Job{engine, 0, 0};
    const cmdq::Cost cost = cmdq::cost_of(entry, costs_.hardware());
    const double factor = costs_.correction(ir.layers[entry.layer].name, engine);
    const int64_t shared = engine == Engine::kDma ? cost.cycles - cost.setup_cycles : 0;
    return Job{engine, (cost.cycles - shared) * factor, shared * factor};
  };
  std::vector<Job> jobs;
  jobs.reserve(allocation.entries.size());
  for (const cmdq::Entry& entry : allocation.entries) {
    const bool moves = cmdq::follows_position(entry);
    jobs.push_back(moves ? job_of(cmdq::resolve(entry, {position, ir.tokens})) : job_of(entry));
  }

  std::array<int64_t, kEngineKinds> units;
  for (size_t kind = 0; kind < kEngineKinds; ++kind) {
    const bool only_one = strategy_.layer_by_layer && Engine(kind) != Engine::kDma;
    units[kind] = only_one ? 1 : costs_.units(Engine(kind));
  }
  schedule.cycles = Rehearsal(jobs, units, schedule).run();

  // Entries that are skipped at this position run at later ones, so they are dealt by head.
  for (size_t id = 0; id < jobs.size(); ++id) {
    const Engine engine = cmdq::engine_of(allocation.entries[id].opcode);
    const auto kind = static_cast<size_t>(engine);
    if (engine != Engine::kTensor && engine != Engine::kVector) {
      schedule.slots[id].unit = 0;
    } else if (jobs[id].engine != engine) {
      schedule.slots[id].unit = allocation.entries[id].head % units[kind];
    }
  }
  return schedule;
}

}  // namespace sluice::npu
