#pragma once

#include "loop/schedule.h"

namespace sluice::cuda {

struct Gpu {
  int capability = 90;  // Major * 10 + minor.
  int multiprocessors = 132;
  int64_t least_tuned_bytes = int64_t{256} << 20;  // That a kernel moves.

  // A block's most: 163 KiB on 8.0 and 8.7, 227 KiB on 9.0 to 11.0, and else 99 KiB.
  int64_t shared_bytes() const {
    const bool is_large = capability >= 90 && capability < 120;
    return (is_large ? 227 : capability == 80 || capability == 87 ? 163 : 99) << 10;
  }
  bool has_warp_groups() const { return capability == 90; }  // For `wgmma`.
  loop::Target target() const { return {true, multiprocessors, capability >= 80}; }
};

// How a kernel's iterations are dealt to threads. A thread takes a few neighbouring elements at a
// time, its lanes, so that it moves up to 16 bytes in one access.
struct Tiling {
  static constexpr int kInnerLaneVar = 63;
  // Where a row stays between passes, so that it is read once.
  enum class Keep : uint8_t { kNothing, kRegisters, kSharedMemory };

  // With one outer variable and at most one inner one, of which one counts groups of lanes.
  loop::Kernel kernel;
  int lanes = 1;
  int lane_var = loop::kOuterLaneVar;

  // A block is `rows` by `sharers` threads. Sharers work on one row.
  int rows = 1;
  int sharers = 1;
  int cluster = 1;          // This many blocks share a row.
  int rows_per_thread = 1;  // Without a reduction.
  Keep keep = Keep::kNothing;
  std::vector<loop::Expr> stashed;    // The loads that Keep::kSharedMemory keeps.
  int blocks_per_multiprocessor = 1;  // Registers must be left for at least this many.

  int threads() const { return rows * sharers; }
  // Whether neighbouring threads take neighbouring rows, rather than parts of one.
  bool by_column() const { return lane_var == loop::kOuterLaneVar; }
  // Whether an access is to the lanes' neighbouring elements, from an aligned address.
  bool is_wide(const loop::Buffer& buffer, const loop::Index& index, loop::Expr guard) const;
};

// The likeliest tiling first. A kernel that is long enough to be worth tuning gets a few others,
// which give the same bits.
std::vector<Tiling> choose_tilings(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                   const Gpu& gpu);

}  // namespace sluice::cuda
