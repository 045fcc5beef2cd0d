#include "share/policy/memory.h"

#include <algorithm>
#include <tuple>

namespace sluice::share {
namespace {

bool is_waiting(const MemoryState& one) { return one.waiting_since > 0ns; }

// One order among all who wait, so that no two can wait for each other.
bool precedes(const MemoryState& one, const MemoryState& other) {
  return std::tie(one.priority, one.waiting_since, one.client) <
         std::tie(other.priority, other.waiting_since, other.client);
}

bool leaves_before(const MemoryState& one, const MemoryState& other) {
  const auto place = [](const MemoryState& holder) {
    return std::tuple(holder.swapped == 0, -holder.priority, holder.last_use, holder.client);
  };
  return place(one) < place(other);
}

}  // namespace

bool yields(const MemoryState& holder, const MemoryState& asker) {
  if (holder.client == asker.client) return false;
  if (is_waiting(holder))
    return precedes(asker, holder) && (holder.swaps || holder.is_idle || holder.swapped > 0);
  return holder.is_idle || (holder.swaps && asker.priority < holder.priority);
}

Outlook outlook(const MemoryState& asker, std::span<const MemoryState> others, uint64_t overhead) {
  Outlook outlook;
  for (const MemoryState& other : others) {
    if (other.client == asker.client) continue;
    const bool is_in_front = is_waiting(other) && precedes(other, asker);
    if (is_in_front) outlook.reserved += other.claim;
    uint64_t offer = 0;
    if (yields(other, asker)) {
      offer = other.movable;
      // What is on its way back can leave again.
      outlook.offered += offer + (other.is_taking ? other.swapped : 0);
    }
    // A server may have become idle since it last said.
    if (yields(other, asker) || other.swaps_when_idle)
      outlook.yielding += other.resident + other.swapped;
    const bool may_await_us =
        other.claim == 0 && (is_in_front || (is_waiting(other) && other.swapped > 0));
    if (may_await_us) continue;
    if (asker.swaps) {
      outlook.awaited += other.resident - offer + overhead;  // Until it ends.
    } else if (asker.swaps_when_idle && other.swaps_when_idle) {
      outlook.awaited += other.movable - offer;  // Until it is idle.
    }
  }
  return outlook;
}

uint64_t shortfall(const MemoryState& self, std::span<const MemoryState> others, uint64_t free) {
  if (std::ranges::any_of(others, &MemoryState::is_taking)) return 0;
  for (const MemoryState& asker : others) {
    if (asker.claim == 0 || !yields(self, asker)) continue;
    const bool is_our_turn = std::ranges::none_of(others, [&](const MemoryState& holder) {
      return holder.movable > 0 && yields(holder, asker) && leaves_before(holder, self);
    });
    const uint64_t wanted = asker.claim + outlook(asker, others, 0).reserved;
    if (is_our_turn && wanted > free) return wanted - free;
  }
  return 0;
}

bool ClaimDeadline::has_passed(const Signs& signs, Nanos time) {
  if (signs.has_room || signs.may_come) hopeful_at_ = time;
  const bool is_stuck = time - std::max(hopeful_at_, signs.last_progress) > timing::kSwapPatience;
  if (signs.may_come || (signs.is_being_served && !is_stuck)) deadline_ = time + timing::kSwapGrace;
  return time >= deadline_ && !(signs.may_be_offered && time - start_ < timing::kSwapGrace);
}

}  // namespace sluice::share
