#include "npu/spm_allocator.h"

#include <algorithm>
#include <limits>

#include "npu/spm_space.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;

constexpr int64_t kFurthestPrefetch = 2048;   // In tiles.
constexpr double kFullestWithPrefetch = 0.8;  // Past this share of SPM, holes force spills.

class AllocationWalk {
 public:
  AllocationWalk(const cmdq::Hardware& hardware, const Strategy& strategy, const Ir& ir,
                 const TileGraph& graph)
      : hardware_(hardware),
        strategy_(strategy),
        ir_(ir),
        graph_(graph),
        space_(empty_space()),
        states_(graph.buffers.size()) {
    result_.dram_bytes = graph.dram_bytes;
    for (int tile = 0; tile < std::ssize(graph.tiles); ++tile) {
      for_each_spm_operand(graph.tiles[tile], [&](const cmdq::Operand& operand, bool writes) {
        State& state = states_[operand.bank];
        if (state.uses.empty() || state.uses.back() != tile) state.uses.push_back(tile);
        state.writers += writes;
      });
    }
    if (!strategy.layer_by_layer) plan_prefetches();
  }

  SpmAllocation run() && {
    for (now_ = 0; now_ < std::ssize(graph_.tiles); ++now_) {
      std::vector<BufferId> needed;
      for_each_spm_operand(graph_.tiles[now_], [&](const cmdq::Operand& operand, bool) {
        if (std::ranges::count(needed, operand.bank) == 0) needed.push_back(operand.bank);
      });
      std::ranges::stable_sort(needed, std::greater(), [&](BufferId id) { return size_of(id); });
      if (!std::ranges::all_of(needed, [&](BufferId id) { return bring_in(id); })) repack(needed);
      reserve_for_prefetches();

      append(graph_.tiles[now_]);
      for_each_spm_operand(graph_.tiles[now_], [&](const cmdq::Operand& operand, bool writes) {
        states_[operand.bank].dirty |= writes;
      });
      for (const BufferId id : needed) {
        if (++states_[id].next_use == std::ssize(states_[id].uses)) release(id);
      }
    }
    return std::move(result_);
  }

 private:
  struct State {
    std::vector<int> uses;  // Tiles.
    int next_use = 0;
    int writers = 0;
    int placement = -1;  // While it is in SPM.
    bool dirty = false;  // Written since it came in.
    int64_t spill_address = -1;
  };

  SpmSpace empty_space() const { return {hardware_.spm.num_banks, hardware_.spm.bank_size_bytes}; }

  int64_t size_of(BufferId id) const {
    return round_up(graph_.buffers[id].bytes(), buffer_alignment(hardware_));
  }

  // Whether one load fills the buffer, and can fill it again.
  bool is_loaded(BufferId id) const {
    const State& state = states_[id];
    return state.writers == 1 && graph_.tiles[state.uses[0]].opcode == Opcode::kLoad;
  }

  // Finds, for each load of weights, the earliest tile from which there is room to hold its buffer.
  void plan_prefetches() {
    std::vector<int64_t> live(graph_.tiles.size() + 1), ahead(graph_.tiles.size());
    std::vector<BufferId> loads;
    for (BufferId id = 0; id < std::ssize(states_); ++id) {
      if (states_[id].uses.empty()) continue;
      live[states_[id].uses.front()] += size_of(id);
      live[states_[id].uses.back() + 1] -= size_of(id);
      if (is_loaded(id) && graph_.tiles[states_[id].uses[0]].deps.empty()) loads.push_back(id);
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    std::ranges::sort(loads, {}, [&](BufferId id) { return states_[id].uses[0]; });

    const double spm = hardware_.spm_bytes();
    int64_t earliest = 0;
    for (const BufferId id : loads) {
      const int64_t bytes = size_of(id);
      int64_t tile = states_[id].uses[0];
      earliest = std::max(earliest, tile - kFurthestPrefetch);
      while (tile > earliest && ahead[tile - 1] + bytes <= strategy_.prefetch * spm &&
             live[tile - 1] + ahead[tile - 1] + bytes <= kFullestWithPrefetch * spm) {
        ahead[--tile] += bytes;
      }
      earliest = tile;
      prefetches_.emplace_back(tile, id);
    }
  }

  // The load keeps its place in the queue. With its memory free early, it is ready early.
  void reserve_for_prefetches() {
    for (; !prefetches_.empty() && prefetches_.front().first <= now_; prefetches_.pop_front()) {
      const BufferId id = prefetches_.front().second;
      if (states_[id].uses[0] <= now_) continue;
      const std::optional<Place> place = space_.find_free(size_of(id), clock_);
      if (!place) return;
      occupy(id, *place);
    }
  }

  bool bring_in(BufferId id) {
    if (states_[id].placement >= 0) return true;
    const double cooling = strategy_.layer_by_layer ? 0 : strategy_.cooling;
    const auto cold = static_cast<int64_t>(clock_ - cooling * hardware_.spm_bytes());
    std::optional<Place> place = space_.find_free(size_of(id), cold);
    if (!place) {
      const auto victims =
          space_.find_victims(size_of(id), [&](BufferId v) { return eviction_cost(v); });
      if (!victims) return false;
      for (const BufferId victim : victims->second) evict(victim);
      place = victims->first;
    }
    occupy(id, *place);
    return true;
  }

  // The bytes that it takes to bring the buffer back, counting for less the later that is.
  double eviction_cost(BufferId id) const {
    const State& state = states_[id];
    const int64_t distance = state.uses[state.next_use] - now_;
    if (distance == 0) return std::numeric_limits<double>::infinity();
    const double transfers = state.next_use == 0 ? 0.1 : state.dirty && !is_loaded(id) ? 2 : 1;
    return transfers * (size_of(id) + 256) / distance;
  }

  // The command's own operands are in each other's way, so start from an empty SPM.
  void repack(const std::vector<BufferId>& needed) {
    for (const BufferId id : space_.owners()) evict(id);
    space_ = empty_space();
    for (const BufferId id : needed) {
      const std::optional<Place> place = space_.find_free(size_of(id), clock_);
      if (!place) refuse(needed);
      occupy(id, *place);
    }
  }

  [[noreturn]] void refuse(const std::vector<BufferId>& needed) const {
    int64_t total = 0;
    for (const BufferId id : needed) total += size_of(id);
    fail(
        "layer '{}' does not fit in SPM: its smallest tile needs {} bytes, {} of them in one "
        "bank, and there are {} bytes in banks of {}",
        ir_.layers[graph_.tiles[now_].layer].name, total, size_of(needed[0]), hardware_.spm_bytes(),
        hardware_.spm.bank_size_bytes);
  }

  void occupy(BufferId id, Place place) {
    State& state = states_[id];
    space_.take(place, size_of(id), id);
    clock_ += size_of(id);
    state.placement = static_cast<int>(result_.placements.size());
    state.dirty = false;
    const auto entry = static_cast<cmdq::EntryId>(result_.entries.size());
    result_.placements.push_back({id, place.bank, place.offset, size_of(id), entry, entry});
    if (state.next_use == 0) return;
    append(is_loaded(id) ? graph_.tiles[state.uses[0]] : spill_transfer(Opcode::kLoad, id));
    result_.entries.back().layer = graph_.tiles[now_].layer;
  }

  void evict(BufferId id) {
    State& state = states_[id];
    if (state.dirty && !is_loaded(id)) {
      if (state.spill_address < 0) {
        state.spill_address = round_up(result_.dram_bytes, dram_alignment(hardware_));
        result_.dram_bytes = state.spill_address + size_of(id);
      }
      append(spill_transfer(Opcode::kStore, id));
    }
    release(id);
  }

  void release(BufferId id) {
    Placement& placement = result_.placements[std::exchange(states_[id].placement, -1)];
    placement.last = std::max<cmdq::EntryId>(placement.first, std::ssize(result_.entries) - 1);
    space_.release({placement.bank, placement.offset}, clock_);
  }

  cmdq::Entry spill_transfer(Opcode opcode, BufferId id) const {
    const Buffer& buffer = graph_.buffers[id];
    const cmdq::Operand dram{
        .bank = cmdq::kDram, .offset = states_[id].spill_address, .type = buffer.type};
    return {
        .opcode = opcode,
        .layer = graph_.tiles[now_].layer,
        .command = cmdq::Transfer{
            .shape = {buffer.elements}, .dram = dram, .spm = {.bank = id, .type = buffer.type}}};
  }

  void append(const cmdq::Entry& tile) {
    cmdq::Entry& entry = result_.entries.emplace_back(tile);
    entry.deps.clear();
    for_each_spm_operand(entry, [&](cmdq::Operand& operand, bool) {
      const Placement& placement = result_.placements[states_[operand.bank].placement];
      // A view that starts inside its buffer keeps an aligned offset and skips the rest.
      const int64_t unaligned = operand.offset % buffer_alignment(hardware_);
      const int64_t skipped = hardware_.spm.spm_alignment_bytes > 1 ? unaligned : 0;
      operand.bank = placement.bank;
      operand.offset += placement.offset - skipped;
      operand.skip += static_cast<int32_t>(skipped * 8 / cmdq::bits_of(operand.type));
    });
  }

  const cmdq::Hardware& hardware_;
  const Strategy& strategy_;
  const Ir& ir_;
  const TileGraph& graph_;
  SpmSpace space_;
  std::vector<State> states_;                            // By buffer.
  std::deque<std::pair<int64_t, BufferId>> prefetches_;  // From which tile on, and what.
  int64_t now_ = 0;                                      // The tile at hand.
  int64_t clock_ = 0;                                    // Bytes allocated so far.
  SpmAllocation result_;
};

}  // namespace

SpmAllocation SpmAllocator::run(const Ir& ir, const TileGraph& graph) const {
  return AllocationWalk(hardware_, strategy_, ir, graph).run();
}

}  // namespace sluice::npu
