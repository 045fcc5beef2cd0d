#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cuda/driver.h"
#include "cuda/tiling.h"
#include "runtime/device.h"
#include "runtime/kernel_cache.h"

namespace sluice::cuda {

// A kernel on a GPU. If it has candidates, its first launch times them all on that launch's own
// data, and the cache remembers the winner.
class LoadedKernel {
 public:
  static std::vector<std::unique_ptr<LoadedKernel>> load(
      std::span<const runtime::KernelCode* const> kernels, const Gpu& gpu,
      std::string_view gpu_name);

  CUfunction function() const { return variants_[0].function; }
  // In slices, if the scheduler asks for that.
  void launch(const runtime::Launch& launch, std::span<int64_t> arguments, CUstream stream);

 private:
  struct Variant {
    std::string name;
    CUfunction function = nullptr;
    int threads = 0;
    int cluster = 1;
    int shared_bytes = 0;
    std::optional<int64_t> blocks;  // Unless they depend on symbols.
    int resident_blocks = 1;        // On one multiprocessor.
  };

  void launch_variant(const Variant& variant, runtime::Launch launch, std::span<int64_t> arguments,
                      CUstream stream) const;
  void tune(const runtime::Launch& launch, std::span<int64_t> arguments, CUstream stream);

  std::string name_;
  std::vector<Variant> variants_;
  std::shared_ptr<const runtime::KernelCache> winners_;
  Gpu gpu_;
  std::atomic<size_t> chosen_ = 0;
  std::atomic<bool> needs_tuning_ = false;
};

}  // namespace sluice::cuda
