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

TEST(Npy, ArraysSurviveARoundTrip) {
  for (const NpyArray& array :
       {NpyArray{'f', 8, {}, std::vector(8, std::byte{3})},
        NpyArray{'b', 1, {3}, std::vector(3, std::byte{1})}, NpyArray{'i', 2, {2, 0, 5}, {}}}) {
    const std::string file = format_npy(array);
    EXPECT_EQ((file.size() - array.data.size()) % 64, 0U);
    EXPECT_EQ(parse_npy(file), array);
  }
}

TEST(Npy, ColumnMajorBigEndianBecomesRowMajorLittleEndian) {
  const NpyArray array = parse_npy(
      npy_file("{'descr': '>u2', 'fortran_order': True, 'shape': (2, 3), }", "AaDdBbEeCcFf"));
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(array.data.data()), 12), "aAbBcCdDeEfF");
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

TEST(Npy, AnyTensorNameMakesAFileName) {
  EXPECT_EQ(safe_file_name("present.0.key"), "present.0.key");
  EXPECT_EQ(safe_file_name("../a/b"), "%2E.%2Fa%2Fb");
  EXPECT_NE(safe_file_name("a%2Fb"), safe_file_name("a/b"));
  const std::string stem(1000, 'x');
  EXPECT_LE(safe_file_name(stem).size(), 250U);
  EXPECT_NE(safe_file_name(stem + "1"), safe_file_name(stem + "2"));
}

}  // namespace
}  // namespace sluice
