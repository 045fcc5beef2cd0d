#include "support/output_folder.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <thread>

#include "support/error.h"

namespace sluice {
namespace {

class Output : public testing::Test {
 protected:
  using Files = std::map<std::string, std::string>;

  Output() { make_folder(parent_); }
  ~Output() override { std::filesystem::remove_all(parent_); }

  void write(const Files& files, const std::set<std::string>& obsolete = {}) const {
    OutputFolder output(folder_);
    for (const auto& [name, contents] : files) output.add(name, contents);
    output.commit([&] { return obsolete; });
  }

  static Files listing(const std::filesystem::path& folder) {
    Files files;
    for (const auto& file : std::filesystem::directory_iterator(folder))
      files[file.path().filename()] = file.is_directory() ? "/" : read_file(file, 100);
    return files;
  }

  void die_while_writing() const {
    OutputFolder output(folder_);
    output.add("a", "lost");
    raise(SIGKILL);
  }

  std::filesystem::path parent_ = testing::TempDir() + fmt::format("sluice-output-{}", getpid());
  std::filesystem::path folder_ = parent_ / "out" / "";
};

TEST_F(Output, ANewFolderIsNotThereUntilItIsWhole) {
  OutputFolder output(folder_);
  output.add("a", "1");
  EXPECT_FALSE(std::filesystem::exists(folder_));
  output.commit();
  EXPECT_EQ(listing(folder_), (Files{{"a", "1"}}));
  EXPECT_EQ(listing(parent_), (Files{{"out", "/"}}));
}

TEST_F(Output, OtherFilesStay) {
  write({{"a", "1"}, {"old", "1"}, {"mine", "1"}});
  write({{"a", "2"}, {"b", "2"}}, {"a", "old"});
  EXPECT_EQ(listing(folder_), (Files{{"a", "2"}, {"b", "2"}, {"mine", "1"}}));
}

TEST_F(Output, AFailureChangesNothing) {
  write({{"a", "1"}});
  make_folder(folder_ / "b");
  EXPECT_THROW(write({{"a", "2"}, {"b", "2"}}), InputError);
  EXPECT_EQ(listing(folder_), (Files{{"a", "1"}, {"b", "/"}}));
}

TEST_F(Output, TheNextWriterRemovesWhatAKilledOneLeft) {
  for (const char* contents : {"a new folder", "one that exists"}) {
    EXPECT_EXIT(die_while_writing(), testing::KilledBySignal(SIGKILL), "");
    write({{"a", contents}});
    EXPECT_EQ(listing(folder_), (Files{{"a", contents}}));
    EXPECT_EQ(listing(parent_), (Files{{"out", "/"}}));
  }
  EXPECT_EXIT(stream_file_atomically(folder_ / "trace", [](const Sink&) { raise(SIGKILL); }),
              testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(listing(folder_).size(), 2U);
  write_file_atomically(folder_ / "a", "3");
  EXPECT_EQ(listing(folder_), (Files{{"a", "3"}}));
}

TEST_F(Output, AReaderFinishesACommitThatWasCutShort) {
  write({{"a", "2"}, {"b", "1"}, {"old", "1"}});
  make_folder(folder_ / ".sluice-commit" / "old");
  write_file_atomically(folder_ / ".sluice-commit" / "b", "2");
  const FolderLock lock(folder_, FolderLock::Access::kRead);
  EXPECT_EQ(listing(folder_), (Files{{"a", "2"}, {"b", "2"}}));
}

TEST_F(Output, ReadersNeverSeeTheFilesOfTwoWriters) {
  std::atomic<int> mixed = 0;
  const auto write_and_read = [&](const std::string& mark) {
    for (int round = 0; round < 100; ++round) {
      write({{"a", mark}, {"b", mark}});
      const FolderLock lock(folder_, FolderLock::Access::kRead);
      mixed += read_file(folder_ / "a", 1) != read_file(folder_ / "b", 1);
    }
  };
  {
    const std::jthread first(write_and_read, "1"), second(write_and_read, "2"),
        third(write_and_read, "3");
  }
  EXPECT_EQ(mixed, 0);
  EXPECT_EQ(listing(folder_).size(), 2U);
}

}  // namespace
}  // namespace sluice
