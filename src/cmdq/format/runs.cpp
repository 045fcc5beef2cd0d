#include "cmdq/format/runs.h"

namespace sluice::cmdq {

Runs::Runs(const Dims& shape, const Operand& a, const Operand& b)
    : start_a_(a.skip), start_b_(b.skip) {
  int64_t dense = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    const Loop loop{shape[axis], a.strides.empty() ? dense : a.strides[axis],
                    b.strides.empty() ? dense : b.strides[axis]};
    dense *= loop.size;
    if (loop.size == 1) continue;
    const Loop inner = depth_ ? loops_[depth_ - 1] : Loop{length_, 1, 1};
    if (loop.stride_a != inner.size * inner.stride_a ||
        loop.stride_b != inner.size * inner.stride_b) {
      loops_[depth_++] = loop;
    } else {
      (depth_ ? loops_[depth_ - 1].size : length_) *= loop.size;
    }
  }
  if (dense == 0) length_ = 0;
}

}  // namespace sluice::cmdq
