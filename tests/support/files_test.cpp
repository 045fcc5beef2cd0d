#include "support/files.h"

#include <gmock/gmock.h>

#include "support/error.h"

namespace sluice {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Files, AnAtomicWriteReplacesTheContents) {
  const std::string path = testing::TempDir() + "sluice-files-replace";
  write_file_atomically(path, "a longer first version");
  write_file_atomically(path, "second");
  EXPECT_EQ(read_file(path, 100), "second");
  std::filesystem::remove(path);
}

TEST(Files, AFailedWriteLeavesNothingBehind) {
  const std::filesystem::path folder = testing::TempDir() + "sluice-files-failed";
  std::filesystem::create_directories(folder / "taken");
  EXPECT_THROW(write_file_atomically(folder / "taken", "text"), InputError);
  EXPECT_EQ(std::filesystem::remove_all(folder), 2U);
}

TEST(Files, ReadingNamesTheCause) {
  EXPECT_THAT([] { read_file("/no/such/file", 100); },
              ThrowsMessage<InputError>(HasSubstr("/no/such/file: No such file")));
  EXPECT_THAT([] { read_file("/dev/zero", 100); },
              ThrowsMessage<InputError>(HasSubstr("limit of 100 bytes")));
}

}  // namespace
}  // namespace sluice
