#pragma once

#include "cmdq/format/operand.h"

// Walking strided views one contiguous run at a time.
namespace sluice::cmdq {

// An operand's strides, spelled out.
inline Dims strides_of(const Operand& operand, const Dims& shape) {
  return operand.strides.empty() ? dense_strides(shape) : operand.strides;
}

inline Operand with_strides(Operand operand, const Dims& shape) {
  operand.strides = strides_of(operand, shape);
  return operand;
}

// Two views of one shape, reduced to the fewest loops around a run that is contiguous in both.
class Runs {
 public:
  Runs(const Dims& shape, const Operand& a, const Operand& b);
  Runs(const Dims& shape, const Operand& a) : Runs(shape, a, a) {}

  int64_t length() const { return length_; }

  // Calls visit(index in a, index in b) for each run in row-major order. An index counts elements
  // from the operand's `offset`.
  template <class Visit>
  void for_each(Visit visit) const {
    if (length_ == 0) return;
    std::array<int64_t, Dims::kMaxRank> counters{};
    for (int64_t a = start_a_, b = start_b_;;) {
      visit(a, b);
      for (int i = 0;; ++i) {
        if (i == depth_) return;
        const Loop& loop = loops_[i];
        a += loop.stride_a;
        b += loop.stride_b;
        if (++counters[i] < loop.size) break;
        counters[i] = 0;
        a -= loop.size * loop.stride_a;
        b -= loop.size * loop.stride_b;
      }
    }
  }

  struct Loop {
    int64_t size, stride_a, stride_b;
  };
  std::span<const Loop> loops() const { return std::span(loops_).first(depth_); }  // Inner first.

 private:
  std::array<Loop, Dims::kMaxRank> loops_;
  int depth_ = 0;
  int64_t length_ = 1;
  int64_t start_a_, start_b_;
};

}  // namespace sluice::cmdq
