#include "share/ipc/mapping.h"

#include <sys/mman.h>

#include <atomic>

#include "share/ipc/slot.h"
#include "support/error.h"

namespace sluice::share {
namespace {

constexpr uintptr_t kAlignment = 4096;

void* map_shared(size_t size, int file) {
  const int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
}

bool move_pages(void* from, size_t size, void* to) {
  return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to;
}

}  // namespace

struct Mapping::Guard {
  std::atomic<uintptr_t> range;  // An address plus its count of pages, or zero.
  std::atomic<bool> is_blank;
};

// Any mapping beyond these goes unguarded.
Mapping::Guard Mapping::guards_[1024];

Mapping::Mapping(void* data, size_t size) : data_(data), size_(size) {
  if (data == MAP_FAILED) fail_with_errno("can't map the shared state");
  madvise(data, size, MADV_DONTFORK);
  const uintptr_t range = reinterpret_cast<uintptr_t>(data) + size / kPageSize;
  for (Guard& guard : guards_) {
    if (uintptr_t free = 0; !guard.range.compare_exchange_strong(free, range)) continue;
    guard.is_blank = false;
    guard_ = &guard;
    break;
  }
}

Mapping::Mapping(size_t size, int file) : Mapping(map_shared(size, file), size) {}

Mapping Mapping::alias_page(void* address) {
  return {mremap(address, 0, kPageSize, MREMAP_MAYMOVE), kPageSize};
}

Mapping::~Mapping() {
  if (!data_) return;
  if (guard_) guard_->range = 0;
  munmap(data_, size_);
}

void Mapping::replace(Mapping other) {
  // First, since another thread's fault on the old pages may yet blank the new ones.
  if (guard_) guard_->is_blank = other.is_blank();
  if (!move_pages(other.data_, size_, data_)) fail_with_errno("can't map the shared state");
  other.data_ = nullptr;
  if (other.guard_) other.guard_->range = 0;
}

bool Mapping::blank(const void* fault) {
  for (Guard& guard : guards_) {
    const uintptr_t range = guard.range;
    const size_t size = range % kAlignment * kPageSize;
    auto* data = reinterpret_cast<std::byte*>(range - range % kAlignment);
    if (fault < data || fault >= data + size) continue;
    if (!move_pages(map_shared(size, -1), size, data)) return false;
    guard.is_blank = true;
    return true;
  }
  return false;
}

bool Mapping::is_blank() const { return guard_ && guard_->is_blank; }

}  // namespace sluice::share
