#pragma once

#include <functional>
#include <optional>

#include "share/slicing/cudnn_descriptor.h"
#include "share/slicing/cudnn_recipe.h"
#include "share/slicing/slicer.h"

namespace sluice::share {

// One of the program's execution plans, which can be run in slices.
class SlicedPlan {
 public:
  // The program's call of cudnnBackendExecute.
  struct Call {
    const char* name;
    cudnnHandle_t handle;
    void* plan;
    const Recipe& pack;
    const std::function<int()>& run_whole;
  };

  virtual ~SlicedPlan() = default;
  // Whether all that the plan sets means the same in slices.
  virtual bool is_safe(const Recipe& plan) const = 0;
  virtual int execute(const Call& call, const SliceRequest& request) = 0;
};

// The engine and knobs of one of the program's plans. They can run its graph on smaller tensors,
// with the same arithmetic.
class CudnnEngine {
 public:
  // Changes a tensor's sizes and strides.
  using Reshape = std::function<void(const Recipe& tensor, std::span<int64_t> sizes,
                                     std::span<int64_t> strides)>;

  // Nothing if cuDNN won't say what the configuration holds.
  static std::optional<CudnnEngine> of(void* library, void* config);

  // Nothing if it can't run those shapes in the workspace of the plan `whole`.
  std::optional<CudnnDescriptor> plan(cudnnHandle_t handle, void* whole, const Recipe& graph,
                                      const Reshape& reshape) const;
  int execute(cudnnHandle_t handle, void* plan, std::span<const int64_t> ids,
              std::span<const void* const> addresses, void* workspace) const;

  // Then each plan takes about a second.
  bool compiles_kernels() const { return compiles_kernels_; }
  std::string key() const;

 private:
  struct Knob {
    cudnnBackendKnobType_t type;
    int64_t value;
  };

  explicit CudnnEngine(void* library) : library_(library) {}

  CudnnDescriptor rebuild(const Recipe& recipe, cudnnHandle_t handle, const Reshape& reshape) const;

  void* library_;
  int64_t index_ = 0;
  std::vector<Knob> knobs_;
  bool compiles_kernels_ = false;
};

}  // namespace sluice::share
