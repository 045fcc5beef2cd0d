#pragma once

#include <map>

#include "share/runtime/client.h"

namespace sluice::share {

// The pools of stream-ordered allocations. A pool keeps freed memory, so its client is charged for
// all that it has reserved. A null pool stands for the memory of a GPU's graphs.
class Pools {
 public:
  explicit Pools(const Driver& driver) : driver_(driver) {}

  void locate(CUmemoryPool pool, CUmemLocation location);
  // Nothing for a GPU's default pool.
  std::optional<CUmemLocation> location(CUmemoryPool pool);
  void forget(CUmemoryPool pool);

  // Counts allocations in, or out.
  void add(Client& client, CUmemoryPool pool, int64_t bytes);
  // Asks the driver what the client's pools hold.
  void refresh(Client& client);
  // Has them give back all that they can.
  void trim(Client& client);

  struct Holdings {
    uint64_t charged = 0;
    uint64_t spare = 0;  // What a trim might give back.
  };
  Holdings holdings(const Client& client);

 private:
  struct Pool {
    int64_t live = 0;
    int64_t reserved = 0;
    bool is_trimmed = false;  // And nothing has been allocated or freed since.
    bool is_destroyed = false;

    int64_t charged() const { return std::max(live, reserved); }
  };

  void refresh(Client& client, CUmemoryPool handle, Pool& pool);

  const Driver& driver_;
  std::mutex mutex_;
  std::map<CUmemoryPool, CUmemLocation> locations_;
  std::map<Client*, std::map<CUmemoryPool, Pool>, std::less<>> pools_;
};

// The most that a graph's own allocations hold at one time.
uint64_t footprint(const Driver& driver, CUgraph graph);

}  // namespace sluice::share
