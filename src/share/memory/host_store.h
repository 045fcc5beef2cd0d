#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "share/runtime/context.h"

namespace sluice::share {

// What this process could still take of the host's memory, within its cgroups' limits.
uint64_t available_host_memory(const std::filesystem::path& root = "/");

// Pinned host memory for what is swapped out. Pinning takes twenty times as long as copying, so the
// store grows ahead of need and is kept. Everything comes back together, so nothing is freed alone.
class HostStore {
 public:
  static constexpr size_t kArenaSize = 64 << 20;
  using Extents = std::vector<std::span<std::byte>>;

  explicit HostStore(const Driver& driver) : driver_(driver) {}
  HostStore(const HostStore&) = delete;
  ~HostStore();

  size_t capacity() const { return arenas_.size() * kArenaSize; }
  size_t spare() const { return capacity() - used_; }

  // By one arena, which is pinned in the current context. False if the host refuses.
  bool grow();
  // By one arena, which must be spare.
  void shrink();
  // There must be that much to spare.
  Extents take(size_t bytes);
  void clear() { used_ = 0; }
  // A context's end unpins what was pinned in it. That memory still works, if more slowly.
  void drop(CUcontext context);

 private:
  struct Arena {
    std::byte* data;
    CUcontext pinned_in;
  };

  const Driver& driver_;
  std::vector<Arena> arenas_;
  size_t used_ = 0;
};

}  // namespace sluice::share
