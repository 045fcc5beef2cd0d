#pragma once

#include <memory>
#include <set>
#include <vector>

#include "cmdq/format/entry.h"

namespace sluice::cmdq {

// As a bank: the cache of a plain 1.0 file, whose KV loads have no address.
inline constexpr int32_t kPlainCache = -3;

// An earlier entry that must finish before a later one starts, and a byte that they share.
struct Hazard {
  enum Kind : uint8_t { kReadAfterWrite, kWriteAfterRead, kWriteAfterWrite };
  EntryId earlier;
  Kind kind;
  int32_t bank;  // Or kDram, or kPlainCache, where `offset` is a token.
  int64_t offset;
};

// Follows the last writer and the readers since of every byte, in SPM and DRAM. Views that
// interleave without sharing a byte don't conflict.
class HazardTracker {
 public:
  // `by_bounds` takes a view as all the bytes from its first to its last, which is quick and finds
  // every hazard, but false ones too. If `banks` is not empty, only those are followed.
  explicit HazardTracker(int64_t max_position = 0, bool by_bounds = false,
                         std::set<int32_t> banks = {});
  ~HazardTracker();

  // Entries come in the order that defines the result. Gives each earlier entry that this one
  // conflicts with directly, once for each bank, by rising id. The list lasts until the next call.
  const std::vector<Hazard>& add(EntryId id, const Entry& entry);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice::cmdq
