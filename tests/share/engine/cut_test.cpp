#include "share/slicing/cut.h"

#include <gtest/gtest.h>

#include <random>

namespace sluice::share {
namespace {

// A persistent kernel with tiles of 320 by 128, on 132 SMs.
std::optional<int64_t> persistent_blocks(const Matmul& part) {
  return std::min<int64_t>(132, (part.m + 319) / 320 * ((part.n + 127) / 128) * part.batch);
}

TEST(Cut, SlicesAreWholeWaves) {
  const Matmul matmul{8192, 8192, 8192};
  const auto cut = choose_cut(matmul, {1400us, 100us, 132, 0}, persistent_blocks);
  ASSERT_TRUE(cut);
  EXPECT_EQ(cut->slices, 13);
  EXPECT_GE(persistent_blocks(cut->slice(matmul, 0)), 128);
}

TEST(Cut, BlocksThatOnlyPadAGridDoNotCount) {
  // Tiles of 128 by 256. As in CUTLASS, the rows' tiles come in groups of up to eight.
  const auto padded_blocks = [](const Matmul& part) -> std::optional<int64_t> {
    const int64_t tiles = (part.m + 127) / 128;
    const int64_t group = tiles >= 6 ? 8 : tiles >= 3 ? 4 : tiles;
    return (tiles + group - 1) / group * group * ((part.n + 255) / 256);
  };
  const auto cut = choose_cut({768, 50257, 8192}, {4500us, 500us, 132, 0}, padded_blocks);
  ASSERT_TRUE(cut);
  EXPECT_EQ(cut->width, 132 / 6 * 256);
}

TEST(Cut, AShortForbiddenOrRefusedMatmulStaysWhole) {
  Matmul matmul{8192, 8192, 8192};
  EXPECT_FALSE(choose_cut(matmul, {180us, 100us, 132, 0}, persistent_blocks));
  EXPECT_FALSE(choose_cut(matmul, {2ms, 100us, 132, 0}, [](auto&) { return std::nullopt; }));
  matmul.rows_may_be_cut = matmul.columns_may_be_cut = false;
  EXPECT_FALSE(choose_cut(matmul, {2ms, 100us, 132, 0}, persistent_blocks));
}

TEST(Cut, AWaveThatIsItselfLongLeavesRoom) {
  const Matmul matmul{960, 16384, 50000};
  const auto cut = choose_cut(matmul, {9ms, 100us, 132, 99}, persistent_blocks);
  ASSERT_TRUE(cut);
  EXPECT_LE(persistent_blocks(cut->slice(matmul, 0)), 99);
}

TEST(Cut, AWaveLeavesRoomOnlyPastAFewSlices) {
  const Matmul matmul{768, 50257, 8192};
  const auto first_wave = [&](Nanos whole) {
    const auto cut = choose_cut(matmul, {whole, 150us, 132, 66}, persistent_blocks);
    return persistent_blocks(cut.value().slice(matmul, 0));
  };
  EXPECT_GT(first_wave(2800us), 120);
  EXPECT_LE(first_wave(4ms), 66);
}

TEST(Cut, ALongOddKIsCutAtEachWaveEvenIfTheSecondIsThin) {
  const auto blocks = [](const Matmul& part) -> std::optional<int64_t> {
    return (part.m + 127) / 128 * ((part.n + 255) / 256);
  };
  const Matmul two_waves{768, 8192, 50257}, one_wave{768, 5632, 50257};
  const auto cut = choose_cut(two_waves, {3ms, 150us, 132, 0}, blocks);
  ASSERT_TRUE(cut);
  EXPECT_EQ(cut->slices, 2);
  for (const int index : {0, 1}) {
    EXPECT_LE(blocks(cut->slice(two_waves, index)), 132);
    EXPECT_EQ(cut->slice(two_waves, index).k, 50257);
  }
  EXPECT_FALSE(choose_cut(one_wave, {1500us, 150us, 132, 0}, blocks));
}

TEST(Cut, SlicesCoverTheOutputExactlyOnce) {
  std::mt19937 random(0);
  int cuts = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const auto size = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
    Matmul matmul{size(20000), size(20000), 64, trial % 2 ? size(50) : 1};
    matmul.d = {&cuts, 2, trial % 3 ? 2 : 40000, trial % 3 ? 40000 : 2, 1L << 31};
    const auto cut = choose_cut(matmul, {size(20) * 1ms, 100us, 132, 99}, persistent_blocks);
    if (!cut) continue;
    ++cuts;
    int64_t covered = 0;
    for (int64_t index = 0; index < cut->slices; ++index) {
      const Matmul slice = cut->slice(matmul, index);
      ASSERT_EQ(slice.d.data, matmul.part(cut->axis, covered, 1).d.data);
      ASSERT_GT(slice.extent(cut->axis), 0);
      covered += slice.extent(cut->axis);
    }
    ASSERT_EQ(covered, matmul.extent(cut->axis));
  }
  EXPECT_GT(cuts, 200);
}

}  // namespace
}  // namespace sluice::share
