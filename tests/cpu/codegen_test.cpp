#include <gmock/gmock.h>

#include <cmath>

#include "graph/builder.h"
#include "programs.h"

namespace sluice::cpu {
namespace {

using graph::Op;

TEST(CpuCode, MatchesTheInterpreter) {
  for (const auto& [name, build] : testing::test_programs()) {
    SCOPED_TRACE(name);
    testing::expect_matches_interpreter(build(), open_device("cpu"));
  }
}

TEST(CpuCode, RandomProgramsMatchTheInterpreter) {
  for (unsigned seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    testing::expect_matches_interpreter(testing::random_program(seed), open_device("cpu"));
  }
}

// These are large enough to run in strips and in groups of rows, with and without a remainder.
TEST(CpuCode, StreamedReductionsMatchTheInterpreter) {
  graph::Graph graph;
  const graph::Size length = graph.add_symbol("length", 1216), rows = graph.add_symbol("rows", 32);
  for (const graph::Shape& shape : {graph::Shape{35, 2100}, {2, rows, length}, {128, 512}}) {
    const graph::Value x = graph.add_input("x", {DType::kFloat32, shape});
    graph.add_output(softmax(x, -1));
    graph.add_output(reduce(graph::Reducer::kSum, x * x, {-2}));
  }
  const graph::Value table = graph.add_input("table", {DType::kInt64, {50, 700}});
  graph.add_output(reduce(graph::Reducer::kArgMax, table, {1}));
  graph.add_output(reduce(graph::Reducer::kMin, table, {0}));
  testing::expect_matches_interpreter(std::move(graph), open_device("cpu"));
}

TEST(CpuCode, OwnMathFunctionsAreGoodToThreeUlps) {
  std::vector<float> xs = {0.f, -0.f, INFINITY, -INFINITY, NAN, 88.7f, 88.8f, -103.f, -110.f};
  // Floats that are nearest to multiples of pi / 2.
  xs.insert(xs.end(),
            {0x1.921fb6p0f, 0x1.921fb6p1f, 0x1.f9cbe2p7f, 0x1.47d0fep34f, 0x1.f37c8ap95f});
  for (uint64_t bits = 1; bits < uint64_t{1} << 32; bits += 40009) {
    xs.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  const std::vector<std::pair<Op, double (*)(double)>> functions = {
      {Op::kExp, std::exp},     {Op::kLog, std::log},   {Op::kLog2, std::log2},
      {Op::kLog10, std::log10}, {Op::kTanh, std::tanh}, {Op::kErf, std::erf},
      {Op::kSin, std::sin},     {Op::kCos, std::cos}};
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {DType::kFloat32, {std::ssize(xs)}});
  for (const auto& [op, exact] : functions) graph.add_output(elementwise(op, {x}));
  const std::vector<Tensor> results = compile(std::move(graph), {{open_device("cpu")}})
                                          ->run(std::vector{Tensor::of({std::ssize(xs)}, xs)});

  for (size_t f = 0; f < functions.size(); ++f) {
    for (size_t i = 0; i < xs.size(); ++i) {
      const auto wanted = static_cast<float>(functions[f].second(xs[i]));
      const float got = results[f].values<float>()[i];
      if (std::isnan(wanted) && std::isnan(got)) continue;
      const int64_t ulps = int64_t{std::bit_cast<int32_t>(got)} - std::bit_cast<int32_t>(wanted);
      ASSERT_LE(std::abs(ulps), 3) << format_as(functions[f].first) << " of " << xs[i];
    }
  }
}

TEST(CpuCode, SixteenBitFloatsConvertAsTensorsDo) {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < 1 << 20; high += 3) bits.push_back(high << 12 | (high & 4) / 4);
  const Tensor floats =
      Tensor::copy_of(DType::kFloat32, {std::ssize(bits)}, std::as_bytes(std::span(bits)));
  for (const DType half : {DType::kFloat16, DType::kBFloat16}) {
    graph::Graph graph;
    graph.add_output(cast(cast(graph.add_input("x", {DType::kFloat32, {floats.numel()}}), half),
                          DType::kFloat64));
    const Tensor result = compile(std::move(graph), {{open_device("cpu")}})->run({&floats, 1})[0];
    const std::vector<double> got = result.to_vector<double>();
    const std::vector<double> wanted = floats.cast(half).to_vector<double>();
    for (size_t i = 0; i < got.size(); ++i) {
      ASSERT_TRUE(got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) << bits[i];
    }
  }
}

TEST(CpuCode, AnIndexOutOfRangeIsAnError) {
  graph::Graph graph;
  const graph::Value table = graph.add_input("table", {DType::kFloat32, {4}});
  graph.add_output(take(table, graph.add_input("picks", {DType::kInt64, {2}}), 0));
  const auto executable = compile(std::move(graph), {{open_device("cpu")}});
  const auto pick = [&](int64_t index) {
    const std::vector inputs = {Tensor::of<float>({4}, {1, 2, 3, 4}),
                                Tensor::of<int64_t>({2}, {0, index})};
    return executable->run(inputs)[0].to_vector<float>()[1];
  };
  EXPECT_EQ(pick(-4), 1);
  for (const int64_t bad : {int64_t{4}, int64_t{-5}, INT64_MAX, INT64_MIN})
    EXPECT_THROW(pick(bad), InputError);
}

}  // namespace
}  // namespace sluice::cpu
