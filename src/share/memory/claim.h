#pragma once

#include "share/policy/memory.h"
#include "share/runtime/client.h"

// The side of a client that wants memory: it says so in its slot, and waits for others to move.
namespace sluice::share {

constexpr uint64_t kMostBytes = uint64_t{1} << 50;  // So that sums of sizes can't overflow.

MemoryState own_memory_state(const Client& client);
// Of the other processes. One that hasn't been heard of for `max_age` neither moves nor claims.
std::vector<MemoryState> survey_memory(const Client& client, Nanos max_age = timing::kStaleAfter);

// Nothing if there is no context, or it has failed.
std::optional<uint64_t> free_memory_in(const Driver& driver, CUcontext context);
// On the client's GPU. With no context there yet, it is what a holder last saw.
uint64_t free_memory(const Client& client);
// What others would move to the host if the client asked now.
uint64_t memory_on_offer(const Client& client);
bool is_anyone_claiming(const Client& client);
// Whether free memory is being kept for someone who goes before the client.
bool is_memory_reserved(const Client& client);

struct Need {
  std::function<uint64_t()> bytes;  // As far as is known. It may change during the wait.
  std::function<CUresult()> take;
  bool may_fail;  // Or else it waits for as long as it takes.
  // Whether it may wait for memory that nobody has offered, if the client's settings say so.
  bool is_patient = true;
  std::function<bool()> must_give_up = [] { return false; };
  bool is_untried = false;  // The driver may serve it with no free memory, as from a pool.
};

// Calls `take` whenever there seems to be room, until it gives anything but CUDA's out-of-memory
// error. Gives that error if there will be no room.
CUresult claim_memory(Client& client, const Need& need);

}  // namespace sluice::share
