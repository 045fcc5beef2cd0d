#pragma once

#include <vector>

#include "npu/ir.h"
#include "npu/quantize/calibration.h"

// Boxes from 0 to 640 beside scores from 0 to 1: under one integer scale, every score rounds to 0.
// This finds the tensors that hold such parts.
namespace sluice::npu {

struct Parts {
  static constexpr float kUnlike = 8;  // A part this much smaller than another loses three bits.

  // The reach of the largest part that was joined into it, over that of the smallest.
  float spread = 1;
  bool is_split_unevenly = false;  // Some layer reads a small part alone.

  bool are_joined_unlike() const { return spread > kUnlike; }
  bool are_unlike() const { return are_joined_unlike() || is_split_unevenly; }
};

// By tensor. Without calibration all parts count as alike.
std::vector<Parts> compare_parts(const Ir& ir, const Calibration& calibration);

}  // namespace sluice::npu
