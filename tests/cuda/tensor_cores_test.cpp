// Generated matmuls and attention, on the emulator.

#include <gmock/gmock.h>

#include <random>

#include "emulated_gpu.h"
#include "graph/builder.h"
#include "programs.h"
#include "runtime/plan.h"
#include "support/rounding.h"

namespace sluice::cuda {
namespace {

using graph::Graph;
using graph::Op;
using graph::Size;
using graph::Value;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

constexpr DType kHalf = DType::kFloat16, kBrain = DType::kBFloat16, kFloat = DType::kFloat32;

std::shared_ptr<EmulatedGpu> emulated(int multiprocessors = 2, int capability = 90) {
  return std::make_shared<EmulatedGpu>(false, 0, Gpu{capability, multiprocessors});
}

void expect_right(Graph graph, int multiprocessors = 2, double slack = 1) {
  testing::expect_matches_interpreter(std::move(graph), emulated(multiprocessors), nullptr,
                                      Matmuls::kGenerated, slack);
}

Explanation explained(Graph graph, int multiprocessors = 2) {
  return explain(std::move(graph),
                 {.environment = {emulated(multiprocessors)}, .matmuls = Matmuls::kGenerated});
}

std::vector<std::string> kernel_names(Graph graph, int multiprocessors = 2) {
  std::vector<std::string> names;
  for (const auto& kernel : explained(std::move(graph), multiprocessors).kernels)
    names.push_back(kernel.name);
  return names;
}

Value input(Graph& graph, DType dtype, graph::Shape shape) {
  return graph.add_input({}, {dtype, std::move(shape)});
}

Value matrix(Graph& graph, DType dtype, const Size& rows, const Size& columns, bool is_transposed) {
  return is_transposed ? transpose(input(graph, dtype, {columns, rows}), 0, 1)
                       : input(graph, dtype, {rows, columns});
}

// Its results are about as large as x.
Value linear(Value x, int64_t columns, bool is_transposed = true) {
  const Value weight = matrix(x.graph(), x.dtype(), x.size(-1), columns, is_transposed);
  return matmul(x, weight) * 0.0625;
}

// The half of a decoder's layer that follows attention.
Graph feed_forward(int64_t rows, bool is_transposed = true) {
  Graph graph;
  const Value attended = input(graph, kBrain, {1, rows, 128});
  const Value x = input(graph, kBrain, {1, rows, 256}) + linear(attended, 256, is_transposed);
  const Value normed = rms_norm(x, input(graph, kBrain, {256}), 2, 1e-5);
  const Value gate = elementwise(Op::kSilu, {linear(normed, 72, is_transposed)});
  graph.add_output(x + linear(gate * linear(normed, 72, is_transposed), 256, is_transposed));
  return graph;
}

// Two weights in each byte, and a scale for every 32.
Graph four_bit_layer(int64_t rows) {
  Graph graph;
  const Value bytes = input(graph, DType::kUInt8, {24, 128, 1});
  const Value high = elementwise(Op::kShiftRight, {bytes, full_like(bytes, 4)});
  const Value steps = cast(reshape(graph::concat({bytes & 15, high}, 2), {24, 8, 32}), kHalf) - 8;
  const Value weight = reshape(steps * input(graph, kHalf, {24, 8, 1}), {24, 256});
  graph.add_output(matmul(input(graph, kHalf, {rows, 256}), transpose(weight, 0, 1)));
  return graph;
}

TEST(TensorCores, MatmulsOfAnyShapeAndLayoutMatchTheInterpreter) {
  Graph graph;
  std::mt19937 random(1);
  const auto one_of = [&](std::initializer_list<int64_t> sizes) {
    return sizes.begin()[random() % sizes.size()];
  };
  for (int i = 0; i < 12; ++i) {
    const int64_t rows = one_of({1, 5, 16, 24, 67}), columns = one_of({3, 40, 70});
    const int64_t depth = one_of({1, 13, 72, 264});
    const DType dtype = i % 3 == 0 ? kBrain : kHalf;
    const Value a = matrix(graph, dtype, rows, depth, i & 1);
    const Value b = matrix(graph, dtype, depth, columns, i & 2);
    graph.add_output(matmul(a, b, i & 4 ? input(graph, dtype, {columns}) : Value()));
  }
  expect_right(std::move(graph));
}

TEST(TensorCores, LargeBlocksGoThroughAllTheirStages) {
  Graph graph;
  graph.add_output(linear(input(graph, kHalf, {136, 168}), 128));
  graph.add_output(linear(input(graph, kHalf, {2, 1280}), 136));
  expect_right(std::move(graph));
}

TEST(TensorCores, BatchesAndSymbolicSizesMatchTheInterpreter) {
  Graph graph;
  const Size batch = graph.add_symbol("batch", 1), length = graph.add_symbol("length", 19);
  const Value x = input(graph, kHalf, {batch, length, 16});
  const Value scores = matmul(x, transpose(input(graph, kHalf, {batch, length, 16}), 1, 2));
  graph.add_output(scores);
  graph.add_output(matmul(input(graph, kHalf, {batch, length, length}), x));
  graph.add_output(linear(x, 8));
  expect_right(std::move(graph));
}

TEST(TensorCores, TheNormTheGateAndTheResidualsNeedNoKernelsOfTheirOwn) {
  const auto matmul = StartsWith("sluice_matmul");
  for (const bool is_transposed : {true, false}) {
    EXPECT_THAT(kernel_names(feed_forward(2, is_transposed)), ElementsAre(matmul, matmul, matmul));
    expect_right(feed_forward(is_transposed ? 2 : 11, is_transposed));
  }
  EXPECT_THAT(kernel_names(feed_forward(40)),
              ElementsAre(matmul, StartsWith("sluice_reduce"), matmul, matmul));
  expect_right(feed_forward(40));
}

TEST(TensorCores, ALayerNormJoinsTheThreeMatmulsThatReadIt) {
  const auto build = [] {
    Graph graph;
    const Value x = layer_norm(input(graph, kHalf, {3, 100}) + 3, input(graph, kHalf, {100}),
                               input(graph, kHalf, {100}), 1, 1e-5);
    for (int i = 0; i < 3; ++i) graph.add_output(linear(x, 16));
    return graph;
  };
  EXPECT_THAT(kernel_names(build()), ElementsAre(StartsWith("sluice_matmul")));
  expect_right(build());
}

TEST(TensorCores, MatmulsOfOneInputShareAKernelThatReadsEachWeightWhereItLies) {
  const auto build = [](int64_t rows, bool is_transposed) {
    Graph graph;
    const Value x = input(graph, kHalf, {rows, 136});
    std::vector<Value> results;
    for (const int64_t columns : {64, 8, 24}) {
      const Value weight = matrix(graph, kHalf, 136, columns, is_transposed);
      results.push_back(matmul(x, weight, input(graph, kHalf, {columns})));
    }
    graph.add_output(graph::concat({results[2], results[0], results[1]}, 1));
    return graph;
  };
  for (const auto& [rows, is_transposed] : {std::pair(1, true), {40, true}, {3, false}}) {
    EXPECT_THAT(kernel_names(build(rows, is_transposed)),
                ElementsAre(StartsWith("sluice_matmul"), StartsWith("sluice_pointwise")));
    expect_right(build(rows, is_transposed), 8);
  }
}

TEST(TensorCores, QuantizedWeightsAreReadAtTheirStoredWidth) {
  for (const int64_t rows : {1, 20}) {
    const Explanation explanation = explained(four_bit_layer(rows));
    ASSERT_EQ(explanation.kernels.size(), 1);
    EXPECT_THAT(explanation.source, HasSubstr(rows == 1 ? "u8 in" : "load_lanes"));
    EXPECT_EQ(explanation.kernels[0].bytes, 24 * (128 + 8 * 2) + rows * (256 + 24) * 2);
    expect_right(four_bit_layer(rows));
  }
  Graph graph;
  const Value weight =
      dequantize(input(graph, DType::kInt8, {48, 32}), input(graph, kHalf, {32}), {}, {.axis = 1});
  graph.add_output(matmul(input(graph, kHalf, {4, 48}), weight));
  expect_right(std::move(graph));
}

// One query for each of 8 heads, which share 2 heads of keys.
Graph decoding(const std::optional<int64_t>& length, DType mask_type) {
  Graph graph;
  const Size keys = length ? Size(*length) : graph.add_symbol("keys", 70);
  const Value q = input(graph, kHalf, {1, 8, 1, 32});
  const Value k = input(graph, kHalf, {1, 2, keys, 32}), v = input(graph, kHalf, {1, 2, keys, 32});
  Value mask = input(graph, kHalf, {1, 1, 1, keys});
  if (mask_type == DType::kBool) mask = lt(mask, 0);
  graph.add_output(attention(q, k, v, mask, {.scale = 0.2}));
  return graph;
}

TEST(TensorCores, DecodingSharesOutALongCacheAndReadsEachKeyOnce) {
  const Explanation explanation = explained(decoding(200, kHalf), 8);
  ASSERT_EQ(explanation.kernels.size(), 2);
  EXPECT_THAT(explanation.kernels[0].name, StartsWith("sluice_attention"));
  EXPECT_THAT(explanation.source, HasSubstr("piece = quot<Index>(block, 2)"));
  expect_right(decoding(200, kHalf), 8);
  expect_right(decoding({}, DType::kBool), 8);
}

// Each query sees the keys in a window that ends at its position, which is data.
Graph windowed(int64_t queries) {
  Graph graph;
  const Value q = input(graph, kHalf, {1, 2, queries, 16});
  const Value k = input(graph, kHalf, {1, 2, 400, 16}), v = input(graph, kHalf, {1, 2, 400, 16});
  const graph::Shape shape = {1, 1, queries, 400};
  const Value start = cast(lt(input(graph, kFloat, {1, 1, 1, 1}), 0), DType::kInt64) + 191;
  const Value behind = iota(graph, shape, 2) + start - iota(graph, shape, 3);
  const Value seen = le(full_like(behind, 0), behind) & lt(behind, 129);
  const Value none = full(graph, {kHalf, shape}, 0);
  graph.add_output(
      attention(q, k, v, where(seen, none, full_like(none, -INFINITY)), {.scale = 0.2}));
  return graph;
}

TEST(TensorCores, AMaskOfComparedPositionsHidesWholeTiles) {
  for (const int64_t queries : {1, 130}) {
    EXPECT_THAT(explained(windowed(queries)).source, Not(HasSubstr("return bool(0)")));
    expect_right(windowed(queries), 2, 2);
  }
}

struct Heads {
  int64_t queries, keys, width, value_width;
};

// As flex_attention is spelled out: with a bias and a cap on the scores, some blocks of 64 hidden,
// some wholly visible, and the rest causal. With its gradient, if asked.
Graph flexible(const Heads& heads, bool with_gradient, DType dtype = kHalf) {
  Graph graph;
  const auto [queries, keys, width, value_width] = heads;
  const Value q = input(graph, dtype, {2, queries, width}),
              k = input(graph, dtype, {2, keys, width});
  const Value v = input(graph, dtype, {2, keys, value_width});
  const auto blocks = [&] {
    const Size down = ceil_div(queries, 64), across = ceil_div(keys, 64);
    const Value listed = lt(input(graph, kFloat, {2, down, 1, across, 1}), 0);
    const Value spread =
        reshape(broadcast_to(listed, {2, down, 64, across, 64}), {2, down * 64, across * 64});
    return slice(slice(spread, 1, 0, queries), 2, 0, keys);
  };
  const graph::Shape shape = {2, queries, keys};
  const Value visible = blocks() | (blocks() & le(iota(graph, shape, 2), iota(graph, shape, 1)));
  const Value scores = elementwise(Op::kTanh, {contraction(q, k, {}, kFloat) * 0.1}) * 3 +
                       input(graph, kFloat, {2, 1, keys});
  const Value log_sum = attention_sum(Op::kLogSumExp, visible, scores, {}, kFloat);
  graph.add_output(attention_sum(Op::kSoftmaxSum, visible, scores, v, dtype));
  graph.add_output(cast(log_sum, dtype));
  if (!with_gradient) return graph;

  const Value grad = input(graph, dtype, {2, queries, value_width});
  const Value weights = elementwise(Op::kExp, {scores - maximum(log_sum, -100)});
  const Value grad_scores = weights * contraction(grad, v, {}, kFloat);
  const auto by_key = [&](Value by, Value values) {
    return attention_sum(Op::kWeightedSum, transpose(visible, 1, 2), transpose(by, 1, 2), values,
                         dtype);
  };
  graph.add_output(by_key(weights, grad));
  graph.add_output(by_key(grad_scores, q));
  graph.add_output(attention_sum(Op::kWeightedSum, visible, grad_scores, k, dtype));
  return graph;
}

TEST(TensorCores, AttentionAndItsGradientMatchTheInterpreter) {
  constexpr double kSlack = 5;  // Weights are rounded to halves, and a gradient's terms cancel.
  expect_right(flexible({130, 150, 16, 32}, true), 2, kSlack);
  expect_right(flexible({70, 33, 20, 7}, true, kBrain), 2, kSlack);
  expect_right(flexible({256, 128, 16, 16}, false));
}

TEST(TensorCores, WarpGroupsTakeHeadsOfWholePanels) {
  EXPECT_THAT(explained(flexible({70, 130, 64, 128}, true)).source, Not(HasSubstr(" multiply<")));
  expect_right(flexible({70, 130, 64, 128}, true), 2, 8);
  expect_right(flexible({130, 70, 120, 60}, false, kBrain), 2, 5);
}

TEST(TensorCores, AttentionStoresNoScores) {
  const Explanation explanation = explained(flexible({1024, 1024, 64, 64}, true));
  const auto is_attention = [](const auto& kernel) {
    return kernel.name.starts_with("sluice_att");
  };
  EXPECT_EQ(std::ranges::count_if(explanation.kernels, is_attention), 3);
  EXPECT_THAT(explanation.ir_post_fusion, Not(HasSubstr("1024, 1024]")));
  EXPECT_THAT(explanation.ir_post_fusion, Not(HasSubstr("Contraction")));
}

TEST(TensorCores, WhatHasNoKernelIsDecomposed) {
  expect_right(flexible({20, 24, 8, 8}, true, kFloat));
  testing::expect_matches_interpreter(flexible({20, 24, 8, 8}, false), emulated(2, 75));
}

class EachArchitecture : public ::testing::TestWithParam<int> {};

// The widest heads and the largest blocks need the most shared memory.
TEST_P(EachArchitecture, CompilesKernelsThatFitItsSharedMemory) {
  const Gpu gpu{GetParam(), 2};
  const auto device = std::make_shared<EmulatedGpu>(false, 0, gpu);
  const auto kernels_of = [&](Graph graph) {
    const loop::Schedule schedule = compile_to_schedule(
        std::move(graph), {.environment = {device}, .matmuls = Matmuls::kGenerated});
    std::vector<runtime::KernelCode> codes = runtime::generate_kernels(schedule, *device);
    std::erase_if(codes, [](const auto& code) { return code.shared_bytes == 0; });
    for (const runtime::KernelCode& code : codes) EXPECT_LE(code.shared_bytes, gpu.shared_bytes());
    return codes;
  };
  EXPECT_EQ(kernels_of(flexible({512, 512, 256, 256}, true)).size(), 4);
  EXPECT_EQ(kernels_of(feed_forward(512)).size(), 3);

  runtime::KernelCode all{.source = kernels_of(decoding(64, kHalf))[0].source +
                                    kernels_of(feed_forward(1))[1].source +
                                    kernels_of(four_bit_layer(20))[0].source +
                                    kernels_of(flexible({64, 64, 64, 64}, false))[0].source};
  all.name = "all_" + runtime::digest(all.source);
  EXPECT_THAT(compile_kernels(std::array{&std::as_const(all)}, gpu.capability)[0],
              StartsWith("\177ELF"));
}

INSTANTIATE_TEST_SUITE_P(TensorCores, EachArchitecture,
                         ::testing::Values(80, 86, 89, 90, 100, 120));

}  // namespace
}  // namespace sluice::cuda
