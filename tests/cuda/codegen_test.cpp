// Generated CUDA, checked with no GPU: NVRTC compiles it, and an emulator runs it.

#include "cuda/codegen.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "cuda/compiler.h"
#include "emulated_gpu.h"
#include "graph/builder.h"
#include "graph/transform.h"
#include "programs.h"

namespace sluice::cuda {
namespace {

TEST(CudaCode, CompilesAndMatchesTheInterpreter) {
  for (const auto& [name, build] : testing::test_programs()) {
    SCOPED_TRACE(name);
    testing::expect_matches_interpreter(build(), std::make_shared<EmulatedGpu>(true));
  }
}

graph::Graph normalized_rows(DType dtype, int64_t rows, int64_t length) {
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {dtype, {rows, length}});
  graph.add_output(rms_norm(softmax(x, 1) * 1000, {}, 1, 1e-5));
  return graph;
}

// In a cluster's registers, in its shared memory, and in the registers of one block.
TEST(CudaCode, EveryTilingOfALongRowMatchesTheInterpreter) {
  for (const auto& [dtype, rows, length] : {std::tuple(DType::kFloat16, 1, 24003),
                                            {DType::kFloat16, 2, 24003},
                                            {DType::kFloat16, 2, 24008},
                                            {DType::kFloat32, 2, 24008}}) {
    SCOPED_TRACE(fmt::format("{} by {} of {}", rows, length, dtype));
    testing::expect_matches_interpreter(normalized_rows(dtype, rows, length),
                                        std::make_shared<EmulatedGpu>(true));
  }
}

TEST(CudaCode, TuningChangesNoBit) {
  Tensor x(DType::kFloat32, {8, 4096});
  std::ranges::generate(x.values<float>(), [i = 0]() mutable { return std::sin(++i); });
  std::set<std::vector<float>> results;
  for (size_t choice = 0; choice < 3; ++choice) {
    const auto executable = compile(normalized_rows(DType::kFloat32, 8, 4096),
                                    {{std::make_shared<EmulatedGpu>(false, choice)}});
    results.insert(executable->run(std::array{x})[0].to_vector<float>());
  }
  EXPECT_EQ(results.size(), 1);
}

// Their code is the same, as is that of the casts of all a model's gradients under autocast.
TEST(CudaCode, TunedKernelsThatDifferOnlyInSizeKeepTheirOwnGrids) {
  for (size_t choice = 1; choice < 3; ++choice) {
    SCOPED_TRACE(choice);
    graph::Graph graph;
    for (const int64_t rows : {128, 256}) {
      const auto x = graph.add_input(fmt::format("x{}", rows), {DType::kBFloat16, {rows, 1024}});
      graph.add_output(cast(x, DType::kFloat32));
    }
    testing::expect_matches_interpreter(std::move(graph),
                                        std::make_shared<EmulatedGpu>(false, choice));
  }
}

TEST(CudaCode, RaggedRowsAreReadAndWrittenInWholeWords) {
  graph::Graph graph;
  const graph::Size length = graph.add_symbol("length", 500);
  graph.add_output(softmax(graph.add_input("x", {DType::kFloat16, {64, length}}), 1));
  const std::string source =
      explain(std::move(graph), {{std::make_shared<EmulatedGpu>(false)}}).source;
  EXPECT_NE(source.find("store_lanes("), source.npos);
  EXPECT_EQ(source.find("load("), source.npos);
}

TEST(CudaCode, AFoldedConvolutionMatchesTheInterpreter) {
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {DType::kFloat16, {1, 3, 9, 12}});
  const graph::Value weight = graph.add_input("w", {DType::kFloat16, {2, 3, 5, 3}});
  graph.add_output(
      conv(x, weight, {}, {.strides = {2, 3}, .pad_before = {2, 1}, .pad_after = {2, 0}}));
  EXPECT_EQ(graph::fold_strides(graph).outputs()[0].value->operands[0].size(1), 24);
  testing::expect_matches_interpreter(std::move(graph), std::make_shared<EmulatedGpu>(false));
}

TEST(CudaCode, RandomProgramsMatchTheInterpreter) {
  for (unsigned seed = 100; seed < 108; ++seed) {
    SCOPED_TRACE(seed);
    testing::expect_matches_interpreter(testing::random_program(seed),
                                        std::make_shared<EmulatedGpu>(false));
  }
}

TEST(CudaCode, TheCopyKernelCompilesForOldAndNewGpus) {
  const runtime::KernelCode copier = copy_kernel();
  for (const int capability : {75, 90}) {
    EXPECT_TRUE(compile_kernels(std::array{&copier}, capability)[0].starts_with("\177ELF"));
  }
}

}  // namespace
}  // namespace sluice::cuda
