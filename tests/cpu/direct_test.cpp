#include <gtest/gtest.h>

#include <random>

#include "cpu/direct/matmul.h"
#include "graph/builder.h"
#include "programs.h"
#include "runtime/library_layouts.h"

namespace sluice::cpu::direct {
namespace {

using graph::Value;

// Runs every call as a Matmul.
class AlwaysDirect : public runtime::Library {
 public:
  explicit AlwaysDirect(const TileKernels& kernels) : kernels_(kernels) {}

  bool takes(const graph::Node&) const override { return true; }
  bool reads_row_major_weights() const override { return true; }

  runtime::Routine prepare(const runtime::Call& call) override {
    EXPECT_TRUE(Matmul::covers(call));
    return [matmul = Matmul(call, kernels_), biased = has_bias(call)](auto in, auto out, auto) {
      std::vector<float> scratch(matmul.scratch_floats(), NAN);
      matmul.run(in[0].data, in[1].data, biased ? in[2].data : nullptr, out[0].data,
                 scratch.data());
    };
  }

 private:
  const TileKernels& kernels_;
};

class DirectMatmuls : public ::testing::Test {
 protected:
  int64_t any_of(std::vector<int64_t> choices) { return choices[random_() % choices.size()]; }
  DType any_dtype() { return any_of({0, 1}) ? DType::kFloat32 : DType::kBFloat16; }

  // Each graph has several outputs, as a run of the compiler costs more than they do.
  void check(const std::function<Value(graph::Graph&)>& add_case) {
    if (tile_kernels().empty()) GTEST_SKIP() << "this processor has no tile kernels";
    for (const TileKernels& kernels : tile_kernels()) {
      SCOPED_TRACE(kernels.lanes);
      graph::Graph graph;
      for (int i = 0; i < 24; ++i) graph.add_output(add_case(graph));
      testing::expect_matches_interpreter(std::move(graph), open_device("cpu"),
                                          std::make_shared<AlwaysDirect>(kernels));
    }
  }

 private:
  std::mt19937 random_;
};

TEST_F(DirectMatmuls, MatMulsMatchTheInterpreter) {
  check([&](graph::Graph& graph) {
    const DType dtype = any_dtype();
    const int64_t m = any_of({1, 2, 3, 4, 7, 17, 263}), n = any_of({1, 9, 32, 48, 64, 131});
    const int64_t k = any_of({1, 3, 16, 37, 128, 401});
    const Value wide = graph.add_input("a", {dtype, {m, k + any_of({0, 5})}});
    const Value b = any_of({0, 1}) ? graph.add_input("b", {dtype, {k, n}})
                                   : transpose(graph.add_input("b", {dtype, {n, k}}), 0, 1);
    const Value bias = any_of({0, 1}) ? graph.add_input("bias", {dtype, {n}}) : Value();
    return matmul(slice(wide, 1, 0, k), b, bias);
  });
}

TEST_F(DirectMatmuls, ConvolutionsMatchTheInterpreter) {
  check([&](graph::Graph& graph) {
    const DType dtype = any_dtype();
    const int64_t channels = any_of({2, 3, 16, 128});
    const int64_t outputs = channels == 128 ? 5 : any_of({5, 16, 70});
    const auto pair = [&](std::vector<int64_t> choices) {
      return graph::Ints{any_of(choices), any_of(choices)};
    };
    const graph::Window window{pair({1, 2, 3}), pair({1, 1, 2}), pair({1, 1, 2}), pair({0, 0, 2}),
                               pair({0, 0, 1})};
    const auto image = [&](graph::Shape last) {
      return permute(graph.add_input("image", {dtype, std::move(last)}), {0, 3, 1, 2});
    };
    const int64_t height = window.kernel[0], width = window.kernel[1];
    const Value weight = any_of({0, 1})
                             ? image({outputs, height, width, channels})
                             : graph.add_input("w", {dtype, {outputs, channels, height, width}});
    const Value x = image({any_of({1, 3}), any_of({5, 9}), any_of({5, 12}), channels});
    return conv(x, weight, graph.add_input("bias", {dtype, {outputs}}), window);
  });
}

}  // namespace
}  // namespace sluice::cpu::direct
