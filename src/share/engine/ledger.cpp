#include "share/engine/ledger.h"

#include <map>

#include "share/engine/process.h"

namespace sluice::share {
namespace {

struct Holding {
  Client* client;
  CUcontext context;  // Null for memory that outlives contexts.
  size_t bytes;
  int references = 1;
};

struct Ledger {
  std::mutex mutex;
  std::map<Allocation, Holding> holdings;
  std::map<CUdeviceptr, Allocation> mappings;
  std::atomic<bool> uses_pools = false;

  void release(Allocation allocation) {
    const auto found = holdings.find(allocation);
    if (found == holdings.end() || --found->second.references > 0) return;
    found->second.client->seat().remove_memory(found->second.bytes);
    holdings.erase(found);
  }
};

Ledger& ledger() {
  static auto* const instance = new Ledger;
  return *instance;
}

template <class Change>
void update_ledger(Change change) {
  attempt([&](Process&) {
    const std::lock_guard lock(ledger().mutex);
    change(ledger());
  });
}

// By ownership and not by heartbeat: a stopped process keeps its memory.
uint64_t held_by(Client& client) {
  const Roster& roster = client.seat().roster();
  uint64_t total = 0;
  for (const Slot& slot : roster.slots()) {
    if (slot.client == client.settings().client && roster.is_owned(slot)) total += slot.memory;
  }
  return total;
}

// Counted first and checked after, so that two processes can't both take the last of it.
bool reserve(Client& client, size_t bytes) {
  const uint64_t cap = client.settings().memory_cap;
  if (cap && bytes > cap) return false;
  client.seat().add_memory(bytes);
  if (!cap || held_by(client) <= cap) return true;
  client.seat().remove_memory(bytes);
  return false;
}

// A pool keeps freed memory, which would come on top of the cap.
void trim_pool(const Client& client) {
  CUmemoryPool pool = nullptr;
  if (client.settings().memory_cap && ledger().uses_pools &&
      SLUICE_CU(cuDeviceGetMemPool, &pool, client.gpu().device) == CUDA_SUCCESS) {
    SLUICE_CU(cuMemPoolTrimTo, pool, 0UL);
  }
}

}  // namespace

CUresult allocate_within_cap(Request request,
                             const std::function<CUresult(Allocation&, size_t&)>& allocate) {
  Client* client = nullptr;
  attempt([&](Process& process) {
    client = request.device ? process.own_client(*request.device) : process.own_client();
  });
  Allocation allocation{};
  size_t bytes = request.bytes;
  if (!client) return allocate(allocation, bytes);
  if (!reserve(*client, request.bytes)) return CUDA_ERROR_OUT_OF_MEMORY;

  const Blocked allocating(client);
  if (request.is_pooled) {
    ledger().uses_pools = true;
  } else {
    trim_pool(*client);
  }
  const CUresult result = allocate(allocation, bytes);
  if (result != CUDA_SUCCESS) bytes = 0;
  client->seat().add_memory(bytes - request.bytes);
  if (bytes == 0) return result;

  const bool outlives_context = request.is_pooled || allocation.space == Allocation::kHandle;
  const Holding holding{client, outlives_context ? nullptr : current_context(), bytes};
  update_ledger([&](Ledger& books) {
    books.release(allocation);  // If a graph freed the address, we didn't see it.
    books.holdings.insert_or_assign(allocation, holding);
  });
  return result;
}

void note_retained(Allocation handle) {
  update_ledger([&](Ledger& books) {
    if (const auto found = books.holdings.find(handle); found != books.holdings.end()) {
      ++found->second.references;
    }
  });
}

void note_mapped(CUdeviceptr address, Allocation handle) {
  note_retained(handle);
  update_ledger([&](Ledger& books) { books.mappings[address] = handle; });
}

void note_unmapped(CUdeviceptr address, size_t bytes) {
  update_ledger([&](Ledger& books) {
    auto mapping = books.mappings.lower_bound(address);
    while (mapping != books.mappings.end() && mapping->first - address < bytes) {
      books.release(mapping->second);
      mapping = books.mappings.erase(mapping);
    }
  });
}

void note_freed(Allocation allocation) {
  update_ledger([&](Ledger& books) { books.release(allocation); });
}

void note_context_gone(CUcontext context) {
  update_ledger([&](Ledger& books) {
    std::erase_if(books.holdings, [&](const auto& entry) {
      const Holding& holding = entry.second;
      if (holding.context == context) holding.client->seat().remove_memory(holding.bytes);
      return holding.context == context;
    });
  });
}

void apply_cap(size_t* free, size_t* total) {
  attempt([&](Process& process) {
    Client* client = process.own_client();
    const uint64_t cap = client ? client->settings().memory_cap : 0;
    if (!cap) return;
    if (free) *free = std::min<uint64_t>(*free, cap - std::min(cap, held_by(*client)));
    if (total) *total = std::min<uint64_t>(*total, cap);
  });
}

}  // namespace sluice::share
