#include "share/ipc/mapping.h"

#include <sys/mman.h>

#include <array>
#include <atomic>

#include "share/ipc/slot.h"
#include "support/error.h"

namespace sluice::share {
namespace {

// Each is an address plus its count of pages. Any beyond these go unguarded.
std::array<std::atomic<uintptr_t>, 1024> guarded_ranges;
constexpr uintptr_t kAlignment = 4096;

uintptr_t range_of(void* data, size_t size) {
  return reinterpret_cast<uintptr_t>(data) + size / kPageSize;
}

void replace_range(uintptr_t old, uintptr_t with) {
  for (auto& entry : guarded_ranges) {
    if (uintptr_t expected = old; entry.compare_exchange_strong(expected, with)) return;
  }
}

void* map_shared(size_t size, int file) {
  const int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
}

bool move_pages(void* from, size_t size, void* to) {
  return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to;
}

}  // namespace

Mapping::Mapping(void* data, size_t size) : data_(data), size_(size) {
  if (data == MAP_FAILED) fail_with_errno("can't map the shared state");
  madvise(data, size, MADV_DONTFORK);
  replace_range(0, range_of(data, size));
}

Mapping::Mapping(size_t size, int file) : Mapping(map_shared(size, file), size) {}

Mapping Mapping::alias_page(void* address) {
  return {mremap(address, 0, kPageSize, MREMAP_MAYMOVE), kPageSize};
}

Mapping::~Mapping() {
  if (!data_) return;
  replace_range(range_of(data_, size_), 0);
  munmap(data_, size_);
}

void Mapping::replace(Mapping other) {
  if (!move_pages(other.data_, size_, data_)) fail_with_errno("can't map the shared state");
  replace_range(range_of(std::exchange(other.data_, nullptr), size_), 0);
}

bool Mapping::blank(const void* fault) {
  for (const uintptr_t range : guarded_ranges) {
    const size_t size = range % kAlignment * kPageSize;
    auto* data = reinterpret_cast<std::byte*>(range - range % kAlignment);
    if (fault >= data && fault < data + size) return move_pages(map_shared(size, -1), size, data);
  }
  return false;
}

}  // namespace sluice::share
