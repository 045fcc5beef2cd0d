#pragma once

#include <cstdint>
#include <span>

#include "share/timing.h"

// Who gives up memory to whom. Pure functions, which every client works out alike.
namespace sluice::share {

// One process's memory on one GPU, as the others see it. Sizes are in bytes.
struct MemoryState {
  uint64_t client;
  int priority;
  bool swaps = false;            // It has --swap,
  bool swaps_when_idle = false;  // or --swap-idle,
  bool is_idle = false;          // and that time has passed.
  uint64_t resident = 0;
  uint64_t movable = 0;  // The part of that which it could move to the host now.
  uint64_t swapped = 0;
  Nanos last_use{};
  Nanos waiting_since{};   // For memory, or zero.
  uint64_t claim = 0;      // Free memory that is kept for it. Only a wait that can end has one.
  bool is_taking = false;  // It is allocating its claim, which may be gone from the free memory.
};

// Whether `holder` moves its memory to the host for `asker`, which is waiting.
bool yields(const MemoryState& holder, const MemoryState& asker);

// What a waiting client can hope for from the others.
struct Outlook {
  uint64_t reserved = 0;  // Claimed by those in front of it.
  uint64_t offered = 0;   // Would be moved for it.
  uint64_t yielding = 0;  // All that is held by those who might move some, whatever they have said.
  uint64_t awaited = 0;   // Would not move, but it is patient enough to wait until that is free.
};

// `overhead` is what a process holds beyond its allocations.
Outlook outlook(const MemoryState& asker, std::span<const MemoryState> others, uint64_t overhead);

// How much `self` should move now. Holders take turns, so that no more moves than is needed: first
// those that can't run anyway, then the lowest, then the least recently used.
uint64_t shortfall(const MemoryState& self, std::span<const MemoryState> others, uint64_t free);

// When a wait for memory is in vain. With no hope from the start, that is at once.
class ClaimDeadline {
 public:
  struct Signs {
    bool has_room = false;
    bool is_being_served = false;  // Memory is to move for it, or for one in front of it.
    bool may_come = false;         // It is patient, and others hold enough.
    bool may_be_offered = false;   // A holder has yet to say what it would move.
    Nanos last_progress{};         // Of anyone's swap.
  };

  explicit ClaimDeadline(Nanos start) : start_(start), hopeful_at_(start) {}

  // Takes what the client sees at that time.
  bool has_passed(const Signs& signs, Nanos time);

 private:
  Nanos start_, hopeful_at_, deadline_{};
};

}  // namespace sluice::share
