#include "stablehlo/reader.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "support/error.h"
#include "support/files.h"
#include "support/python.h"
#include "support/text.h"

namespace sluice::stablehlo {
namespace {

namespace fs = std::filesystem;

constexpr int kStatusOfBadInput = 2;

std::string read_to_end(const Descriptor& pipe) {
  std::string contents;
  std::array<char, 1 << 16> block;
  for (ssize_t count; (count = read(pipe.get(), block.data(), block.size())) != 0;) {
    if (count > 0) contents.append(block.data(), count);
    if (count < 0 && errno != EINTR) fail_with_errno("can't read the converted model");
  }
  return contents;
}

}  // namespace

bool starts_like_mlir(std::string_view contents) {
  constexpr std::string_view kStarts[] = {"ML\xEFR", "module", "func.func",
                                          "#loc",    "//",     "\"builtin.module\""};
  if (contents.starts_with("\xEF\xBB\xBF")) contents.remove_prefix(3);
  contents.remove_prefix(std::min(contents.size(), contents.find_first_not_of(" \t\r\n")));
  return std::ranges::any_of(kStarts, [&](auto start) { return contents.starts_with(start); });
}

bool is_mlir(const fs::path& path) {
  const std::string extension = lowercase(path.extension().string());
  if (extension == ".mlir" || extension == ".mlirbc" || extension == ".stablehlo") return true;
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return false;
  std::string start(256, 0);
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return starts_like_mlir(start);
}

std::string as_onnx(const fs::path& path) {
  std::array<std::string, 5> words{find_python(), "-P", "-m", "sluice.stablehlo", path};
  std::array<char*, 6> arguments{};
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail_with_errno("can't make a pipe");
  const Descriptor from_child(ends[0]);
  Descriptor to_parent(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, to_parent.get(), STDOUT_FILENO);
  pid_t child = 0;
  const int cause =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  to_parent = Descriptor();

  std::string output;
  int status = 0;
  if (cause == 0) output = read_to_end(from_child);
  while (cause == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(status) && WEXITSTATUS(status) == kStatusOfBadInput && !output.empty())
    fail("{}", output);
  if (WIFSIGNALED(status))
    fail("{}: MLIR's reader died of signal {}; is the file damaged?", path.string(),
         WTERMSIG(status));
  if (cause != 0 || status != 0) {
    fail<Error>(
        "reading StableHLO takes a Python with sluice-gpu[mlir], but '{}' {}; SLUICE_PYTHON can "
        "name another",
        words[0], cause ? "can't be run: " + std::generic_category().message(cause) : "failed");
  }
  return output;
}

}  // namespace sluice::stablehlo
