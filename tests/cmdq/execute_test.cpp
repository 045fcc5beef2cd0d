#include "cmdq/simulator/execute.h"

#include <cmath>
#include <random>

#include "cmdq/checker/rules.h"
#include "queues.h"

namespace sluice::cmdq {
namespace {

using testing::FloatNear;
using testing::Pointwise;
using Reals = std::vector<float>;

class Execute : public testing::Test {
 protected:
  // Puts values in fresh SPM.
  Operand put(const Reals& values, Operand like = {.type = Type::kFloat32}) {
    like.bank = 0;
    like.offset = std::exchange(used_, used_ + 4 * std::ssize(values));
    memory_.write(like, {std::ssize(values)}, values.data());
    return like;
  }

  Reals get(Operand operand, int64_t count) {
    operand.strides = {};
    const auto values = memory_.read(operand, {count});
    return {values.get(), values.get() + count};
  }

  void run(Opcode opcode, const Command& command) {
    check_entry(entry_of(opcode, command), edge_hardware(), 0);
    execute(entry_of(opcode, command), memory_);
  }

  Reals apply(Opcode opcode, Vector vector, int64_t count = 0) {
    vector.out = in_bank(1, 0, Type::kFloat32);
    run(opcode, vector);
    return get(vector.out, count ? count : vector.shape.product());
  }

  Reals random_levels(int64_t count, Type type) {
    Reals values(count);
    for (float& value : values)
      value = float(lowest(type) + int64_t(random_() % (1u << bits_of(type))));
    return values;
  }

  Memory memory_{edge_hardware(), 4096};
  std::mt19937 random_{7};
  int64_t used_ = 0;
};

auto close_to(const Reals& expected) { return Pointwise(FloatNear(1e-5), expected); }

TEST_F(Execute, PacksFromTheLowBitsRoundsToEvenAndSaturates) {
  const Operand nibbles = put({1, -2, 2.5, 100}, {.type = Type::kInt4});
  EXPECT_EQ(memory_.of(nibbles)[0], std::byte{0xE1});
  EXPECT_THAT(get(nibbles, 4), ElementsAre(1, -2, 2, 7));
  EXPECT_THAT(get(put({-9, -1, 0, 9, 1}, {.type = Type::kInt2}).advanced(1), 4),
              ElementsAre(-1, 0, 1, 1));
  EXPECT_THAT(get(put({-1, 0.75, 500}, {.scale = 0.5, .zero_point = -128}), 3),
              ElementsAre(0, 1, 127.5));
  EXPECT_THAT(get(put({1e9, -INFINITY, 2049}, {.type = Type::kFloat16}), 3),
              ElementsAre(65504, -INFINITY, 2048));
}

TEST_F(Execute, CopiesPackedElementsWithoutTouchingTheirNeighbours) {
  const Operand from = put({1, 2, 3}, {.type = Type::kInt4}),
                to = put(Reals(8, -1), {.type = Type::kInt4});
  run(Opcode::kCopy, Move{{3}, from, to});
  run(Opcode::kCopy, Move{{2}, from, to.advanced(5)});
  EXPECT_THAT(get(to, 8), ElementsAre(1, 2, 3, -1, -1, 1, 2, -1));
}

TEST_F(Execute, MultipliesIntegersExactlyAtEveryWidth) {
  constexpr int32_t m = 5, n = 7, k = 1203;
  for (const auto& [activations, weights] : {std::pair(Type::kInt8, Type::kInt8),
                                             {Type::kInt8, Type::kInt4},
                                             {Type::kInt4, Type::kInt2},
                                             {Type::kInt16, Type::kInt8}}) {
    used_ = 0;
    const Reals a = random_levels(m * k, activations), w = random_levels(k * n, weights);
    Product product{m,
                    n,
                    k,
                    put(a, {.type = activations}),
                    put(w, {.type = weights}),
                    in_bank(1, 0, Type::kInt32)};
    product.ifm.zero_point = -7;
    // In two slices of k, the second adding to the first.
    product.ifm.strides = {k, 1};
    product.k = 1101;
    run(Opcode::kGemm, product);
    product.ifm = product.ifm.advanced(1101);
    product.wgt = product.wgt.advanced(1101 * n);
    product.k = k - 1101;
    product.partial = product.ofm;
    run(Opcode::kGemm, product);
    for (int i = 0; i < m * n; ++i) {
      int64_t sum = 0;
      for (int s = 0; s < k; ++s) sum += int64_t(a[i / n * k + s] + 7) * int64_t(w[s * n + i % n]);
      ASSERT_EQ(load_integer(memory_.of(product.ofm), Type::kInt32, i), sum);
    }
  }
}

TEST_F(Execute, AppliesGroupScalesZeroPointsAndTheEpilogue) {
  const Product product{.m = 1,
                        .n = 2,
                        .k = 3,
                        .ifm = put({1, 2, 3}, {.scale = 0.5}),
                        .wgt = put({1, -1, 2, -2, 3, -3}, {.type = Type::kInt4}),
                        .ofm = in_bank(1, 0, Type::kFloat32),
                        .partial = put({100, 0}),
                        .bias = put({0.25, 1}),
                        .scales = put({1, 1, 10, 10}),
                        .zero_points = put({0, 0, 1, 0}),
                        .group_size = 2,
                        .alpha = 2,
                        .clamp = {.low = -50}};
  run(Opcode::kGemm, product);
  EXPECT_THAT(get(product.ofm, 2), ElementsAre(100 + 2 * (5 + 10 * 6) + 0.25, -50));
}

TEST_F(Execute, TakesKeysRowByRowInQkt) {
  const Product scores{1, 2, 2, put({1, 10}), put({1, 2, 3, 4}), in_bank(1, 0, Type::kFloat32)};
  run(Opcode::kQkt, scores);
  EXPECT_THAT(get(scores.ofm, 2), ElementsAre(21, 43));
  run(Opcode::kAv, scores);
  EXPECT_THAT(get(scores.ofm, 2), ElementsAre(31, 42));
}

TEST_F(Execute, GathersRowsAndRefusesABadIndex) {
  const Reals table{0, 1, 10, 11, 20, 21};
  memory_.write(in_bank(kDram), {6}, table.data());
  Transfer gather{.shape = {2, 2},
                  .spm = in_bank(1),
                  .index = put({-1, 1}, {.type = Type::kInt32}),
                  .table_rows = 3};
  run(Opcode::kGather, gather);
  EXPECT_THAT(get(gather.spm, 4), ElementsAre(20, 21, 10, 11));
  gather.index = put({0, 3}, {.type = Type::kInt32});
  EXPECT_THAT(refusal([&] { run(Opcode::kGather, gather); }), HasSubstr("index 3 is outside"));
}

TEST_F(Execute, PadsIm2colWithTheZeroPoint) {
  const Move move{
      .shape = {1, 2, 1},
      .in = put({1, 2, 3, 4, 5, 6}, {.zero_point = 9}),
      .out = {.bank = 1, .zero_point = 9},
      .window = {.in_h = 2, .in_w = 3, .kernel_h = 2, .kernel_w = 3, .stride_w = 2, .pad_left = 1}};
  run(Opcode::kIm2col, move);
  EXPECT_THAT(get(move.out, 12), ElementsAre(0, 1, 2, 0, 4, 5, 2, 3, 0, 5, 6, 0));
}

TEST_F(Execute, SlidesWindows) {
  Vector vector{.shape = {1, 2, 1},
                .in = put({-1, -2, -6}),
                .window = {.in_w = 3, .kernel_w = 2, .stride_w = 2, .pad_left = 1}};
  EXPECT_THAT(apply(Opcode::kMaxPool, vector), ElementsAre(-1, -2));
  EXPECT_THAT(apply(Opcode::kAveragePool, vector), ElementsAre(-1, -4));
  vector.window.counted_left = 1;
  EXPECT_THAT(apply(Opcode::kAveragePool, vector), ElementsAre(-0.5, -4));
  vector.in2 = put({10, 1});
  vector.scales = put({2});
  vector.in3 = put({100});
  EXPECT_THAT(apply(Opcode::kDepthwise, vector), ElementsAre(98, 48));
}

TEST_F(Execute, BroadcastsAndKeepsIndicesExact) {
  Operand column = put({10, 20});
  column.strides = {1, 0};
  EXPECT_THAT(apply(Opcode::kAdd, {.shape = {2, 2}, .in = put({1, 2, 3, 4}), .in2 = column}),
              ElementsAre(11, 12, 23, 24));
  const Operand index = in_bank(2, 0, Type::kInt32);
  const double large = 2'000'000'001;
  memory_.write(index, {1}, &large);
  run(Opcode::kAdd, Vector{.shape = {1}, .in = index, .out = index, .beta = 2});
  EXPECT_EQ(load_integer(memory_.of(index), Type::kInt32, 0), 2'000'000'003);
}

TEST_F(Execute, NormalizesReducesAndRotates) {
  const Operand x = put({1, 7, 3, -3});
  EXPECT_THAT(apply(Opcode::kLayerNorm,
                    {.shape = {2, 2}, .in = x, .in2 = put({2, 3}), .in3 = put({0, 10}), .eps = 0}),
              close_to({-2, 13, 2, 7}));
  EXPECT_THAT(apply(Opcode::kRmsNorm, {.shape = {2, 2}, .in = x, .eps = 0}),
              close_to({0.2, 1.4, 1, -1}));
  EXPECT_THAT(apply(Opcode::kReduceSum, {.shape = {2, 2}, .in = x, .alpha = 0.5}, 2),
              ElementsAre(4, 0));
  EXPECT_THAT(apply(Opcode::kReduceMin, {.shape = {4}, .in = x}, 1), ElementsAre(-3));
  Vector quarter_turn{.shape = {4}, .in = x, .in2 = put(Reals(4, 0)), .in3 = put(Reals(4, 1))};
  EXPECT_THAT(apply(Opcode::kRotary, quarter_turn), ElementsAre(-3, 3, 1, 7));
  quarter_turn.interleaved = true;
  EXPECT_THAT(apply(Opcode::kRotary, quarter_turn), ElementsAre(-7, 1, 3, 3));
}

TEST_F(Execute, MasksSoftmaxCausallyWhateverTheMaskedScoresHold) {
  const Vector softmax{
      .shape = {3, 2}, .in = put({NAN, NAN, 5, NAN, 1e30, 1e30}), .causal_offset = -1};
  EXPECT_THAT(apply(Opcode::kSoftmax, softmax), ElementsAre(0, 0, 1, 0, 0.5, 0.5));
}

TEST_F(Execute, OnlineSoftmaxMatchesTheWholeOne) {
  const Operand scores = put({0.5, -1, 3, 2}), state = put({NAN, NAN, NAN});
  const Reals whole = apply(Opcode::kSoftmax, {.shape = {4}, .in = scores});
  const Reals a =
      apply(Opcode::kSoftmax, {.shape = {2}, .in = scores, .state = state, .first = true});
  const Reals b = apply(Opcode::kSoftmax, {.shape = {2}, .in = scores.advanced(2), .state = state});
  const float sum = get(state, 3)[1], rescale = get(state, 3)[2];
  EXPECT_THAT(whole,
              close_to({a[0] * rescale / sum, a[1] * rescale / sum, b[0] / sum, b[1] / sum}));
}

TEST_F(Execute, AppendsRealTokensAtThePosition) {
  const CacheTransfer append{.base = 8,
                             .t_max = 4,
                             .head_dim = 2,
                             .t_len = 3,
                             .d_len = 2,
                             .spm = put({1, 2, 3, 4, 5, 6}, {.type = Type::kInt4}),
                             .at_position = true};
  execute(resolve({.opcode = Opcode::kKvStore, .command = append, .head = 1}, {1, 2}), memory_);
  EXPECT_THAT(get(in_bank(kDram, 8 + 4, Type::kInt4), 8), ElementsAre(0, 0, 1, 2, 3, 4, 0, 0));
}

}  // namespace
}  // namespace sluice::cmdq
