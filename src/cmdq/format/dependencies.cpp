#include "cmdq/format/dependencies.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <random>

#include "support/error.h"

namespace sluice::cmdq {

Dependencies::Dependencies(const Queue& queue) : entries_(int32_t(queue.entries.size())) {
  const auto close_node = [&](EntryId owner, const std::vector<EntryId>& deps, int32_t gate) {
    for (const EntryId dep : deps) {
      if (dep < 0 || dep >= entries_) {
        fail("entry {} ({}) depends on entry {}, which does not exist", owner,
             info(queue.entries[owner].opcode).name, dep);
      }
      before_.nodes.push_back(dep);
    }
    if (gate >= entries_) before_.nodes.push_back(gate);
    before_.starts.push_back(before_.nodes.size());
  };

  std::vector<EntryId> barriers;
  EntryId id = 0;
  for (const Entry& entry : queue.entries) {
    if (entry.opcode == Opcode::kBarrier) barriers.push_back(id);
    close_node(id++, entry.deps, entries_ + int32_t(barriers.size()) - 1);
  }
  for (const EntryId barrier : barriers)
    close_node(barrier, queue.entries[barrier].as<Control>().wait_for, size() - 1);

  after_.starts.assign(size() + 1, 0);
  for (const int32_t node : before_.nodes) ++after_.starts[node];
  std::partial_sum(after_.starts.begin(), after_.starts.end(), after_.starts.begin());
  after_.nodes.resize(before_.nodes.size());
  for (int32_t node = size() - 1; node >= 0; --node)
    for (const int32_t earlier : before(node)) after_.nodes[--after_.starts[earlier]] = node;
}

std::vector<int32_t> Dependencies::order(std::optional<uint64_t> seed) const {
  std::mt19937_64 random(seed.value_or(0));
  using Ranked = std::pair<uint64_t, int32_t>;
  std::priority_queue<Ranked, std::vector<Ranked>, std::greater<>> ready;
  // A node keeps the rank that it draws, so some wait very long, as on a stalled engine.
  const auto release = [&](int32_t node) {
    ready.emplace(is_gate(node) ? 0 : seed ? random() : node, node);
  };

  std::vector<int32_t> waiting(size()), sorted;
  sorted.reserve(size());
  for (int32_t node = 0; node < size(); ++node) {
    waiting[node] = int32_t(before(node).size());
    if (waiting[node] == 0) release(node);
  }
  while (!ready.empty()) {
    sorted.push_back(ready.top().second);
    ready.pop();
    for (const int32_t later : after(sorted.back()))
      if (--waiting[later] == 0) release(later);
  }
  if (std::ssize(sorted) < size()) refuse_circle(waiting);
  return sorted;
}

void Dependencies::refuse_circle(const std::vector<int32_t>& waiting) const {
  const auto is_stuck = [&](int32_t node) { return waiting[node] > 0; };
  const auto blocker = [&](int32_t node) { return *std::ranges::find_if(before(node), is_stuck); };
  int32_t node = 0;
  while (!is_stuck(node)) ++node;
  std::vector<bool> seen(size());
  for (; !seen[node] || is_gate(node); node = blocker(node)) seen[node] = true;

  int32_t other = blocker(node);
  const bool by_barrier = is_gate(other);
  while (is_gate(other)) other = blocker(other);
  fail("entry {} can never start: it waits{} for {}", node, by_barrier ? ", behind a BARRIER," : "",
       other == node ? "itself" : fmt::format("entry {}, which in turn waits for it", other));
}

}  // namespace sluice::cmdq
