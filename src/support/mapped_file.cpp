#include "support/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "support/error.h"
#include "support/files.h"

namespace sluice {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> start_by_end;
};

// Never destroyed: a host may drop its models while it exits.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const std::string action = "can't read " + path.string();
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) fail_with_errno<InputError>(action);
  if (!S_ISREG(status.st_mode)) fail("{}: it is not a regular file", action);
  if (status.st_size == 0) return;

  void* const data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) fail_with_errno(action);
  contents_ = {static_cast<const char*>(data), static_cast<size_t>(status.st_size)};

  const auto start = reinterpret_cast<uintptr_t>(data);
  const std::lock_guard lock(mappings().mutex);
  mappings().start_by_end[start + contents_.size()] = start;
}

MappedFile::~MappedFile() {
  if (contents_.empty()) return;
  const std::lock_guard lock(mappings().mutex);
  mappings().start_by_end.erase(reinterpret_cast<uintptr_t>(contents_.data()) + contents_.size());
  munmap(const_cast<char*>(contents_.data()), contents_.size());
}

void MappedFile::release(const void* data, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(data);
  const std::lock_guard lock(mappings().mutex);
  const auto mapping = mappings().start_by_end.lower_bound(start + size);
  if (mapping == mappings().start_by_end.end() || mapping->second > start) return;
  const uintptr_t into_page = start % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start - into_page), size + into_page, MADV_DONTNEED);
}

}  // namespace sluice
