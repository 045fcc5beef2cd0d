#pragma once

#include <map>
#include <vector>

#include "cmdq/format/entry.h"

namespace sluice::npu {

// Finds the earlier entries that each one must wait for: writers of what it touches, and readers of
// what it writes. A view counts with every byte from its first to its last. That is coarser and
// faster than the simulator's checker, with which it shares no logic.
class DependencyFinder {
 public:
  explicit DependencyFinder(int64_t max_position) : max_position_(max_position) {}

  // Entries come in program order. The result is sorted.
  std::vector<cmdq::EntryId> add(cmdq::EntryId id, const cmdq::Entry& entry);

 private:
  struct Span {
    cmdq::EntryId writer = -1;
    std::vector<cmdq::EntryId> readers;
  };
  using Memory = std::map<int64_t, Span>;  // Each span runs from its key to the next.

  Memory& memory_of(int32_t bank);
  static Memory::iterator cut(Memory& memory, int64_t at);

  int64_t max_position_;
  std::vector<Memory> memories_;
};

}  // namespace sluice::npu
