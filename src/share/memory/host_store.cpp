#include "share/memory/host_store.h"

#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <optional>

namespace sluice::share {
namespace {

// The number after the word `key`, or the file's first with no key.
std::optional<int64_t> number_in(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
  const char *controller, *mount, *limit, *usage, *reclaimable;
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"0::", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"},
    {":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_inactive_file"}};

// The least over a group and those above it.
int64_t room_in(const std::filesystem::path& root, const CgroupFiles& files,
                std::filesystem::path group) {
  int64_t least = INT64_MAX;
  for (;; group = group.parent_path()) {
    const std::filesystem::path folder = root / files.mount / group;
    if (const auto limit = number_in(folder / files.limit)) {
      const int64_t used = number_in(folder / files.usage).value_or(0) -
                           number_in(folder / "memory.stat", files.reclaimable).value_or(0);
      least = std::min(least, *limit - std::max<int64_t>(used, 0));
    }
    if (group.empty()) return least;
  }
}

}  // namespace

uint64_t available_host_memory(const std::filesystem::path& root) {
  constexpr int64_t kMargin = 256 << 20;  // For the program itself.
  int64_t room = number_in(root / "proc/meminfo", "MemAvailable:").value_or(0) << 10;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles& files : kCgroupVersions) {
      if (line.find(files.controller) == line.npos) continue;
      room = std::min(room, room_in(root, files, line.substr(line.find('/') + 1)));
    }
  }
  return std::max<int64_t>(room - kMargin, 0);
}

HostStore::~HostStore() {
  for (const Arena& arena : arenas_) munmap(arena.data, kArenaSize);
}

bool HostStore::grow() {
  void* memory =
      mmap(nullptr, kArenaSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  // A fork would copy pinned pages at once.
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE})
    madvise(memory, kArenaSize, advice);
  // The driver would touch the pages too, but under a lock that stops the program's launches.
  auto* data = static_cast<std::byte*>(memory);
  for (size_t offset = 0; offset < kArenaSize; offset += 4096) data[offset] = {};
  const bool is_pinned = !driver_.cuMemHostRegister(data, kArenaSize, CU_MEMHOSTREGISTER_PORTABLE);
  arenas_.push_back({data, is_pinned ? driver_.current_context() : nullptr});
  return true;
}

void HostStore::shrink() {
  const auto [data, pinned_in] = arenas_.back();
  arenas_.pop_back();
  if (pinned_in) {
    const DriverScope scope(driver_, pinned_in);
    driver_.cuMemHostUnregister(data);
  }
  munmap(data, kArenaSize);
}

HostStore::Extents HostStore::take(size_t bytes) {
  Extents extents;
  for (const size_t end = used_ + bytes; used_ < end; used_ += extents.back().size()) {
    const size_t offset = used_ % kArenaSize;
    extents.emplace_back(arenas_[used_ / kArenaSize].data + offset,
                         std::min(kArenaSize - offset, end - used_));
  }
  return extents;
}

void HostStore::drop(CUcontext context) {
  for (Arena& arena : arenas_) {
    if (arena.pinned_in == context) arena.pinned_in = nullptr;
  }
}

}  // namespace sluice::share
