#include "support/files.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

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

TEST(Files, AnyTensorNameMakesAFileName) {
  EXPECT_EQ(safe_file_name("present.0.key"), "present.0.key");
  EXPECT_EQ(safe_file_name("../a/b"), "%2E.%2Fa%2Fb");
  EXPECT_NE(safe_file_name("a%2Fb"), safe_file_name("a/b"));
  const std::string stem(1000, 'x');
  EXPECT_LE(safe_file_name(stem).size(), 250U);
  EXPECT_EQ(safe_file_name(""), "%-cbf29ce484222325");
  EXPECT_NE(safe_file_name(stem + "1"), safe_file_name(stem + "2"));
}

TEST(Files, AWriteFollowsALinkAndKeepsAFilePrivate) {
  namespace fs = std::filesystem;
  const fs::path folder = testing::TempDir() + fmt::format("sluice-files-link-{}", getpid());
  make_folder(folder);
  write_file_atomically(folder / "real", "old");
  fs::permissions(folder / "real", fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("real", folder / "link");
  write_file_atomically(folder / "link", "new");
  EXPECT_EQ(read_file(folder / "real", 100), "new");
  EXPECT_EQ(fs::status(folder / "real").permissions() & fs::perms::others_all, fs::perms::none);
  EXPECT_EQ(fs::remove_all(folder), 3U);
}

TEST(Files, APipeIsWrittenToAndNotReplaced) {
  const std::filesystem::path path = testing::TempDir() + fmt::format("sluice-pipe-{}", getpid());
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const Descriptor reader(open(path.c_str(), O_RDONLY | O_NONBLOCK));
  write_file_atomically(path, "text");
  char text[8] = {};
  EXPECT_EQ(read(reader.get(), text, sizeof text), 4);
  EXPECT_TRUE(std::filesystem::is_fifo(path));
  std::filesystem::remove(path);
}

TEST(Files, ReadingNamesTheCause) {
  EXPECT_THAT([] { read_file("/no/such/file", 100); },
              ThrowsMessage<InputError>(HasSubstr("/no/such/file: No such file")));
  EXPECT_THAT([] { read_file("/dev/zero", 100); },
              ThrowsMessage<InputError>(HasSubstr("limit of 100 bytes")));
}

}  // namespace
}  // namespace sluice
