#include "runtime/segments.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace sluice::runtime {
namespace {

// How far over the least possible peak a segment may go: this share of it, or these bytes.
constexpr size_t kSlackDivisor = 64;
constexpr size_t kLeastSlackBytes = size_t{32} << 20;
// The device is idle while the first segment's are allocated.
constexpr int kMostOutputs = 64;

// The most bytes that are live at one of the steps from `first` to before `end`.
size_t peak_of(std::span<const Lifetime> buffers, int first, int end) {
  std::vector<int64_t> changes(end - first + 1);
  for (const Lifetime& buffer : buffers) {
    changes[std::max(buffer.first, first) - first] += static_cast<int64_t>(buffer.bytes);
    changes[std::min(buffer.last + 1, end) - first] -= static_cast<int64_t>(buffer.bytes);
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return std::ranges::max(changes);
}

bool fits(std::span<const Lifetime> buffers, int first, int end, int steps, size_t most_bytes) {
  std::vector<Lifetime> inside;
  size_t held = 0;
  int outputs = 0;
  for (const Lifetime& buffer : buffers) {
    if (buffer.last < first || buffer.first >= end) continue;
    outputs += buffer.first >= first && buffer.last >= steps;
    if (buffer.first >= first && buffer.last < end) {
      inside.push_back(buffer);
    } else {
      held += buffer.bytes;
    }
  }
  return outputs <= kMostOutputs && held + peak_of(inside, first, end) <= most_bytes;
}

}  // namespace

std::vector<int> cut_segments(std::span<const Lifetime> buffers,
                              const std::vector<bool>& is_alone) {
  const int steps = static_cast<int>(is_alone.size());
  const size_t least = peak_of(buffers, 0, steps);
  const size_t most_bytes = least + std::max(least / kSlackDivisor, kLeastSlackBytes);
  std::vector<int> ends;
  for (int first = 0; first < steps; first = ends.back()) {
    int end = first + 1;
    int limit = end;
    while (!is_alone[first] && limit < steps && !is_alone[limit]) ++limit;
    for (int tried = limit; end < limit; tried = std::midpoint(limit, end)) {
      if (fits(buffers, first, tried, steps, most_bytes)) {
        end = tried;
      } else {
        limit = tried - 1;
      }
    }
    ends.push_back(end);
  }
  return ends;
}

}  // namespace sluice::runtime
