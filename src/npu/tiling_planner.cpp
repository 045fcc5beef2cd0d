#include "npu/tiling_planner.h"

#include <algorithm>

#include "npu/dependencies.h"
#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

constexpr int kMostFusedLayers = 24;

void lower_layer(TileBuilder& builder) {
  switch (builder.layer().kind) {
    case Layer::Kind::kGemm: return lower_gemm(builder);
    case Layer::Kind::kConv: return lower_conv(builder);
    case Layer::Kind::kWindow: return lower_window(builder);
    case Layer::Kind::kMatMul: return lower_matmul(builder);
    case Layer::Kind::kAttention: return lower_attention(builder);
    case Layer::Kind::kVector: return lower_vector(builder);
    case Layer::Kind::kCopy: return lower_copy(builder);
    case Layer::Kind::kGather: return lower_gather(builder);
  }
}

// Puts tasks in their final order. Those of one layer keep theirs.
class Interleaver {
 public:
  Interleaver(std::deque<cmdq::Entry> tiles, const std::vector<int>& task_starts, size_t layers)
      : tiles_(std::move(tiles)), tasks_(layers), new_id_(tiles_.size(), -1) {
    for (size_t task = 0; task < task_starts.size(); ++task) {
      const int64_t end =
          task + 1 < task_starts.size() ? task_starts[task + 1] : std::ssize(tiles_);
      tasks_[tiles_[task_starts[task]].layer].push_back({task_starts[task], end});
    }
  }

  // Always takes the last layer that can go on, as long as it has something new to consume.
  void run_together(int first, int last) {
    for (int layer = first; layer <= last;) {
      if (tasks_[layer].empty()) {
        ++layer;
        continue;
      }
      int chosen = last;
      while (chosen > layer && !is_ready(chosen, first)) --chosen;
      take(chosen);
    }
  }

  void add_barrier() { ordered_.push_back({.opcode = cmdq::Opcode::kBarrier}); }
  std::deque<cmdq::Entry> finish() && { return std::move(ordered_); }

 private:
  // A layer that reads nothing from its group waits for its turn: running early would only keep
  // its result in SPM for longer.
  bool is_ready(int layer, int first) {
    if (tasks_[layer].empty()) return false;
    const Range task = tasks_[layer].front();
    bool consumes = false;
    for (int64_t id = task.begin; id < task.end; ++id) {
      for (const cmdq::EntryId dep : tiles_[id].deps) {
        if (dep >= task.begin) break;
        if (new_id_[dep] < 0) return false;
        consumes |= tiles_[dep].layer >= first;
      }
    }
    return consumes;
  }

  void take(int layer) {
    const Range task = tasks_[layer].front();
    tasks_[layer].pop_front();
    for (int64_t id = task.begin; id < task.end; ++id) {
      cmdq::Entry& tile = ordered_.emplace_back(std::move(tiles_[id]));
      new_id_[id] = tile.tile = static_cast<cmdq::EntryId>(ordered_.size()) - 1;
      for (cmdq::EntryId& dep : tile.deps) dep = new_id_[dep];
    }
  }

  std::deque<cmdq::Entry> tiles_, ordered_;
  std::vector<std::deque<Range>> tasks_;  // By layer: those still to place.
  std::vector<cmdq::EntryId> new_id_;
};

}  // namespace

// By layer: the first layer of its group. A group's weights are in SPM all at once.
std::vector<int> TilingPlanner::fusion_groups(const Ir& ir) const {
  const double room = strategy_.fusion * costs_.hardware().spm_bytes();
  std::vector<int> groups;
  int64_t weights = 0;
  for (int index = 0; index < std::ssize(ir.layers); ++index) {
    const int64_t own = ir.demand_of(ir.layers[index]).weight_bytes;
    const bool fits = own == 0 || weights + own <= room;
    const bool fused = index > 0 && !strategy_.layer_by_layer &&
                       index - groups.back() < kMostFusedLayers &&
                       fits != strategy_.tuning(index).other_fusion;
    weights = fused ? weights + own : own;
    groups.push_back(fused ? groups.back() : index);
  }
  return groups;
}

std::vector<bool> TilingPlanner::tensors_through_dram(const Ir& ir,
                                                      const std::vector<int>& groups) const {
  std::vector<bool> through_dram;
  through_dram.reserve(ir.tensors.size());
  for (const IrTensor& tensor : ir.tensors) {
    through_dram.push_back(tensor.kind != IrTensor::Kind::kIntermediate ||
                           strategy_.layer_by_layer);
  }
  const auto consumers = ir.consumers();
  for (int index = 0; index < std::ssize(ir.layers); ++index) {
    const TensorId output = ir.layers[index].output;
    // A larger one would leave no room to load weights while the TEs work.
    const bool large = ir.tensors[output].bytes() > costs_.hardware().spm_bytes() / 2;
    for (const int reader : consumers[output]) {
      const Layer& consumer = ir.layers[reader];
      const bool streams =
          groups[reader] == groups[index] && consumer.kind != Layer::Kind::kAttention;
      const bool is_table =
          consumer.kind == Layer::Kind::kGather && consumer.inputs[0].tensor == output;
      if (is_table || (large && !streams)) through_dram[output] = true;
    }
  }
  return through_dram;
}

TileGraph TilingPlanner::run(const Ir& ir, int64_t dram_base) const {
  const int layers = static_cast<int>(ir.layers.size());
  const std::vector<int> groups = fusion_groups(ir);
  TileBuilder builder(ir, costs_, strategy_, tensors_through_dram(ir, groups), dram_base);
  for (int index = 0; index < layers; ++index) {
    builder.begin_layer(index);
    lower_layer(builder);
  }
  auto [graph, task_starts] = std::move(builder).finish();

  DependencyFinder finder(ir.max_position());
  cmdq::EntryId id = 0;
  for (cmdq::Entry& tile : graph.tiles) tile.deps = finder.add(id++, tile);

  Interleaver interleaver(std::move(graph.tiles), task_starts, layers);
  for (int index = 0; index < layers; ++index) {
    if (index + 1 < layers && groups[index + 1] == groups[index]) continue;
    if (strategy_.layer_by_layer && index > 0) interleaver.add_barrier();
    interleaver.run_together(groups[index], index);
  }
  graph.tiles = std::move(interleaver).finish();
  return std::move(graph);
}

}  // namespace sluice::npu
