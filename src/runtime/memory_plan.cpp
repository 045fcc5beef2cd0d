#include "runtime/memory_plan.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>

namespace sluice::runtime {

MemoryPlan plan_memory(std::span<const Lifetime> buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return buffers[i].first; });

  MemoryPlan plan{std::vector<size_t>(buffers.size())};
  std::map<size_t, size_t> gaps = {{0, SIZE_MAX}};       // From start to end.
  std::multimap<int, std::pair<size_t, size_t>> in_use;  // By last step.
  for (const size_t i : order) {
    for (; !in_use.empty() && in_use.begin()->first < buffers[i].first;
         in_use.erase(in_use.begin())) {
      auto [start, end] = in_use.begin()->second;
      if (const auto after = gaps.extract(end)) end = after.mapped();
      const auto next = gaps.lower_bound(start);
      if (next != gaps.begin() && std::prev(next)->second == start) start = std::prev(next)->first;
      gaps[start] = end;
    }

    // The tightest gap that fits.
    const size_t bytes =
        (buffers[i].bytes / MemoryPlan::kAlignment +
         (buffers[i].bytes % MemoryPlan::kAlignment != 0 || buffers[i].bytes == 0)) *
        MemoryPlan::kAlignment;
    const auto [start, end] = *std::ranges::min_element(gaps, {}, [&](const auto& gap) {
      const size_t room = gap.second - gap.first;
      return room < bytes ? SIZE_MAX : room - bytes;
    });
    gaps.erase(start);
    if (start + bytes < end) gaps[start + bytes] = end;
    in_use.insert({buffers[i].last, {start, start + bytes}});
    plan.offsets[i] = start;
    plan.bytes = std::max(plan.bytes, start + bytes);
  }
  return plan;
}

}  // namespace sluice::runtime
