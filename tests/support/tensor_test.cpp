#include "sluice/tensor.h"

#include <gmock/gmock.h>

#include <cmath>

namespace sluice {
namespace {

using testing::ElementsAre;

TEST(Tensor, HalvesRoundToNearestEven) {
  EXPECT_EQ(Half(1.0F).bits, 0x3c00);
  EXPECT_EQ(float{Half(2049.0F)}, 2048);
  EXPECT_EQ(float{Half(2051.0F)}, 2052);
  EXPECT_TRUE(std::isinf(float{Half(65520.0F)}));
  EXPECT_EQ(float{BFloat16(257.0F)}, 256);
  EXPECT_EQ(float{BFloat16(259.0F)}, 260);
  EXPECT_TRUE(std::isnan(float{BFloat16(NAN)}));
}

TEST(Tensor, CastsTruncateAndWrap) {
  EXPECT_THAT(Tensor::of<float>({2}, {-1.9F, 2.9F}).to_vector<int32_t>(), ElementsAre(-1, 2));
  EXPECT_THAT(Tensor::of<int32_t>({2}, {-1, 300}).to_vector<uint8_t>(), ElementsAre(255, 44));
}

TEST(Tensor, ViewsAlignedMemoryAndCopiesTheRest) {
  alignas(4) const std::byte bytes[12] = {};
  EXPECT_EQ(Tensor::view(DType::kFloat32, {2}, bytes).data(), bytes);
  EXPECT_NE(Tensor::view(DType::kFloat32, {2}, bytes + 1).data(), bytes + 1);
}

TEST(Tensor, RefusesBadShapesAndTypes) {
  EXPECT_THROW(Tensor(DType::kInt8, {-1}), InputError);
  EXPECT_THROW(Tensor(DType::kInt8, {1L << 40, 0, 1L << 40}), InputError);
  EXPECT_THROW(Tensor(DType::kInt8, {3}).values<float>(), InputError);
  EXPECT_THROW(Tensor::of<float>({3}, {1, 2}), InputError);
}

}  // namespace
}  // namespace sluice
