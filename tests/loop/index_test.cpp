#include <gtest/gtest.h>

#include <random>

#include "loop/expr.h"

namespace sluice::loop {
namespace {

class IndexTest : public ::testing::Test {
  ExprPool pool_;
  ExprPool::Scope scope_{pool_};
};

int64_t value_of(const Index& index, const graph::Ints& variables) {
  int64_t sum = index.offset().value();
  for (const auto& [coefficient, atom] : index.terms()) {
    int64_t value = atom->var >= 0 ? variables[atom->var]
                                   : value_of(atom->base, variables) / atom->divisor.value();
    if (atom->extent) value %= atom->extent->value();
    sum += coefficient.value() * value;
  }
  return sum;
}

TEST_F(IndexTest, FlattenUndoesUnflatten) {
  const Size n = Size::symbol(0), m = Size::symbol(1);
  for (const Shape& sizes : {Shape{4, 1, 6, 5}, Shape{n, 12, m}, Shape{2, n + 1, m, 8}}) {
    const Index position = Index::variable(0, graph::product(sizes));
    EXPECT_EQ(flatten(unflatten(position, sizes), sizes), position);
    const Indices indices = variables(sizes);
    EXPECT_EQ(unflatten(flatten(indices, sizes), sizes), indices);
  }
}

TEST_F(IndexTest, LanesComeOutOfDigitsAndBounds) {
  const Index group = Index::variable(0, 100), lane = Index::variable(1, 8);
  const Index position = group * Size(8) + lane;
  EXPECT_EQ(digit(position, 1, 64), digit(group, 1, 8) * Size(8) + lane);
  EXPECT_EQ(ops::in_range(position - 32, 64)->vars, var_bit(0));
  EXPECT_EQ(ops::in_range(position - 31, 64)->vars, var_bit(0) | var_bit(1));
}

TEST_F(IndexTest, SimplifyingKeepsValuesAndBounds) {
  std::mt19937 random(7);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  for (int trial = 0; trial < 3000; ++trial) {
    // Each index is paired with its value at one point, which is never negative.
    graph::Ints point;
    std::vector<std::pair<Index, int64_t>> made;
    for (int var = 0; var < 3; ++var) {
      const int64_t extent = 2 + below(15);
      made.emplace_back(Index::variable(var, extent), point.emplace_back(below(extent)));
    }
    for (int step = 0; step < 8; ++step) {
      const auto [a, x] = made[below(made.size())];
      const auto [b, y] = made[below(made.size())];
      const int64_t k = 1 + below(8), m = 1 + below(8);
      const std::pair<Index, int64_t> choices[] = {{a * Size(k) + b, x * k + y},
                                                   {digit(a, k, {}), x / k},
                                                   {digit(a, k, m), x / k % m},
                                                   {Index(x + k) - a, k},
                                                   {a - std::min(x, m), x - std::min(x, m)}};
      const auto& [index, value] = made.emplace_back(choices[below(5)]);
      ASSERT_EQ(value_of(index, point), value) << index.str(nullptr);
      ASSERT_LE(index.lowest()->value(), value) << index.str(nullptr);
      ASSERT_GE(index.highest()->value(), value) << index.str(nullptr);
      ASSERT_EQ(value_of(with_same_sign(index - m), point) >= 0, value >= m);
    }
  }
}

TEST_F(IndexTest, EqualExpressionsAreOneNode) {
  const auto doubled_often = [] {
    Expr x = ops::index_value(Index::variable(0, 9));
    for (int i = 0; i < 100; ++i) x = ops::apply(Op::kAdd, {x, x});
    return x;
  };
  EXPECT_EQ(doubled_often(), doubled_often());
  EXPECT_EQ(post_order(doubled_often()).size(), 101);
}

}  // namespace
}  // namespace sluice::loop
