#include "npu/interleaver.h"

#include <algorithm>

namespace sluice::npu {

Interleaver::Interleaver(TileGraph& graph, const std::vector<int>& task_starts, size_t layers,
                         const CostModel& costs, const Strategy& strategy)
    : buffers_(graph.buffers),
      costs_(costs),
      most_live_bytes_(int64_t(strategy.lead * costs.hardware().spm_bytes())),
      tiles_(std::move(graph.tiles)),
      tasks_(layers),
      newest_source_(layers, -1),
      new_id_(tiles_.size(), -1),
      ends_(tiles_.size()),
      uses_left_(buffers_.size()),
      is_live_(buffers_.size()) {
  for (size_t task = 0; task < task_starts.size(); ++task) {
    const int64_t end = task + 1 < task_starts.size() ? task_starts[task + 1] : std::ssize(tiles_);
    tasks_[tiles_[task_starts[task]].layer].push_back({task_starts[task], end});
  }
  for (const cmdq::Entry& tile : tiles_) {
    int& newest = newest_source_[tile.layer];
    for (const cmdq::EntryId dep : tile.deps)
      if (tiles_[dep].layer != tile.layer) newest = std::max(newest, tiles_[dep].layer);
    for_each_spm_operand(tile, [&](const cmdq::Operand& x, bool) { ++uses_left_[x.bank]; });
  }
  for (const cmdq::Engine engine : {cmdq::Engine::kTensor, cmdq::Engine::kVector})
    free_from_[engine].resize(costs.units(engine));
}

// The last layer that can go on frees memory soonest, so it wins ties, and all else when SPM is
// full. A layer that reads nothing from its group waits for its turn: running early would only keep
// its result in SPM for longer.
void Interleaver::run_together(int first, int last) {
  for (int oldest = first; oldest <= last;) {
    if (tasks_[oldest].empty()) {
      ++oldest;
      continue;
    }
    int chosen = oldest;
    std::optional<int64_t> soonest;
    for (int layer = last; layer >= oldest; --layer) {
      if (tasks_[layer].empty() || (layer > oldest && newest_source_[layer] < first)) continue;
      const std::optional<int64_t> start = earliest_start(layer);
      if (start && (!soonest || *start < *soonest))
        std::tie(chosen, soonest) = std::tie(layer, start);
      if (soonest && live_bytes_ >= most_live_bytes_) break;
    }
    take(chosen);
  }
}

// Of the layer's next task. Nothing if it waits for a task that is not placed yet.
std::optional<int64_t> Interleaver::earliest_start(int layer) const {
  const Range task = tasks_[layer].front();
  int64_t start = 0;
  auto units = free_from_.end();
  for (int64_t id = task.begin; id < task.end; ++id) {
    for (const cmdq::EntryId dep : tiles_[id].deps) {
      if (dep >= task.begin) break;
      if (new_id_[dep] < 0) return std::nullopt;
      start = std::max(start, ends_[dep]);
    }
    if (units == free_from_.end()) units = free_from_.find(cmdq::engine_of(tiles_[id].opcode));
  }
  return units == free_from_.end() ? start : std::max(start, std::ranges::min(units->second));
}

// Only TEs and VEs queue here. Weights are taken to load ahead.
void Interleaver::account_for(int64_t id) {
  const cmdq::Entry& tile = tiles_[id];
  int64_t start = 0;
  for (const cmdq::EntryId dep : tile.deps) start = std::max(start, ends_[dep]);
  const int64_t cycles = tile.deps.empty() || cmdq::follows_position(tile)
                             ? 0
                             : cmdq::cost_of(tile, costs_.hardware()).cycles;
  ends_[id] = start + cycles;
  if (const auto units = free_from_.find(cmdq::engine_of(tile.opcode)); units != free_from_.end()) {
    int64_t& free_from = *std::ranges::min_element(units->second);
    ends_[id] = free_from = std::max(start, free_from) + cycles;
  }
  for_each_spm_operand(tile, [&](const cmdq::Operand& x, bool) {
    if (!is_live_[x.bank]) live_bytes_ += buffers_[x.bank].bytes();
    is_live_[x.bank] = true;
    if (--uses_left_[x.bank] == 0) live_bytes_ -= buffers_[x.bank].bytes();
  });
}

void Interleaver::take(int layer) {
  const Range task = tasks_[layer].front();
  tasks_[layer].pop_front();
  for (int64_t id = task.begin; id < task.end; ++id) {
    if (most_live_bytes_ > 0) account_for(id);
    cmdq::Entry& tile = ordered_.emplace_back(std::move(tiles_[id]));
    new_id_[id] = tile.tile = static_cast<cmdq::EntryId>(ordered_.size()) - 1;
    for (cmdq::EntryId& dep : tile.deps) dep = new_id_[dep];
  }
}

}  // namespace sluice::npu
