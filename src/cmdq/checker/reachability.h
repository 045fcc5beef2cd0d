#pragma once

#include <vector>

#include "cmdq/format/dependencies.h"

namespace sluice::cmdq {

// Answers "does a chain of dependencies lead from this node to that one?" for millions of pairs.
//
// A search for each pair would take quadratic time. But nearly all pairs are either joined by one
// edge, or so far apart that a path runs along the graph's longest chain, its spine: `is_evident`
// settles those. The rest lie close together, and `unordered` sweeps them many at a time.
class Reachability {
 public:
  struct Pair {
    int32_t earlier, later;  // In the order of `order()`.
  };

  explicit Reachability(const Dependencies& graph);

  const std::vector<int32_t>& order() const { return order_; }

  // True only if there is a path. Quickest when calls for one `later` come together.
  bool is_evident(Pair pair);

  // The indices of the pairs that no path joins, in rising order.
  std::vector<size_t> unordered(const std::vector<Pair>& pairs) const;

 private:
  void trace_spine();

  const Dependencies& graph_;
  std::vector<int32_t> order_, rank_;
  std::vector<int32_t> joins_;   // The first step of the spine that a node leads to.
  std::vector<int32_t> leaves_;  // The last step of the spine that leads to it.
  std::vector<int32_t> direct_;  // The latest `later` that waited for it directly.
  int32_t marked_ = -1;
};

}  // namespace sluice::cmdq
