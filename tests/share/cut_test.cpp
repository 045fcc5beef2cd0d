#include "share/cut.h"

#include <gtest/gtest.h>

#include <random>

namespace sluice::share {
namespace {

// A persistent kernel with tiles of 320 by 128, on 132 SMs.
std::optional<int64_t> persistent_blocks(const Product& part) {
  return std::min<int64_t>(132, (part.m + 319) / 320 * ((part.n + 127) / 128) * part.batch);
}

TEST(Cut, SlicesAreWholeWaves) {
  const Product product{8192, 8192, 8192};
  const auto cut = choose_cut(product, {1400us, 100us, 132, 0}, persistent_blocks);
  ASSERT_TRUE(cut);
  EXPECT_EQ(cut->slices, 13);
  EXPECT_GE(persistent_blocks(cut->slice(product, 0)), 128);
}

TEST(Cut, BlocksThatOnlyPadAGridDoNotCount) {
  // Tiles of 128 by 256. As in CUTLASS, the rows' tiles come in groups of up to eight.
  const auto padded_blocks = [](const Product& part) -> std::optional<int64_t> {
    const int64_t tiles = (part.m + 127) / 128;
    const int64_t group = tiles >= 6 ? 8 : tiles >= 3 ? 4 : tiles;
    return (tiles + group - 1) / group * group * ((part.n + 255) / 256);
  };
  const auto cut = choose_cut({768, 50257, 8192}, {4500us, 500us, 132, 0}, padded_blocks);
  ASSERT_TRUE(cut);
  EXPECT_EQ(cut->width, 132 / 6 * 256);
}

TEST(Cut, AShortForbiddenOrRefusedProductStaysWhole) {
  Product product{8192, 8192, 8192};
  EXPECT_FALSE(choose_cut(product, {180us, 100us, 132, 0}, persistent_blocks));
  EXPECT_FALSE(choose_cut(product, {2ms, 100us, 132, 0}, [](auto&) { return std::nullopt; }));
  product.rows_may_be_cut = product.columns_may_be_cut = false;
  EXPECT_FALSE(choose_cut(product, {2ms, 100us, 132, 0}, persistent_blocks));
}

TEST(Cut, AWaveThatIsItselfLongLeavesRoom) {
  const Product product{960, 16384, 50000};
  const auto cut = choose_cut(product, {9ms, 100us, 132, 99}, persistent_blocks);
  ASSERT_TRUE(cut);
  EXPECT_LE(persistent_blocks(cut->slice(product, 0)), 99);
}

TEST(Cut, SlicesCoverTheOutputExactlyOnce) {
  std::mt19937 random(0);
  int cuts = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const auto size = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
    Product product{size(20000), size(20000), 64, trial % 2 ? size(50) : 1};
    product.d = Operand::stored(&cuts, 2, 20000, 1L << 30, trial % 3 == 0);
    const auto cut = choose_cut(product, {size(20) * 1ms, 100us, 132, 99}, persistent_blocks);
    if (!cut) continue;
    ++cuts;
    int64_t covered = 0;
    for (int64_t index = 0; index < cut->slices; ++index) {
      const Product slice = cut->slice(product, index);
      ASSERT_EQ(slice.d.data, product.part(cut->axis, covered, 1).d.data);
      ASSERT_GT(slice.extent(cut->axis), 0);
      covered += slice.extent(cut->axis);
    }
    ASSERT_EQ(covered, product.extent(cut->axis));
  }
  EXPECT_GT(cuts, 200);
}

}  // namespace
}  // namespace sluice::share
