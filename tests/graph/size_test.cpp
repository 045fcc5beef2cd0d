#include "graph/size.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "sluice/error.h"

namespace sluice::graph {
namespace {

TEST(Size, EqualPolynomialsCompareEqual) {
  const Size a = Size::symbol(0), b = Size::symbol(1);
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(floor_div(a * b * 6 + a * 6, b + 1), a * 6);
  EXPECT_EQ(floor_div(floor_div(a, 2) + 1, 3), floor_div(a + 2, 6));
  EXPECT_EQ(mod(a * 8 + 3, 4), 3);
  EXPECT_EQ(min(a, INT64_MAX), a);
  EXPECT_EQ(max(a + b, a), a + b);
  EXPECT_EQ((a * b * 2 - floor_div(b, 4) + 1).str(), "2*s0*s1 - floor_div(s1, 4) + 1");
}

TEST(Size, RefusesWhatItCannotHold) {
  EXPECT_THROW(Size(INT64_MAX) + 1, InputError);
  EXPECT_THROW(floor_div(Size::symbol(0), 0), InputError);
  EXPECT_THROW(Size::symbol(0).value(), InputError);
  Size growing = Size::symbol(0);
  EXPECT_THROW(
      for (int i = 0; i < 64; ++i) growing = max(growing, Size::symbol(1)) + floor_div(growing, 3),
      UnsupportedError);
}

// A random size, and its value worked out in plain integers.
std::pair<Size, int64_t> random_size(std::mt19937& random, std::span<const int64_t> symbols,
                                     int depth) {
  if (depth == 0) {
    const int pick = static_cast<int>(random() % 12);
    if (pick < 6) return {Size::symbol(pick % 3), symbols[pick % 3]};
    return {pick - 8, pick - 8};
  }
  const auto [a, x] = random_size(random, symbols, depth - 1);
  const auto [b, y] = random_size(random, symbols, static_cast<int>(random() % depth));
  const double ratio = static_cast<double>(x) / static_cast<double>(y);
  switch (random() % (y == 0 ? 5 : 8)) {
    case 0: return {a + b, x + y};
    case 1: return {a - b, x - y};
    case 2: return {a * b, x * y};
    case 3: return {min(a, b), std::min(x, y)};
    case 4: return {max(a, b), std::max(x, y)};
    case 5: return {floor_div(a, b), std::floor(ratio)};
    case 6: return {ceil_div(a, b), std::ceil(ratio)};
    default: return {mod(a, b), x - y * static_cast<int64_t>(std::floor(ratio))};
  }
}

TEST(Size, SimplificationKeepsTheValue) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<int64_t> symbols(3);
    for (int64_t& value : symbols) value = static_cast<int64_t>(random() % 9);
    const auto [size, expected] = random_size(random, symbols, 4);
    ASSERT_EQ(size.evaluate(symbols), expected) << size.str();
    ASSERT_EQ(size.substitute([&](int s) { return symbols[s]; }), expected) << size.str();
  }
}

}  // namespace
}  // namespace sluice::graph
