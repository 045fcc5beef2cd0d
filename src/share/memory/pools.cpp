#include "share/memory/pools.h"

namespace sluice::share {

void Pools::locate(CUmemoryPool pool, CUmemLocation location) {
  const std::lock_guard lock(mutex_);
  locations_[pool] = location;
  for (auto& [client, pools] : pools_) {
    if (const auto reused = pools.find(pool); reused != pools.end())
      reused->second.is_destroyed = false;
  }
}

std::optional<CUmemLocation> Pools::location(CUmemoryPool pool) {
  const std::lock_guard lock(mutex_);
  const auto found = locations_.find(pool);
  return found == locations_.end() ? std::nullopt : std::optional(found->second);
}

// Its allocations stay until they are freed.
void Pools::forget(CUmemoryPool handle) {
  const std::lock_guard lock(mutex_);
  locations_.erase(handle);
  for (auto& [client, pools] : pools_) {
    const auto found = pools.find(handle);
    if (found == pools.end()) continue;
    found->second.is_destroyed = true;
    refresh(*client, handle, found->second);
  }
}

void Pools::add(Client& client, CUmemoryPool handle, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  Pool& pool = pools_[&client][handle];
  const int64_t before = pool.charged();
  pool.live += bytes;
  pool.is_trimmed = false;
  client.membership.add_memory(pool.charged() - before);
}

void Pools::refresh(Client& client, CUmemoryPool handle, Pool& pool) {
  cuuint64_t reserved = 0;
  if (!handle) {
    driver_.cuDeviceGetGraphMemAttribute(client.gpu.device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                         &reserved);
  } else if (!pool.is_destroyed) {
    driver_.cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
  }
  const int64_t before = pool.charged();
  pool.reserved = static_cast<int64_t>(reserved);
  client.membership.add_memory(pool.charged() - before);
}

void Pools::refresh(Client& client) {
  const std::lock_guard lock(mutex_);
  const DriverScope scope(driver_, driver_.current_context());
  for (auto& [handle, pool] : pools_[&client]) refresh(client, handle, pool);
}

void Pools::trim(Client& client) {
  const std::lock_guard lock(mutex_);
  const DriverScope scope(driver_, driver_.current_context());
  for (auto& [handle, pool] : pools_[&client]) {
    if (!handle) driver_.cuDeviceGraphMemTrim(client.gpu.device);
    if (handle && !pool.is_destroyed) driver_.cuMemPoolTrimTo(handle, 0);
    pool.is_trimmed = true;
    refresh(client, handle, pool);
  }
}

Pools::Holdings Pools::holdings(const Client& client) {
  const std::lock_guard lock(mutex_);
  Holdings all;
  const auto found = pools_.find(&client);
  if (found == pools_.end()) return all;
  for (const auto& [handle, pool] : found->second) {
    all.charged += pool.charged();
    if (!pool.is_trimmed) all.spare += pool.charged() - pool.live;
  }
  return all;
}

// Nodes come in the order in which they were added, as one stream would run them.
uint64_t footprint(const Driver& driver, CUgraph graph) {
  size_t count = 0;
  driver.cuGraphGetNodes(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) driver.cuGraphGetNodes(graph, nodes.data(), &count);

  std::map<CUdeviceptr, uint64_t> sizes;
  uint64_t live = 0, most = 0;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    driver.cuGraphNodeGetType(node, &type);
    if (CUDA_MEM_ALLOC_NODE_PARAMS made{};
        type == CU_GRAPH_NODE_TYPE_MEM_ALLOC && !driver.cuGraphMemAllocNodeGetParams(node, &made)) {
      most = std::max(most, live += sizes[made.dptr] = made.bytesize);
    }
    if (CUdeviceptr freed = 0;
        type == CU_GRAPH_NODE_TYPE_MEM_FREE && !driver.cuGraphMemFreeNodeGetParams(node, &freed)) {
      live -= std::exchange(sizes[freed], 0);
    }
  }
  return most;
}

}  // namespace sluice::share
