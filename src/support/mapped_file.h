#pragma once

#include <filesystem>
#include <string_view>

namespace sluice {

// A regular file, mapped read-only. It must not shrink while it is mapped.
class MappedFile {
 public:
  // An InputError if the file can't be read.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view contents() const { return contents_; }

  // For bytes that have been copied elsewhere. If they lie in any MappedFile, their pages leave
  // this process until they are read again. Other memory is left alone.
  static void release(const void* data, size_t size);

 private:
  std::string_view contents_;
};

}  // namespace sluice
