#pragma once

#include "share/memory/allocator.h"
#include "share/memory/ledger.h"
#include "share/memory/legacy_ipc.h"
#include "share/memory/swapper.h"

namespace sluice::share {

// A process's device memory. An allocation is charged by the ledger, given room by the swapper,
// and made by the driver or, if it is to be movable, by the allocator.
struct Memory {
  explicit Memory(Process& process);

  Pools pools;
  MovableMemory movable;
  Allocator allocator;
  LegacyIpc ipc;
  Swapper swapper;
  Ledger ledger{pools, swapper};
};

}  // namespace sluice::share
