#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "npu/cost_model.h"
#include "npu/strategy.h"
#include "npu/tile_graph.h"

namespace sluice::npu {

// Puts tasks in their final order. Those of one layer keep theirs.
//
// Reused memory holds a run close to this order. So where a reader would wait for its writer on
// another engine, work that can start sooner goes between them, as far as the strategy's lead
// allows.
class Interleaver {
 public:
  // Takes the tiles out of the graph.
  Interleaver(TileGraph& graph, const std::vector<int>& task_starts, size_t layers,
              const CostModel& costs, const Strategy& strategy);

  void run_together(int first, int last);
  void add_barrier() { ordered_.push_back({.opcode = cmdq::Opcode::kBarrier}); }
  std::deque<cmdq::Entry> finish() && { return std::move(ordered_); }

 private:
  std::optional<int64_t> earliest_start(int layer) const;
  void take(int layer);
  void account_for(int64_t id);

  const std::vector<Buffer>& buffers_;
  const CostModel& costs_;
  int64_t most_live_bytes_;
  std::deque<cmdq::Entry> tiles_, ordered_;
  std::vector<std::deque<Range>> tasks_;  // By layer: those still to place.
  std::vector<int> newest_source_;        // By layer: the last other that it waits for.
  std::vector<cmdq::EntryId> new_id_;

  // A rough run of what is placed so far.
  Ints ends_;                               // By tile.
  std::map<cmdq::Engine, Ints> free_from_;  // For each TE and each VE.
  std::vector<int> uses_left_;              // By buffer.
  std::vector<bool> is_live_;
  int64_t live_bytes_ = 0;
};

}  // namespace sluice::npu
