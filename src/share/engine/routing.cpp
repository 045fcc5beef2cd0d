// Whose work a stream carries, and on which GPU.

#include <algorithm>

#include "share/engine/process.h"

namespace sluice::share {
namespace {

struct RememberedLane {
  CUcontext context;
  CUstream stream;
  Tenant* tenant;
  uint64_t epoch;
  Lane* lane;
};

thread_local constinit RememberedLane remembered{};

bool is_default(CUstream stream) {
  return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

}  // namespace

Lane* Process::lane(CUstream stream) {
  CUcontext current = is_default(stream) ? current_context() : nullptr;
  Tenant* tenant = this_thread_state.tenant;
  const uint64_t epoch = routing_epoch_.load(std::memory_order_acquire);
  if (remembered.stream != stream || remembered.context != current || remembered.tenant != tenant ||
      remembered.epoch != epoch) {
    remembered = {current, stream, tenant, epoch, find_lane(current, stream)};
  }
  return remembered.lane;
}

Lane* Process::find_lane(CUcontext current, CUstream stream) {
  CUcontext handle = current;
  if (!is_default(stream)) SLUICE_CU(cuStreamGetCtx, stream, &handle);
  if (!handle) return nullptr;

  const std::lock_guard lock(mutex_);
  Tenant* tenant = this_thread_state.tenant;
  // By stream first: a backward pass runs on another thread, but on its forward pass's stream.
  if (const auto owner = stream_owners_.find(stream); owner != stream_owners_.end()) {
    tenant = owner->second;
  } else if (tenant && !is_default(stream)) {
    stream_owners_[stream] = tenant;
    ++routing_epoch_;
  }
  if (!tenant || !tenant->is_scheduled) tenant = own_tenant_;
  if (!tenant) return nullptr;

  Context& context = find_context(handle);
  return &client(*tenant, context.gpu).lane(context, stream);
}

const Gpu& Process::gpu(CUdevice device) { return gpus_.try_emplace(device, device).first->second; }

Context& Process::find_context(CUcontext handle) {
  if (const auto found = contexts_.find(handle); found != contexts_.end()) return *found->second;
  const DriverScope scope(handle);
  CUdevice device = 0;
  SLUICE_CU_CHECK(cuCtxGetDevice, &device);
  return *(contexts_[handle] = &all_contexts_.emplace_back(handle, gpu(device)));
}

Context& Process::context(CUcontext handle) {
  const std::lock_guard lock(mutex_);
  return find_context(handle);
}

std::vector<Context*> Process::contexts() {
  const std::lock_guard lock(mutex_);
  std::vector<Context*> all;
  all.reserve(contexts_.size());
  for (const auto& [handle, context] : contexts_) all.push_back(context);
  return all;
}

Client* Process::own_client() {
  CUdevice device = 0;
  return SLUICE_CU(cuCtxGetDevice, &device) == CUDA_SUCCESS ? own_client(device) : nullptr;
}

Client* Process::own_client(CUdevice device) {
  const std::lock_guard lock(mutex_);
  return own_tenant_ ? &client(*own_tenant_, gpu(device)) : nullptr;
}

Tenant& Process::add_thread_tenant(Settings settings) {
  const std::lock_guard lock(mutex_);
  surroundings_.has_thread_clients = true;
  return tenants_.emplace_back(std::move(settings));
}

CUstream Process::own_stream(Tenant& tenant) {
  CUcontext handle = current_context();
  if (!handle) return nullptr;
  const std::lock_guard lock(mutex_);
  Context& context = find_context(handle);
  CUstream& stream = tenant.own_streams[&context];
  if (stream) return stream;

  const DriverScope scope(handle);
  int least = 0;
  int greatest = 0;
  SLUICE_CU_CHECK(cuCtxGetStreamPriorityRange, &least, &greatest);
  // Only the highest gets the greatest, and every other thread's default stream is the least.
  const int priority = tenant.settings.priority;
  const int level =
      priority == kHighestPriority
          ? greatest
          : least + (greatest - least) * (kLowestPriority - priority) / kLowestPriority;
  // A blocking stream, so that it stays in order with the default stream that it stands in for.
  SLUICE_CU_CHECK(cuStreamCreateWithPriority, &stream, unsigned{CU_STREAM_DEFAULT}, level);
  stream_owners_[stream] = &tenant;
  ++routing_epoch_;
  client(tenant, context.gpu);
  return stream;
}

void Process::release(Tenant& tenant, Nanos grace) {
  const std::lock_guard lock(mutex_);
  std::erase_if(stream_owners_, [&](const auto& owner) { return owner.second == &tenant; });
  for (const auto& [context, stream] : tenant.own_streams) stream_owners_[stream] = &tenant;
  tenant.stays_until = now() + grace;
  for (const auto& [gpu, client] : tenant.clients) client->seat().stay_until(tenant.stays_until);
  ++routing_epoch_;
}

void Process::resume(Tenant& tenant) {
  const std::lock_guard lock(mutex_);
  tenant.stays_until = Nanos::max();
  for (const auto& [gpu, client] : tenant.clients) client->seat().stay_until(Nanos::max());
  ++routing_epoch_;
}

void Process::forget_stream(CUstream stream) {
  for (Client* client : clients()) client->seal(stream);
  const std::lock_guard lock(mutex_);
  stream_owners_.erase(stream);
  ++routing_epoch_;
}

void Process::forget_contexts(const std::function<bool(const Context&)>& is_gone,
                              const std::function<void()>& destroy) {
  for (Context* context : contexts()) context->enclosure.close();
  const std::vector<Client*> all = clients();
  std::vector<std::unique_lock<std::mutex>> pauses;
  pauses.reserve(all.size());
  for (Client* client : all) pauses.push_back(client->pause_polling());
  destroy();

  const std::lock_guard lock(mutex_);
  std::erase_if(contexts_, [&](const auto& entry) {
    const Context& context = *entry.second;
    if (!is_gone(context)) return false;
    for (Client* client : all) client->drop_lanes(context);
    for (Tenant& tenant : tenants_) {
      if (auto own = tenant.own_streams.extract(&context)) stream_owners_.erase(own.mapped());
    }
    ++context_epoch_;
    ++routing_epoch_;
    return true;
  });
}

}  // namespace sluice::share
