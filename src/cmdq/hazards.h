#pragma once

#include <memory>
#include <vector>

#include "cmdq/entry.h"

namespace sluice::cmdq {

// An earlier entry that must finish before a later one starts, and a byte that they share.
struct Hazard {
  enum Kind : uint8_t { kReadAfterWrite, kWriteAfterRead, kWriteAfterWrite };
  EntryId earlier;
  Kind kind;
  int32_t bank;  // Or kDram.
  int64_t offset;
};

// Follows the last writer and the readers since of every byte, in SPM and DRAM. Views that
// interleave without sharing a byte don't conflict.
class HazardTracker {
 public:
  explicit HazardTracker(int64_t max_position = 0);
  ~HazardTracker();

  // Entries come in the order that defines the result. Gives each earlier entry that this one
  // conflicts with directly, once, by rising id. The list lasts until the next call.
  const std::vector<Hazard>& add(EntryId id, const Entry& entry);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice::cmdq
