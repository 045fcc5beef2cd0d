#include "cmdq/checker/reachability.h"

#include <algorithm>
#include <bitset>
#include <limits>
#include <numeric>

namespace sluice::cmdq {

Reachability::Reachability(const Dependencies& graph)
    : graph_(graph),
      order_(graph.order()),
      rank_(graph.size()),
      joins_(graph.size(), std::numeric_limits<int32_t>::max()),
      leaves_(graph.size(), -1),
      direct_(graph.size(), -1) {
  for (int32_t i = 0; i < graph.size(); ++i) rank_[order_[i]] = i;
  if (graph.size() > 0) trace_spine();
}

void Reachability::trace_spine() {
  std::vector<int32_t> depth(graph_.size()), parent(graph_.size(), -1);
  for (const int32_t node : order_) {
    for (const int32_t earlier : graph_.before(node)) {
      if (depth[earlier] < depth[node]) continue;
      depth[node] = depth[earlier] + 1;
      parent[node] = earlier;
    }
  }
  const auto deepest = int32_t(std::ranges::max_element(depth) - depth.begin());
  for (int32_t node = deepest; node >= 0; node = parent[node])
    joins_[node] = leaves_[node] = depth[node];

  for (const int32_t node : order_)
    for (const int32_t earlier : graph_.before(node))
      leaves_[node] = std::max(leaves_[node], leaves_[earlier]);
  for (auto node = order_.rbegin(); node != order_.rend(); ++node)
    for (const int32_t later : graph_.after(*node))
      joins_[*node] = std::min(joins_[*node], joins_[later]);
}

bool Reachability::is_evident(Pair pair) {
  if (joins_[pair.earlier] <= leaves_[pair.later]) return true;
  if (marked_ != pair.later) {
    marked_ = pair.later;
    for (const int32_t earlier : graph_.before(marked_)) direct_[earlier] = marked_;
  }
  return direct_[pair.earlier] == pair.later;
}

std::vector<size_t> Reachability::unordered(const std::vector<Pair>& pairs) const {
  constexpr size_t kSources = 256;
  const auto source_of = [&](size_t index) { return rank_[pairs[index].earlier]; };
  std::vector<size_t> by_source(pairs.size()), failures;
  std::iota(by_source.begin(), by_source.end(), 0);
  std::ranges::sort(by_source, {}, source_of);

  // For each node from `first` on, which of the batch's sources lead to it.
  std::vector<std::bitset<kSources>> reached;
  for (auto begin = by_source.begin(), end = begin; begin != by_source.end(); begin = end) {
    const int32_t first = source_of(*begin);
    std::vector<int32_t> sources;
    int32_t last = first;
    for (; end != by_source.end(); ++end) {
      if (sources.empty() || sources.back() != source_of(*end)) {
        if (sources.size() == kSources) break;
        sources.push_back(source_of(*end));
      }
      last = std::max(last, rank_[pairs[*end].later]);
    }

    reached.assign(last - first + 1, {});
    for (size_t bit = 0; bit < sources.size(); ++bit) reached[sources[bit] - first].set(bit);
    for (int32_t rank = first; rank <= last; ++rank)
      for (const int32_t earlier : graph_.before(order_[rank]))
        if (rank_[earlier] >= first) reached[rank - first] |= reached[rank_[earlier] - first];

    size_t bit = 0;
    for (auto index = begin; index != end; ++index) {
      bit += sources[bit] != source_of(*index);
      if (!reached[rank_[pairs[*index].later] - first][bit]) failures.push_back(*index);
    }
  }
  std::ranges::sort(failures);
  return failures;
}

}  // namespace sluice::cmdq
