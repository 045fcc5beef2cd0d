#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cmdq/format/queue.h"

namespace sluice::cmdq {

// What must finish before what. The nodes are the queue's entries and then a gate for each barrier.
// A gate opens once the barrier's `wait_for` and the gate before are done, and the entries from
// that barrier to the next wait for it; so a barrier costs one edge for each entry.
class Dependencies {
 public:
  // An InputError if a dependency names no entry.
  explicit Dependencies(const Queue& queue);

  int32_t size() const { return int32_t(before_.starts.size()) - 1; }
  bool is_gate(int32_t node) const { return node >= entries_; }
  std::span<const int32_t> before(int32_t node) const { return before_.of(node); }
  std::span<const int32_t> after(int32_t node) const { return after_.of(node); }

  // Every node after all that it waits for: as near to the file's order as can be, or in an order
  // drawn from the seed. An InputError if entries wait for each other in a circle.
  std::vector<int32_t> order(std::optional<uint64_t> seed = {}) const;

 private:
  struct Edges {
    std::vector<size_t> starts{0};
    std::vector<int32_t> nodes;

    std::span<const int32_t> of(int32_t node) const {
      return std::span(nodes).subspan(starts[node], starts[node + 1] - starts[node]);
    }
  };

  [[noreturn]] void refuse_circle(const std::vector<int32_t>& waiting) const;

  int32_t entries_;
  Edges before_, after_;
};

}  // namespace sluice::cmdq
