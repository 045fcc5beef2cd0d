#include "share/memory/ledger.h"

#include "share/memory/claim.h"

namespace sluice::share {

void Ledger::book(const Holding& holding, int64_t bytes) {
  holding.pool ? pools_.add(*holding.owner, holding.pool, bytes)
               : holding.owner->membership.add_memory(bytes);
}

bool Ledger::is_within_cap(Client& client) {
  const uint64_t cap = client.settings.memory_cap;
  if (!cap || client.membership.memory_of_client() <= cap) return true;
  pools_.trim(client);
  return client.membership.memory_of_client() <= cap;
}

CUresult Ledger::charge(const Request& request, const Allocate& allocate) {
  Client& client = request.client;
  const uint64_t cap = client.settings.memory_cap;
  if (client.membership.is_refused()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  if ((cap && request.bytes > cap) || request.bytes > kMostBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!request.pool) client.membership.note_new_work();

  bool is_over_cap = false;  // Then nobody has to make room.
  const auto attempt = [&] {
    const std::optional<CUresult> outcome = allocate_within_cap(request, allocate);
    is_over_cap = !outcome;
    return outcome.value_or(CUDA_SUCCESS);
  };
  const CUresult result = swapper_.with_room(client, request.bytes, attempt, !request.pool);
  return is_over_cap ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

std::optional<CUresult> Ledger::allocate_within_cap(const Request& request,
                                                    const Allocate& allocate) {
  Client& client = request.client;
  const Driver& driver = client.environment.driver;
  const Blocked allocating(&client.membership);
  // Counted first and checked after, so that two processes can't both take the last of it.
  Holding holding{&client, request.pool, static_cast<int64_t>(request.bytes)};
  book(holding, holding.bytes);
  Allocation allocation{};
  size_t bytes = request.bytes;
  std::optional<CUresult> result;
  if (is_within_cap(client)) result = allocate(allocation, bytes);
  if (result != CUDA_SUCCESS) bytes = 0;
  book(holding,
       static_cast<int64_t>(bytes) - std::exchange(holding.bytes, static_cast<int64_t>(bytes)));
  if (bytes == 0) return result;

  // A pool that is in fragments may have grown by more.
  if (request.pool && client.settings.memory_cap &&
      (pools_.refresh(client), !is_within_cap(client))) {
    driver.cuMemFreeAsync(allocation.name, request.stream);
    book(holding, -holding.bytes);
    return std::nullopt;
  }
  if (!request.pool && allocation.space != Allocation::kHandle)
    holding.context = driver.current_context();
  const std::lock_guard lock(mutex_);
  release(allocation);  // If a graph freed the address, we didn't see it.
  holdings_.insert_or_assign(allocation, holding);
  return result;
}

void Ledger::note_graph(CUgraphExec exec, uint64_t footprint) {
  footprints_.take(exec);
  if (footprint > 0) footprints_.put(exec, footprint);
}

CUresult Ledger::charge_graph(Client& client, CUgraphExec exec,
                              const std::function<CUresult()>& launch) {
  const auto bytes = static_cast<int64_t>(footprints_.find(exec));
  if (bytes == 0) return launch();
  pools_.add(client, nullptr, bytes);
  const CUresult result = is_within_cap(client) ? launch() : CUDA_ERROR_OUT_OF_MEMORY;
  pools_.refresh(client);
  pools_.add(client, nullptr, -bytes);
  return result;
}

void Ledger::retain(Allocation handle) {
  const std::lock_guard lock(mutex_);
  if (const auto found = holdings_.find(handle); found != holdings_.end())
    ++found->second.references;
}

void Ledger::map(CUdeviceptr address, Allocation handle) {
  const std::lock_guard lock(mutex_);
  retain(mappings_[address] = handle);
}

void Ledger::unmap(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex_);
  auto mapping = mappings_.lower_bound(address);
  for (; mapping != mappings_.end() && mapping->first - address < bytes;
       mapping = mappings_.erase(mapping)) {
    release(mapping->second);
  }
}

void Ledger::release(Allocation allocation) {
  const std::lock_guard lock(mutex_);
  const auto found = holdings_.find(allocation);
  if (found == holdings_.end() || --found->second.references > 0) return;
  book(found->second, -found->second.bytes);
  holdings_.erase(found);
}

void Ledger::release_all(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(holdings_, [&](const auto& entry) {
    const Holding& holding = entry.second;
    if (holding.context == context) book(holding, -holding.bytes);
    return holding.context == context;
  });
}

void Ledger::correct(Client& client, size_t& free, size_t& total) {
  free = std::min<uint64_t>(free + memory_on_offer(client), total);
  const uint64_t cap = client.settings.memory_cap;
  if (!cap) return;
  pools_.refresh(client);
  free = std::min<uint64_t>(free, cap - std::min(cap, client.membership.memory_of_client()));
  total = std::min<uint64_t>(total, cap);
}

}  // namespace sluice::share
