#include "pipeline/matmul_trials.h"

#include <gtest/gtest.h>

#include <thread>
#include <utility>

#include "graph/builder.h"
#include "runtime/device.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;

// Its kernels and its library do nothing, and one of the two is slow about it.
class TimedGpu : public runtime::Device, public runtime::Library {
 public:
  bool has_slow_kernels = false;
  double slice_seconds = 0;
  int launches = 0;

  loop::Target target() const override { return {true, 2, true}; }
  runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t>,
                               bool) const override {
    return {.name = "kernel", .buffers = kernel.storages(), .tasks = 1};
  }
  // No two share their winners.
  std::string prelude() const override { return name_; }
  std::vector<void*> build(std::span<const runtime::KernelCode* const> kernels) override {
    return std::vector<void*>(kernels.size());
  }
  void launch(const runtime::Launch&, std::span<int64_t>, runtime::Stream) override {
    ++launches;
    if (has_slow_kernels) std::this_thread::sleep_for(2ms);
  }
  runtime::Memory allocate(size_t, runtime::Stream) override {
    return {nullptr, std::make_shared<int>()};
  }
  void transfer(const runtime::Copy&, runtime::Stream) override {}
  bool can_replay(runtime::Stream) const override { return true; }
  runtime::SliceLimits slice_limits(runtime::Stream) const override { return {slice_seconds}; }

  bool takes(const graph::Node&) const override { return true; }
  runtime::Routine prepare(const runtime::Call&) override {
    return [this](auto, auto, auto) {
      if (!has_slow_kernels) std::this_thread::sleep_for(2ms);
    };
  }

 private:
  std::string name_ = std::to_string(std::chrono::system_clock::now().time_since_epoch().count());
};

bool is_generated(const std::shared_ptr<TimedGpu>& gpu, int64_t rows,
                  DType stored = DType::kFloat16) {
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {DType::kFloat16, {rows, 64}});
  const graph::Value weight = cast(graph.add_input("w", {stored, {64, 64}}), DType::kFloat16);
  const CompileOptions options{.environment = {.device = gpu, .library = gpu},
                               .matmuls = Matmuls::kTimed};
  return MatmulTrials(options).wins(*matmul(x, weight));
}

TEST(MatmulTrials, TheQuickerWinsAndIsRemembered) {
  for (const bool has_slow_kernels : {false, true}) {
    const auto gpu = std::make_shared<TimedGpu>();
    gpu->has_slow_kernels = has_slow_kernels;
    EXPECT_EQ(is_generated(gpu, 4), !has_slow_kernels);
    EXPECT_GT(std::exchange(gpu->launches, 0), 0);
    EXPECT_EQ(is_generated(gpu, 4), !has_slow_kernels);
    EXPECT_EQ(gpu->launches, 0);
  }
}

TEST(MatmulTrials, ManyRowsQuantizedWeightsAndJobsBesideAServerAreNotTimed) {
  const auto gpu = std::make_shared<TimedGpu>();
  EXPECT_FALSE(is_generated(gpu, 4096));
  EXPECT_TRUE(is_generated(gpu, 4, DType::kInt8));
  gpu->slice_seconds = 1e-4;
  EXPECT_FALSE(is_generated(gpu, 4));
  EXPECT_EQ(gpu->launches, 0);
}

TEST(MatmulTrials, ByDefaultTheShapeDecides) {
  const auto gpu = std::make_shared<TimedGpu>();
  const auto is_chosen = [&](int64_t rows, int64_t columns, int64_t depth) {
    graph::Graph graph;
    const graph::Value x = graph.add_input("x", {DType::kFloat16, {rows, depth}});
    const graph::Value weight = graph.add_input("w", {DType::kFloat16, {columns, depth}});
    const CompileOptions options{.environment = {.device = gpu, .library = gpu},
                                 .matmuls = Matmuls::kAuto};
    return MatmulTrials(options).wins(*matmul(x, transpose(weight, 0, 1)));
  };
  EXPECT_TRUE(is_chosen(1, 4096, 14336) && is_chosen(16, 10, 512));
  EXPECT_FALSE(is_chosen(1, 10, 1 << 20) || is_chosen(128, 32000, 768));
  EXPECT_EQ(gpu->launches, 0);
}

}  // namespace
}  // namespace sluice
