#include "share/memory/ledger.h"

namespace sluice::share {

CUresult Ledger::charge(Client& client, size_t asked, bool is_pooled, const Allocate& allocate) {
  Membership& owner = client.membership;
  const Driver& driver = client.environment.driver;
  const uint64_t cap = client.settings.memory_cap;
  if (owner.is_refused()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  if (cap && asked > cap) return CUDA_ERROR_OUT_OF_MEMORY;
  // Counted first and checked after, so that two processes can't both take the last of it.
  owner.add_memory(asked);
  if (cap && owner.memory_of_client() > cap) {
    owner.add_memory(-asked);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }

  const Blocked allocating(&owner);
  if (is_pooled) {
    uses_pools_ = true;
  } else {
    owner.note_new_work();
    // A pool keeps freed memory, which would come on top of the cap.
    CUmemoryPool pool = nullptr;
    if (cap && uses_pools_ && !driver.cuDeviceGetMemPool(&pool, client.gpu.device)) {
      driver.cuMemPoolTrimTo(pool, 0);
    }
  }
  Allocation allocation{};
  size_t bytes = asked;
  const CUresult result = allocate(allocation, bytes);
  if (result != CUDA_SUCCESS) bytes = 0;
  owner.add_memory(bytes - asked);
  if (bytes == 0) return result;

  const bool outlives_context = is_pooled || allocation.space == Allocation::kHandle;
  CUcontext context = outlives_context ? nullptr : driver.current_context();
  const std::lock_guard lock(mutex_);
  release(allocation);  // If a graph freed the address, we didn't see it.
  holdings_.insert_or_assign(allocation, Holding{&owner, context, static_cast<int64_t>(bytes)});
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
  found->second.owner->add_memory(-found->second.bytes);
  holdings_.erase(found);
}

void Ledger::release_all(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(holdings_, [&](const auto& entry) {
    const Holding& holding = entry.second;
    if (holding.context == context) holding.owner->add_memory(-holding.bytes);
    return holding.context == context;
  });
}

void apply_cap(const Client& client, size_t* free, size_t* total) {
  const uint64_t cap = client.settings.memory_cap;
  if (!cap) return;
  const uint64_t left = cap - std::min(cap, client.membership.memory_of_client());
  if (free) *free = std::min<uint64_t>(*free, left);
  if (total) *total = std::min<uint64_t>(*total, cap);
}

}  // namespace sluice::share
