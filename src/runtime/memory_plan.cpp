#include "runtime/memory_plan.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "support/rounding.h"

namespace sluice::runtime {

// The largest first, each at the lowest place that is free for as long as it lives.
MemoryPlan plan_memory(std::span<const Lifetime> buffers) {
  struct Block {
    size_t start, end;
    int first, last;
  };
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return buffers[i].bytes; });

  MemoryPlan plan{std::vector<size_t>(buffers.size())};
  std::vector<Block> placed;  // By start.
  for (const size_t i : order) {
    const auto [wanted, first, last] = buffers[i];
    const size_t bytes = round_up(std::max<size_t>(wanted, 1), MemoryPlan::kAlignment);
    size_t start = 0;
    for (const Block& block : placed) {
      if (block.start >= start + bytes) break;
      if (block.first <= last && first <= block.last) start = std::max(start, block.end);
    }
    placed.insert(std::ranges::upper_bound(placed, start, {}, &Block::start),
                  {start, start + bytes, first, last});
    plan.offsets[i] = start;
    plan.bytes = std::max(plan.bytes, start + bytes);
  }
  return plan;
}

}  // namespace sluice::runtime
