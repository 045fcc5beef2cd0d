#pragma once

#include <vector>

#include "cpu/direct/tiles.h"
#include "runtime/library.h"

namespace sluice::cpu::direct {

// A matmul with one matrix of weights, or a channels-last convolution, in float32 or bfloat16.
//
// Under PyTorch a weight may change between any two calls, so no packed copy of it can be kept, and
// vendor libraries spend a third of a small batch's time waiting for memory while they make one.
// This packs one panel of weights at a time, and fetches the next while it multiplies by that one.
class Matmul {
 public:
  // Whether the call is of those kinds, with a row-major left operand or one group.
  static bool covers(const runtime::Call& call);

  Matmul(const runtime::Call& call, const TileKernels& kernels);

  int64_t rows() const { return x_.images * result_height_ * result_width_; }
  int64_t columns() const { return weights_.columns; }
  int64_t terms() const { return weights_.terms; }

  // How much scratch memory run() needs.
  int64_t scratch_floats() const;
  // `bias` may be null. Several threads may call it at once.
  void run(const void* x, const void* weights, const void* bias, void* result,
           float* scratch) const;

 private:
  // A matrix is one row of pixels, with a column for each channel.
  struct Images {
    int64_t images = 1, height = 1, width = 1, channels = 1;
    int64_t pitch = 1;  // From one pixel to the next.
  };
  class Worker;

  void describe_matmul(const runtime::Call& call);
  void describe_convolution(const runtime::Call& call);
  void plan_staging();
  void plan_panels();
  void stage(const void* x, float* staged) const;

  const TileKernels& kernels_;
  Weights weights_{};
  graph::Window window_;
  Images x_;
  Images read_;  // What tiles read: x, or else a padded float32 copy of it.
  bool stages_ = false;
  int64_t result_height_ = 1, result_width_ = 1;
  std::vector<int64_t> term_offsets_;  // From a window's first element, in the weights' order.
  int64_t panel_terms_ = 0;
  std::vector<int64_t> panel_offsets_;  // In bytes: where the weights of one panel lie.
};

}  // namespace sluice::cpu::direct
