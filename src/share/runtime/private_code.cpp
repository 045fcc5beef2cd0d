#include "share/runtime/private_code.h"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <vector>

#include "share/ipc/slot.h"
#include "support/error.h"
#include "support/files.h"

namespace sluice::share {
namespace {

// Of an entry in the kernel's page map: the page is present, and is a file's own.
constexpr uint64_t kSharedPage = 1ULL << 63 | 1ULL << 61;

struct Range {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

Descriptor open_own(const char* path, int flags) {
  Descriptor file(open(path, flags | O_CLOEXEC));
  if (!file) fail_with_errno(fmt::format("can't open {}", path));
  return file;
}

std::vector<Range> code_from_files() {
  std::vector<Range> ranges;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    Range range;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> range.begin >> dash >> range.end >> permissions;
    if (permissions == "r-xp" && line.find('/') != line.npos) ranges.push_back(range);
  }
  return ranges;
}

std::vector<uint64_t> entries_of(const Descriptor& page_map, Range range) {
  std::vector<uint64_t> entries((range.end - range.begin) / kPageSize);
  const auto offset = static_cast<off_t>(range.begin / kPageSize * sizeof(uint64_t));
  if (pread(page_map.get(), entries.data(), entries.size() * sizeof(uint64_t), offset) < 0) {
    fail_with_errno("can't read the page map");
  }
  return entries;
}

// Writing a byte onto itself, as a debugger would, makes the kernel copy the page. No protection
// changes. EFAULT says that its library has just been unloaded.
void copy_page(const Descriptor& memory, uintptr_t page) {
  const auto* byte = reinterpret_cast<const void*>(page);
  if (pwrite(memory.get(), byte, 1, static_cast<off_t>(page)) < 0 && errno != EFAULT) {
    fail_with_errno("can't write to /proc/self/mem");
  }
}

}  // namespace

size_t make_code_private() {
  const Descriptor page_map = open_own("/proc/self/pagemap", O_RDONLY);
  const Descriptor memory = open_own("/proc/self/mem", O_WRONLY);
  size_t copied = 0;
  for (const Range range : code_from_files()) {
    uintptr_t page = range.begin;
    for (const uint64_t entry : entries_of(page_map, range)) {
      if ((entry & kSharedPage) == kSharedPage) {
        copy_page(memory, page);
        copied += kPageSize;
      }
      page += kPageSize;
    }
  }
  return copied;
}

}  // namespace sluice::share
