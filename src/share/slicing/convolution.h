#pragma once

#include <map>
#include <mutex>

#include "share/slicing/cudnn_engine.h"

namespace sluice::share {

// An execution plan for one convolution whose images don't meet: the forward pass, or the input's
// gradient. The same engine can then run it a few images at a time.
class Convolution : public SlicedPlan {
 public:
  // Null for any other plan, and for one that is too small to cut.
  static std::unique_ptr<Convolution> of(void* library, const Recipe& plan, void* engine_config);

  bool is_safe(const Recipe& plan) const override { return is_safe_in_slices(plan); }
  int execute(const Call& call, const SliceRequest& request) override;

 private:
  Convolution(std::shared_ptr<const Recipe> graph, const Recipe& operation,
              const ConvolutionRoles& roles);

  void* plan_for(const Call& call, int64_t images);
  int run_slice(const Call& call, const Matmul& slice);

  std::shared_ptr<const Recipe> graph_;
  const Recipe* filter_;  // These three stand as A, B and D, whichever way the data flows.
  const Recipe* x_;
  const Recipe* y_;
  Matmul matmul_;
  Cost cost_;
  std::string settings_;
  std::optional<CudnnEngine> engine_;

  std::mutex mutex_;
  std::map<int64_t, std::optional<CudnnDescriptor>> plans_;  // By the number of images.
};

}  // namespace sluice::share
