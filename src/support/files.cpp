#include "support/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "support/error.h"

namespace sluice {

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

void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  stream_file_atomically(path, [&](const Sink& sink) { sink(contents); });
}

void stream_file_atomically(const std::filesystem::path& path,
                            const std::function<void(const Sink&)>& produce) {
  const std::string action = "can't write " + path.string();
  const auto draft = path.parent_path() / fmt::format(".sluice-{:08x}", std::random_device()());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) fail_with_errno<InputError>(action);

  try {
    produce([&](std::string_view contents) {
      while (!contents.empty()) {
        const ssize_t count = write(file.get(), contents.data(), contents.size());
        if (count < 0 && errno != EINTR) fail_with_errno(action);
        if (count > 0) contents.remove_prefix(count);
      }
    });
    if (rename(draft.c_str(), path.c_str()) != 0) fail_with_errno<InputError>(action);
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace sluice
