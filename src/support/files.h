#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace sluice {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// The whole of a file or pipe. An InputError if it can't be read or has more than `limit` bytes.
std::string read_file(const std::filesystem::path& path, size_t limit);

// An Error that starts with `action` if not all of `contents` can be written.
void write_all(const Descriptor& file, std::string_view contents, const std::string& action);

// With its parents, if it is missing. An InputError if it can't be made.
void make_folder(const std::filesystem::path& folder);

// An unused, hidden path in `folder`, for a Draft. What lies there unlocked may be removed.
std::filesystem::path draft_path(const std::filesystem::path& folder);

// A file name, less its extension, for any tensor name. Ordinary names stay as they are; slashes,
// control characters, '%' and a leading dot become %XX; a very long name ends in a hash.
std::string safe_file_name(std::string_view name);

// Readers see the old contents or the new, never a part, even if the writer is killed. A link is
// followed, and a pipe or a device is written to as it is.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

// The same for contents too long to hold: `produce` hands them to a sink piece by piece.
using Sink = std::function<void(std::string_view)>;
void stream_file_atomically(const std::filesystem::path& path,
                            const std::function<void(const Sink&)>& produce);

}  // namespace sluice
