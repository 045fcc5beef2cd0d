#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "npu/tile_graph.h"

namespace sluice::npu {

struct Place {
  int32_t bank;
  int64_t offset;
};

// Which buffer holds each byte of SPM, and since when the others have been free.
class SpmSpace {
 public:
  SpmSpace(int64_t banks, int64_t bank_bytes);

  // Writing to memory waits for its last readers. So this gives the tightest hole among those that
  // have been free since `cold`, or failing that the one that has been free the longest.
  std::optional<Place> find_free(int64_t bytes, int64_t cold) const;
  // The place whose buffers cost the least to evict, and those buffers. Infinity forbids one.
  std::optional<std::pair<Place, std::vector<BufferId>>> find_victims(
      int64_t bytes, const std::function<double(BufferId)>& cost_of);

  std::vector<BufferId> owners() const;

  void take(Place place, int64_t bytes, BufferId buffer);
  void release(Place place, int64_t now);

 private:
  static constexpr BufferId kFree = -1;
  struct Segment {
    int64_t begin, end;
    BufferId owner;
    int64_t free_since;
  };
  // With thousands of small buffers, a search settles for the best place in the first few banks.
  static constexpr size_t kSegmentsToSearch = 512;

  std::vector<std::vector<Segment>> banks_;  // Each covers its bank, in order.
  std::vector<int64_t> free_bytes_;          // By bank.
  size_t first_victim_bank_ = 0;
};

}  // namespace sluice::npu
