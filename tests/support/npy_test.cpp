#include "support/npy.h"

#include <gmock/gmock.h>

#include "support/error.h"

namespace sluice {
namespace {

std::string npy_file(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

std::string npy_refusal(const std::string& contents) {
  try {
    parse_npy(contents);
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Npy, TensorsSurviveARoundTrip) {
  const Tensor bits = Tensor::of<int>({3}, {1, 0, 1});
  for (const Tensor& tensor : {Tensor::of<double>({}, {3}), bits.cast(DType::kBool),
                               bits.cast(DType::kBFloat16), Tensor(DType::kInt16, {2, 0, 5})}) {
    const std::string file = format_npy(tensor);
    EXPECT_EQ((file.size() - tensor.nbytes()) % 64, 0U);
    const Tensor read = parse_npy(file);
    EXPECT_EQ(read.dtype(), tensor.dtype());
    EXPECT_EQ(read.shape(), tensor.shape());
    EXPECT_EQ(read.to_vector<double>(), tensor.to_vector<double>());
  }
}

TEST(Npy, ColumnMajorBigEndianBecomesRowMajorLittleEndian) {
  const Tensor tensor = parse_npy(
      npy_file("{'descr': '>u2', 'fortran_order': True, 'shape': (2, 3), }", "AaDdBbEeCcFf"));
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(tensor.data()), 12), "aAbBcCdDeEfF");
}

TEST(Npy, RefusalsNameTheCause) {
  using testing::HasSubstr;
  const auto with = [](const std::string& descr, const std::string& shape) {
    return npy_file("{'descr': '" + descr + "', 'fortran_order': False, 'shape': " + shape, "1234");
  };
  EXPECT_THAT(npy_refusal("1,2,3"), HasSubstr("not a .npy file"));
  EXPECT_THAT(npy_refusal("PK\3\4"), HasSubstr(".npz"));
  EXPECT_THAT(npy_refusal(with("<f4", "(2,)}")), HasSubstr("truncated"));
  EXPECT_THAT(npy_refusal(with("|O", "(1,)}")), HasSubstr("dtype '|O'"));
  EXPECT_THAT(npy_refusal(with("<f4", "(-1,)}")), HasSubstr("bad size"));
  EXPECT_THAT(npy_refusal(with("<f4", "(1,")), HasSubstr("bad size"));
  EXPECT_THAT(npy_refusal(with("<f4", "(4294967296, 4294967296)}")), HasSubstr("limit"));
}

}  // namespace
}  // namespace sluice
