#pragma once

#include "share/rewrite/rewrite.h"
#include "share/runtime/operation.h"

namespace sluice::share {

// A private copy of a kernel, which takes a BlockRange after its own parameters.
struct KernelCopy {
  CUfunction function;
  std::vector<Parameter> parameters;
  unsigned most_shared_bytes;
};

// A launch as ranges of its blocks. They come in the order in which the GPU starts blocks, since
// a block of a scan may wait for the one before it.
class GridSlices {
 public:
  // A slice has at most `blocks` blocks, and one at least. The launch's parameters are copied.
  GridSlices(const KernelLaunch& whole, const KernelCopy& copy, int64_t blocks);
  GridSlices(const GridSlices&) = delete;

  int64_t count() const { return rows_ * per_row_; }
  // It is valid until the next call.
  KernelLaunch slice(int64_t index);

 private:
  KernelLaunch launch_;
  int axis_ = 0;  // A slice has all of the axes below this one, and one place on those above.
  int64_t step_, per_row_, rows_ = 1;
  BlockRange range_;
  std::string values_;
  std::vector<void*> parameters_;
  std::vector<CUlaunchAttribute> attributes_;
};

// Null, or what about the launch itself keeps it whole.
const char* why_launch_stays_whole(const KernelLaunch& launch);

}  // namespace sluice::share
