#pragma once

#include <functional>
#include <optional>

#include "share/slicing/matmul.h"

// Where to cut a long matmul, so that its client can yield between the slices.
namespace sluice::share {

struct Cut {
  Axis axis;
  int64_t width;  // Of each slice but the last, which takes what is left.
  int64_t slices;

  Matmul slice(const Matmul& whole, int64_t index) const;
};

struct CutGoal {
  Nanos whole;   // How long the matmul takes.
  Nanos slice;   // How long a slice should.
  int64_t wave;  // The blocks of its kernel that the GPU holds at once.
  // Blocks that leave room for another client, when even one wave takes too long. Zero for none.
  int64_t roomy_wave;
};

inline bool is_worth_cutting(Nanos whole, Nanos slice) {
  return gpu::is_worth_cutting(seconds(whole), seconds(slice));
}

// The number of blocks that a slice would launch, or nothing if it may not run as a slice.
using BlockCount = std::function<std::optional<int64_t>(const Matmul&)>;

// Nothing if the matmul is better left whole.
std::optional<Cut> choose_cut(const Matmul& matmul, const CutGoal& goal, const BlockCount& blocks);

}  // namespace sluice::share
