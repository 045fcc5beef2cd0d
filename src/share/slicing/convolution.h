#pragma once

#include <map>
#include <mutex>

#include "share/slicing/cudnn_descriptor.h"
#include "share/slicing/cudnn_recipe.h"
#include "share/slicing/slicer.h"

namespace sluice::share {

// An execution plan for one convolution whose images don't meet: the forward pass, or the input's
// gradient. The same engine can then run it a few images at a time.
class Convolution {
 public:
  // Null for any other plan, and for one that is too small to cut.
  static std::unique_ptr<Convolution> of(void* library, const Recipe& plan, void* engine_config);

  // `run_whole` is the program's own call, whose variant pack is `pack`.
  int execute(const char* name, cudnnHandle_t handle, void* plan, const Recipe& pack,
              const std::function<int()>& run_whole, const SliceRequest& request);

 private:
  struct Knob {
    cudnnBackendKnobType_t type;
    int64_t value;
  };

  Convolution(void* library, std::shared_ptr<const Recipe> graph, const Recipe& operation,
              const ConvolutionRoles& roles);

  bool read_engine(void* config);
  CudnnDescriptor rebuild(const Recipe& recipe, cudnnHandle_t handle, int64_t images) const;
  CudnnDescriptor make_plan(cudnnHandle_t handle, int64_t images) const;
  void* plan_for(cudnnHandle_t handle, void* whole, int64_t images);
  int run_slice(cudnnHandle_t handle, void* whole, void* workspace, const Matmul& slice);

  void* library_;
  std::shared_ptr<const Recipe> graph_;
  const Recipe* filter_;  // These three stand as A, B and D, whichever way the data flows.
  const Recipe* x_;
  const Recipe* y_;
  Matmul matmul_;
  Cost cost_;
  std::string settings_;
  int64_t engine_ = 0;
  std::vector<Knob> knobs_;

  std::mutex mutex_;
  std::map<int64_t, std::optional<CudnnDescriptor>> plans_;  // By the number of images.
};

}  // namespace sluice::share
