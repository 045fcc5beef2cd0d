#include "share/memory/memory.h"

#include "share/runtime/process.h"

namespace sluice::share {

Memory::Memory(Process& process)
    : pools(process.environment.driver),
      movable(process.environment.driver),
      allocator(process.environment, movable),
      ipc(process.environment, movable, allocator),
      swapper(process, movable, pools) {}

}  // namespace sluice::share
