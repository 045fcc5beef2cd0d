#include "share/runtime/process.h"

#include <csignal>

#include "support/log.h"

namespace sluice::share {
namespace {

bool is_default(CUstream stream) {
  return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// A fault while its signal is blocked would end the process, whatever the handler.
void take_bus_errors() {
  if (std::exchange(this_thread.takes_bus_errors, true)) return;
  sigset_t bus_error;
  sigemptyset(&bus_error);
  sigaddset(&bus_error, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &bus_error, nullptr);
}

}  // namespace

Process::Process(Settings given, bool is_client, const Driver& driver, Clock& clock,
                 std::function<void(const Gpu&)> on_new_client)
    : settings(std::move(given)),
      environment{driver, clock},
      on_new_client_(std::move(on_new_client)) {
  if (is_client) own_tenant_ = &tenants_.emplace_back(settings);
}

void Process::stop_scheduling(const char* cause) {
  if (!is_scheduling_.exchange(false)) return;
  if (cause) log::warn("{}; '{}' now runs unscheduled", cause, settings.name);
  for (Client* client : clients()) client->membership.leave(cause != nullptr);
}

StreamQueue* Process::route(CUstream stream) {
  // Nothing coasts during a capture, which saves asking.
  return !this_thread.is_coasting() && driver_.is_capturing(stream) ? nullptr : queue_of(stream);
}

Client* Process::client_of(CUstream stream) {
  StreamQueue* queue = queue_of(driver_.is_capturing(stream) ? CU_STREAM_LEGACY : stream);
  return queue ? &queue->client : nullptr;
}

StreamQueue* Process::queue_of(CUstream stream) {
  ThreadState::Route& last = this_thread.last_route;
  CUcontext current = is_default(stream) ? driver_.current_context() : nullptr;
  Tenant* tenant = this_thread.binding.tenant;
  const uint64_t epoch = routing_epoch_.load(std::memory_order_acquire);
  if (last.stream != stream || last.context != current || last.tenant != tenant ||
      last.epoch != epoch) {
    last = {current, stream, tenant, epoch, find_queue(current, stream)};
  }
  return last.queue;
}

StreamQueue* Process::find_queue(CUcontext current, CUstream stream) {
  CUcontext handle = current;
  if (!is_default(stream)) driver_.cuStreamGetCtx(stream, &handle);
  if (!handle) return nullptr;

  const std::lock_guard lock(mutex_);
  Tenant* tenant = this_thread.binding.tenant;
  // By stream first: a backward pass runs on another thread, but on its forward pass's stream.
  if (const auto owner = stream_owners_.find(stream); owner != stream_owners_.end()) {
    tenant = owner->second;
  } else if (tenant && !is_default(stream)) {
    stream_owners_[stream] = tenant;
    ++routing_epoch_;
  }
  if (!tenant || !tenant->is_scheduled) tenant = own_tenant_;
  if (!tenant) return nullptr;

  auto& [context, partition, queues] = find_context(handle);
  Client& owner = client(*tenant, context.gpu);
  const auto [entry, is_new] =
      queues.try_emplace({&owner, stream}, owner, context, partition, stream, queue_count_ + 1);
  queue_count_ += is_new;
  return &entry->second;
}

const Gpu& Process::gpu(CUdevice device) {
  return gpus_.try_emplace(device, driver_, device).first->second;
}

Process::KnownContext& Process::find_context(CUcontext handle) {
  if (const auto found = contexts_.find(handle); found != contexts_.end()) return *found->second;
  const DriverScope scope(driver_, handle);
  CUdevice device = 0;
  driver_.cuCtxGetDevice.checked(&device);
  return *(contexts_[handle] = &all_contexts_.emplace_back(*this, handle, gpu(device)));
}

Context& Process::context(CUcontext handle) {
  const std::lock_guard lock(mutex_);
  return find_context(handle).context;
}

Client* Process::own_client(std::optional<CUdevice> device) {
  if (!own_tenant_ || (!device && driver_.cuCtxGetDevice(&device.emplace()))) return nullptr;
  const std::lock_guard lock(mutex_);
  return &client(*own_tenant_, gpu(*device));
}

Client& Process::client(Tenant& tenant, const Gpu& gpu) {
  take_bus_errors();
  if (const auto found = tenant.clients.find(&gpu); found != tenant.clients.end())
    return *found->second;
  on_new_client_(gpu);
  has_several_clients_ = !clients_.empty();
  Client& added = clients_.emplace_back(tenant.settings, gpu, environment);
  if (tenant.name != tenant.settings.name) added.rename(tenant.name);
  added.membership.stay_until(tenant.stays_until);
  return *(tenant.clients[&gpu] = &added);
}

std::vector<Client*> Process::clients() {
  const std::lock_guard lock(mutex_);
  std::vector<Client*> all;
  all.reserve(clients_.size());
  for (Client& client : clients_) all.push_back(&client);
  return all;
}

std::vector<Context*> Process::contexts() {
  const std::lock_guard lock(mutex_);
  std::vector<Context*> all;
  all.reserve(contexts_.size());
  for (const auto& [handle, known] : contexts_) all.push_back(&known->context);
  return all;
}

Tenant& Process::add_thread_tenant(int priority, const std::string& name) {
  Settings own = settings;
  own.client = random_id();
  own.priority = priority;
  // Memory belongs to the process.
  own.memory_cap = 0;
  own.swaps = false;
  own.swap_idle = 0ns;
  own.name = name;
  const std::lock_guard lock(mutex_);
  environment.has_thread_clients = true;
  return tenants_.emplace_back(std::move(own));
}

CUstream Process::own_stream(Tenant& tenant) {
  CUcontext handle = driver_.current_context();
  if (!handle) return nullptr;
  const std::lock_guard lock(mutex_);
  Context& context = find_context(handle).context;
  CUstream& stream = tenant.own_streams[&context];
  if (stream) return stream;

  const DriverScope scope = context.enter();
  int least = 0, greatest = 0;
  driver_.cuCtxGetStreamPriorityRange.checked(&least, &greatest);
  // Only the highest gets the greatest, and every other thread's default stream is the least.
  const int level =
      least + (greatest - least) * (kLowestPriority - tenant.settings.priority) / kLowestPriority;
  // A blocking stream, so that it stays in order with the default stream that it stands in for.
  driver_.cuStreamCreateWithPriority.checked(&stream, CU_STREAM_DEFAULT, level);
  stream_owners_[stream] = &tenant;
  ++routing_epoch_;
  client(tenant, context.gpu);
  return stream;
}

void Process::release(Tenant& tenant, Nanos grace) {
  const std::lock_guard lock(mutex_);
  std::erase_if(stream_owners_, [&](const auto& owner) { return owner.second == &tenant; });
  for (const auto& [context, stream] : tenant.own_streams) stream_owners_[stream] = &tenant;
  set_stay(tenant, environment.clock.now() + grace);
}

void Process::resume(Tenant& tenant, const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (!name.empty() && std::exchange(tenant.name, name) != name) {
    for (const auto& [gpu, client] : tenant.clients) client->rename(name);
  }
  set_stay(tenant, Clock::kNever);
}

void Process::set_stay(Tenant& tenant, Nanos until) {
  tenant.stays_until = until;
  for (const auto& [gpu, client] : tenant.clients) client->membership.stay_until(until);
  ++routing_epoch_;
}

void Process::before_capture() {
  const std::lock_guard lock(capture_start_);
  memory.swapper.hold();
  ++environment.captures;
  for (Client* client : clients()) client->poller.seal();
}

void Process::after_capture() {
  --environment.captures;
  memory.swapper.let_go();
  memory.allocator.release_freed();
}

void Process::forget_stream(CUstream stream) {
  for (Client* client : clients()) client->poller.seal(stream);
  const std::lock_guard lock(mutex_);
  stream_owners_.erase(stream);
  ++routing_epoch_;
}

std::vector<CUcontext> Process::end_contexts(CUcontext named,
                                             const std::function<bool()>& destroy) {
  std::unique_lock lock(mutex_);
  const auto candidates = contexts_;
  lock.unlock();
  for (const auto& [handle, known] : candidates) known->partition.close();
  const std::vector<Client*> all = clients();
  std::deque<std::unique_lock<std::mutex>> pauses;
  pauses.push_back(environment.kernel_copies.pause());
  for (Client* client : all) pauses.push_back(client->poller.pause());
  if (!destroy()) return {};

  lock.lock();
  std::vector<CUcontext> gone;
  for (const auto& [handle, known] : candidates) {
    Context& context = known->context;
    // A primary context keeps its handle, but loses its events and memory.
    const bool was_reset =
        context.is_primary && !driver_.active_primary_context(context.gpu.device);
    if (handle != named && !was_reset) continue;
    context.is_gone = true;
    for (Client* client : all) client->poller.drop(context), client->gate.drop(context);
    for (Tenant& tenant : tenants_) {
      if (auto own = tenant.own_streams.extract(&context)) stream_owners_.erase(own.mapped());
    }
    contexts_.erase(handle);
    gone.push_back(handle);
    ++routing_epoch_;
  }
  return gone;
}

}  // namespace sluice::share
