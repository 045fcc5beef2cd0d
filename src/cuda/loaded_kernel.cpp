#include "cuda/loaded_kernel.h"

#include <algorithm>
#include <cmath>

#include "cuda/compiler.h"
#include "cuda/slicing.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::cuda {
namespace {

using runtime::KernelCode;

class Event {
 public:
  explicit Event(CUstream stream) {
    check(driver().cuEventCreate(&event_, CU_EVENT_DEFAULT), "can't create an event");
    driver().cuEventRecord(event_, stream);
  }
  Event(const Event&) = delete;
  ~Event() { driver().cuEventDestroy(event_); }

  float milliseconds_since(const Event& start) const {
    float elapsed = 0;
    check(driver().cuEventSynchronize(event_), "the GPU failed");
    check(driver().cuEventElapsedTime(&elapsed, start.event_, event_), "can't time a kernel");
    return elapsed;
  }

 private:
  CUevent event_ = nullptr;
};

// The kernel and its candidates, or only the one that has won before.
std::vector<const KernelCode*> contenders(const KernelCode& kernel,
                                          const runtime::KernelCache& winners) {
  std::vector<const KernelCode*> all = {&kernel};
  for (const KernelCode& candidate : kernel.candidates) all.push_back(&candidate);
  if (kernel.candidates.empty()) return all;
  const auto winner =
      std::ranges::find(all, winners.read(kernel.name).value_or(""), &KernelCode::name);
  return winner == all.end() ? all : std::vector{*winner};
}

CUfunction load_function(const std::string& cubin, const std::string& name) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(driver().cuModuleLoadData(&module, cubin.data()), "can't load a kernel");
  check(driver().cuModuleGetFunction(&function, module, name.c_str()), "can't load a kernel");
  return function;
}

}  // namespace

std::vector<std::unique_ptr<LoadedKernel>> LoadedKernel::load(
    std::span<const KernelCode* const> kernels, const Gpu& gpu, std::string_view gpu_name) {
  const auto winners = std::make_shared<const runtime::KernelCache>(gpu_name, ".winner");
  std::vector<std::unique_ptr<LoadedKernel>> loaded;
  std::vector<const KernelCode*> codes;
  for (const KernelCode* kernel : kernels) {
    LoadedKernel& entry = *loaded.emplace_back(std::make_unique<LoadedKernel>());
    for (const KernelCode* code : contenders(*kernel, *winners)) {
      codes.push_back(code);
      entry.variants_.push_back({code->name, nullptr, code->threads, code->cluster,
                                 code->shared_bytes, code->tasks.constant()});
    }
    entry.name_ = kernel->name;
    entry.winners_ = winners;
    entry.gpu_ = gpu;
    entry.needs_tuning_ = entry.variants_.size() > 1;
  }
  const std::vector<std::string> cubins = compile_kernels(codes, gpu.capability);
  auto cubin = cubins.begin();
  for (const auto& entry : loaded) {
    for (Variant& variant : entry->variants_) {
      variant.function = load_function(*cubin++, variant.name);
      if (variant.shared_bytes > 0) {
        check(driver().cuFuncSetAttribute(variant.function,
                                          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          variant.shared_bytes),
              "can't load a kernel");
      }
      check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &variant.resident_blocks, variant.function, variant.threads, variant.shared_bytes),
            "can't load a kernel");
    }
  }
  return loaded;
}

void LoadedKernel::launch(const runtime::Launch& launch, std::span<int64_t> arguments,
                          CUstream stream) {
  // Beside a higher client, timings would be wrong and whole launches would be in its way.
  if (needs_tuning_ && launch.slice_seconds == 0 && !is_capturing(stream) &&
      needs_tuning_.exchange(false)) {
    tune(launch, arguments, stream);
  }
  launch_variant(variants_[chosen_], launch, arguments, stream);
}

void LoadedKernel::launch_variant(const Variant& variant, runtime::Launch launch,
                                  std::span<int64_t> arguments, CUstream stream) const {
  constexpr int64_t kMaxGrid = int64_t{1} << 30;
  // A longer kernel gains nothing that can be measured from starting early.
  constexpr int64_t kMostOverlappedBytes = 128 << 20;
  if (variant.name != name_) launch.tasks = *variant.blocks;
  launch.threads = variant.threads;
  launch.cluster = variant.cluster;

  int64_t first_block = 0;
  thread_local std::vector<void*> parameters;
  parameters.clear();
  for (int64_t& argument : arguments) parameters.push_back(&argument);
  parameters.push_back(&first_block);
  parameters.push_back(&launch.bad_index);  // Only a kernel that checks indices takes it.
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{1, 1, 1, static_cast<unsigned>(launch.threads), 1, 1, 0, stream, &overlap};
  config.sharedMemBytes = variant.shared_bytes;
  config.numAttrs =
      launch.may_overlap && gpu_.capability >= 90 && launch.work.bytes <= kMostOverlappedBytes;

  const int64_t slice =
      std::min(blocks_per_slice(launch, gpu_.multiprocessors, variant.resident_blocks), kMaxGrid);
  for (; first_block < launch.tasks; first_block += slice) {
    config.gridDimX = std::min(slice, launch.tasks - first_block);
    declare_cost(launch.work, 1.0 * config.gridDimX / launch.tasks);
    check(driver().cuLaunchKernelEx(&config, variant.function, parameters.data(), nullptr),
          "can't launch a kernel");
  }
}

void LoadedKernel::tune(const runtime::Launch& launch, std::span<int64_t> arguments,
                        CUstream stream) {
  constexpr int kRounds = 3;
  std::vector<float> best(variants_.size(), INFINITY);
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < variants_.size(); ++i) {
      // The first launch keeps the GPU busy while the timed one is enqueued.
      launch_variant(variants_[i], launch, arguments, stream);
      const Event start(stream);
      launch_variant(variants_[i], launch, arguments, stream);
      best[i] = std::min(best[i], Event(stream).milliseconds_since(start));
    }
  }
  for (size_t i = 0; i < variants_.size(); ++i) {
    const Variant& variant = variants_[i];
    log::debug("{}: {} takes {:.4f} ms as {} blocks of {} threads", name_, variant.name, best[i],
               *variant.blocks, variant.threads);
  }
  chosen_ = std::ranges::min_element(best) - best.begin();
  winners_->write({&name_, 1}, variants_[chosen_].name);
}

}  // namespace sluice::cuda
