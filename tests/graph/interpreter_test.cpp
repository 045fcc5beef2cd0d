#include "graph/interpreter.h"

#include <gmock/gmock.h>

#include <cmath>

#include "graph/builder.h"
#include "graph/transform.h"

// tests/torch/test_opinfo.py compares the interpreter with PyTorch. These are the corners that
// PyTorch's ops don't reach.
namespace sluice::graph {
namespace {

using testing::ElementsAre;

class Interpreter : public testing::Test {
 protected:
  template <class T = float>
  Value given(Ints shape, std::vector<T> values) {
    return constant(graph_, Tensor::of<T>(std::move(shape), values));
  }

  Value counting(const Shape& shape) {
    return cast(reshape(iota(graph_, {product(shape)}, 0), shape), DType::kFloat32);
  }

  // Checks on the way that decomposing changes nothing.
  std::vector<double> run(Value value) {
    graph_.add_output(value);
    const auto result = interpret(graph_, {}).back().to_vector<double>();
    EXPECT_EQ(interpret(decompose(graph_), {}).back().to_vector<double>(), result);
    return result;
  }

 private:
  Graph graph_;
};

TEST_F(Interpreter, IntegersWrapAndNeverTrap) {
  const Value a = given<int32_t>({3}, {INT32_MIN, 7, 7}), b = given<int32_t>({3}, {-1, -2, 0});
  EXPECT_THAT(run(a / b), ElementsAre(INT32_MIN, -3, 0));
  EXPECT_THAT(run(elementwise(Op::kFloorDiv, {a, b})), ElementsAre(INT32_MIN, -4, 0));
  EXPECT_THAT(run(given<uint8_t>({1}, {200}) * 2), ElementsAre(144));
  EXPECT_THAT(run(given<uint64_t>({1}, {UINT64_MAX}) % 10), ElementsAre(5));
}

TEST_F(Interpreter, NanIsTheExtreme) {
  EXPECT_THAT(run(reduce(Reducer::kArgMin, given({4}, {1, NAN, 0, NAN}), {0})), ElementsAre(1));
  EXPECT_THAT(run(reduce(Reducer::kArgMax, given({3}, {1, 2, 2}), {0})), ElementsAre(1));
}

TEST_F(Interpreter, TakesFromTheEndAndRefusesPastIt) {
  const Value x = counting({2, 3});
  EXPECT_THAT(run(take(x, given<int32_t>({2}, {-1, 0}), 1)), ElementsAre(2, 0, 5, 3));
  EXPECT_THROW(run(take(x, given<int32_t>({1}, {3}), 1)), InputError);
}

TEST_F(Interpreter, MatmulsCoverPartialTiles) {
  const auto sums = run(matmul(counting({5, 300}) % 3, counting({300, 19}) % 5, counting({19})));
  double last = 18;
  for (int k = 0; k < 300; ++k) last += (4 * 300 + k) % 3 * ((k * 19 + 18) % 5);
  EXPECT_EQ(sums.back(), last);
}

TEST_F(Interpreter, WindowsMayBeLopsided) {
  const Value x = counting({1, 1, 4}) + 1, weight = given({1, 1, 2}, {1, 10});
  EXPECT_THAT(run(conv(x, weight, {}, {.pad_before = {0}, .pad_after = {1}})),
              ElementsAre(21, 32, 43, 4));
  EXPECT_THAT(
      run(conv_transpose(x, weight, {}, {.strides = {2}, .pad_before = {1}, .pad_after = {-1}})),
      ElementsAre(10, 2, 20, 3, 30, 4, 40, 0));
  EXPECT_THAT(run(avg_pool(x, {.kernel = {2}, .dilations = {2}, .pad_before = {1}})),
              ElementsAre(2, 2, 3));
}

TEST_F(Interpreter, QuantizesInBlocksAndSaturates) {
  const Value scale = given({2}, {2, 0.5}), zero = given<int8_t>({2}, {0, 1});
  const Quantizing four_bits{.block_size = 2, .bits = 4};
  const Value q = quantize(given({3}, {5, -100, 9}), scale, zero, four_bits);
  EXPECT_THAT(run(q), ElementsAre(2, -8, 7));
  EXPECT_THAT(run(dequantize(q, scale, zero, four_bits)), ElementsAre(4, -16, 3));
}

TEST_F(Interpreter, ABlindQueryGivesZeros) {
  const Value ones = counting({1, 1, 2, 1}) * 0 + 1;
  const Value mask = lt(counting({2, 2}), 2);
  EXPECT_THAT(run(attention(ones, ones, given({1, 1, 2, 1}, {2, 4}), mask, {})), ElementsAre(3, 0));
}

}  // namespace
}  // namespace sluice::graph
