#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstdint>

namespace sluice::cpu {

inline constexpr size_t kHugePage = 2 << 20;

// For memory that was just allocated and is about to be filled. malloc maps a block this large
// afresh each time, and faulting it in by small pages takes longer than most kernels do.
inline void prefer_huge_pages(void* data, size_t bytes, size_t least_pages = 16) {
  if (bytes < least_pages * kHugePage) return;
  const size_t head = -std::bit_cast<uintptr_t>(data) % kHugePage;
  // Only advice, which a system may lack or refuse.
  madvise(static_cast<char*>(data) + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace sluice::cpu
