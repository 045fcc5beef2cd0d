#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace sluice::runtime {

// A temporary buffer, which steps `first` to `last` use.
struct Lifetime {
  size_t bytes = 0;
  int first = 0;
  int last = 0;
};

struct MemoryPlan {
  static constexpr size_t kAlignment = 256;

  std::vector<size_t> offsets;
  size_t bytes = 0;
};

// Places the buffers in one arena, where those that are never live together may share memory.
MemoryPlan plan_memory(std::span<const Lifetime> buffers);

}  // namespace sluice::runtime
