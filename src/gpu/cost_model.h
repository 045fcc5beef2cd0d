#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "sluice/share.h"

// How long work takes on a GPU until it has been timed, and into how many slices that divides it.
// The scheduler and the compiler both cut by these rules. Times are in seconds.
namespace sluice::gpu {

// Arithmetic and traffic.
struct Cost {
  double flops = 0;
  double bytes = 0;

  Cost& operator+=(const Cost& other) {
    flops += other.flops;
    bytes += other.bytes;
    return *this;
  }
};

// Round figures for one SM of a recent data-centre GPU. A slice need be only roughly right.
constexpr double kBytesPerSecond = 20e9;
constexpr double kScalarFlops = 80e9;
constexpr double kMatmulFlops = 5.5e12;     // Of 16-bit floats, on tensor cores at their best.
constexpr double kAttentionFlops = 1.9e12;  // Likewise.
constexpr double kSecondsPerDepth = 12e-9;  // What each step along K adds to a matmul's block.

// The rate of tensor cores for elements of another size than 16 bits.
constexpr double for_element_size(double flops, int64_t bytes) {
  return flops * 2 / static_cast<double>(bytes);
}

// The roofline, where one SM does `flops_per_sm`.
constexpr double estimate(const Cost& cost, double flops_per_sm, int sm_count) {
  return std::max(cost.flops / flops_per_sm, cost.bytes / kBytesPerSecond) / sm_count;
}

// A slice of zero seconds means that there is no limit.
constexpr bool is_worth_cutting(double whole, double slice) {
  return slice > 0 && whole > SLUICE_SLICES_LEFT_WHOLE * slice;
}

// How many of a grid's blocks make a slice. It has whole waves, since a part of one takes as long.
inline int64_t blocks_per_slice(int64_t blocks, int64_t wave, double whole, double slice) {
  if (!is_worth_cutting(whole, slice)) return blocks;
  const double all_waves = std::ceil(static_cast<double>(blocks) / static_cast<double>(wave));
  const int64_t waves = std::llround(all_waves / std::ceil(whole / slice) + 0.25);
  return std::min(blocks, std::max<int64_t>(waves, 1) * wave);
}

}  // namespace sluice::gpu
