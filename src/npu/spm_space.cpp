#include "npu/spm_space.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace sluice::npu {

SpmSpace::SpmSpace(int64_t banks, int64_t bank_bytes)
    : banks_(banks, {{0, bank_bytes, kFree, std::numeric_limits<int64_t>::min()}}),
      free_bytes_(banks, bank_bytes) {}

std::optional<Place> SpmSpace::find_free(int64_t bytes, int64_t cold) const {
  std::optional<Place> best;
  std::tuple<int64_t, int64_t> least;
  size_t searched = 0;
  for (int32_t bank = 0; bank < std::ssize(banks_); ++bank) {
    if (best && searched > kSegmentsToSearch) break;
    if (free_bytes_[bank] < bytes) continue;
    const std::vector<Segment>& segments = banks_[bank];
    searched += segments.size();
    for (auto hole = segments.begin(); hole != segments.end();) {
      const auto is_free = [](const Segment& segment) { return segment.owner == kFree; };
      hole = std::find_if(hole, segments.end(), is_free);
      const auto after = std::find_if_not(hole, segments.end(), is_free);
      if (hole == after) break;
      const int64_t hole_begin = hole->begin, hole_end = std::prev(after)->end;
      for (auto first = hole; first != after && first->begin + bytes <= hole_end; ++first) {
        int64_t since = cold;
        for (auto part = first; part != after && part->begin < first->begin + bytes; ++part) {
          since = std::max(since, part->free_since);
        }
        const std::tuple score(since, hole_end - hole_begin);
        if (!best || score < least)
          std::tie(best, least) = std::tuple(Place{bank, first->begin}, score);
        if (since == cold) break;
      }
      hole = after;
    }
  }
  return best;
}

std::optional<std::pair<Place, std::vector<BufferId>>> SpmSpace::find_victims(
    int64_t bytes, const std::function<double(BufferId)>& cost_of) {
  std::optional<std::pair<Place, std::vector<BufferId>>> best;
  double least = std::numeric_limits<double>::infinity();
  size_t searched = 0;
  for (size_t turn = 0; turn < banks_.size() && !(best && searched >= kSegmentsToSearch); ++turn) {
    const auto bank = static_cast<int32_t>((first_victim_bank_ + turn) % banks_.size());
    const std::vector<Segment>& segments = banks_[bank];
    searched += segments.size();
    std::vector<double> costs;
    costs.reserve(segments.size());
    for (const Segment& part : segments)
      costs.push_back(part.owner == kFree ? 0 : cost_of(part.owner));
    for (size_t first = 0; first < segments.size(); ++first) {
      const int64_t end = segments[first].begin + bytes;
      if (end > segments.back().end) break;
      double cost = 0;
      size_t last = first;
      while (last < segments.size() && segments[last].begin < end && cost < least)
        cost += costs[last++];
      if (cost >= least) continue;
      least = cost;
      best.emplace(Place{bank, segments[first].begin}, std::vector<BufferId>());
      for (size_t part = first; part < last; ++part) {
        if (segments[part].owner != kFree) best->second.push_back(segments[part].owner);
      }
    }
  }
  if (searched >= kSegmentsToSearch) ++first_victim_bank_;
  return best;
}

std::vector<BufferId> SpmSpace::owners() const {
  std::vector<BufferId> all;
  for (const std::vector<Segment>& segments : banks_) {
    for (const Segment& segment : segments) {
      if (segment.owner != kFree) all.push_back(segment.owner);
    }
  }
  return all;
}

void SpmSpace::take(Place place, int64_t bytes, BufferId buffer) {
  std::vector<Segment>& segments = banks_[place.bank];
  const int64_t end = place.offset + bytes;
  free_bytes_[place.bank] -= bytes;
  const auto first = std::ranges::lower_bound(segments, place.offset, {}, &Segment::begin);
  const auto rest = std::ranges::upper_bound(segments, end, {}, &Segment::end);
  if (rest != segments.end()) rest->begin = end;
  segments.insert(segments.erase(first, rest), {place.offset, end, buffer, 0});
}

void SpmSpace::release(Place place, int64_t now) {
  Segment& segment =
      *std::ranges::lower_bound(banks_[place.bank], place.offset, {}, &Segment::begin);
  free_bytes_[place.bank] += segment.end - segment.begin;
  segment.owner = kFree;
  segment.free_since = now;
}

}  // namespace sluice::npu
