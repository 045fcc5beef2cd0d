#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "support/draft.h"
#include "support/error.h"

namespace sluice {

void write_all(const Descriptor& file, std::string_view contents, const std::string& action) {
  while (!contents.empty()) {
    const ssize_t count = write(file.get(), contents.data(), contents.size());
    if (count < 0 && errno != EINTR) fail_with_errno(action);
    if (count > 0) contents.remove_prefix(count);
  }
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

std::string read_file(const std::filesystem::path& path, size_t limit) {
  const std::string action = "can't read " + path.string();
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_with_errno<InputError>(action);

  std::string contents;
  char block[1 << 16];
  while (const ssize_t count = read(file.get(), block, sizeof block)) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno<InputError>(action);
    if (contents.size() + count > limit)
      fail("{}: it is over the limit of {} bytes", action, limit);
    contents.append(block, count);
  }
  return contents;
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("can't make the folder {}: {}", folder.string(), error.message());
}

std::filesystem::path draft_path(const std::filesystem::path& folder) {
  return folder / fmt::format(".sluice-{:08x}", std::random_device()());
}

std::string safe_file_name(std::string_view name) {
  constexpr size_t kLongest = 240;
  std::string safe;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a: users know these names, so they must last.
  for (const unsigned char letter : name) {
    hash = (hash ^ letter) * 0x100000001b3;
    if (letter < ' ' || std::strchr("/\\%\x7f", letter) || (letter == '.' && safe.empty())) {
      safe += fmt::format("%{:02X}", letter);
    } else {
      safe += static_cast<char>(letter);
    }
  }
  if (!safe.empty() && safe.size() <= kLongest) return safe;

  size_t kept = std::min(safe.size(), kLongest - 20);
  while (kept > 0 && (safe[kept] & 0xc0) == 0x80) --kept;  // Keep UTF-8 characters whole.
  return fmt::format("{}%-{:016x}", safe.substr(0, kept), hash);
}

void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  stream_file_atomically(path, [&](const Sink& sink) { sink(contents); });
}

void stream_file_atomically(const std::filesystem::path& path,
                            const std::function<void(const Sink&)>& produce) {
  const std::string action = "can't write " + path.string();
  const auto fill = [&](const Descriptor& file) {
    produce([&](std::string_view contents) { write_all(file, contents, action); });
  };
  struct stat earlier{};
  const bool exists = stat(path.c_str(), &earlier) == 0;
  if (exists && !S_ISREG(earlier.st_mode)) {
    const Descriptor stream(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!stream) fail_with_errno<InputError>(action);
    return fill(stream);
  }

  std::error_code missing;
  const auto real = std::filesystem::canonical(path, missing);
  const std::filesystem::path& target = missing ? path : real;
  const mode_t mode = exists ? earlier.st_mode & 0777 : 0666;  // A private file stays private.
  Draft draft(target.parent_path(), mode, action);
  fill(draft.descriptor());
  if (!draft.rename_to(target)) fail_with_errno<InputError>(action);
}

}  // namespace sluice
