#pragma once

#include <map>

#include "share/graphs/twins.h"
#include "share/memory/memory.h"
#include "share/runtime/client.h"

namespace sluice::share {

// Whom work is done for: the program that `sluice run` started, or a thread client.
// It becomes a Client on each GPU that it uses. The process guards all that is not atomic.
struct Tenant {
  const Settings settings;
  std::string name = settings.name;
  std::atomic<bool> is_scheduled = true;
  Nanos stays_until = Clock::kNever;
  std::map<const Gpu*, Client*> clients;
  std::map<const Context*, CUstream> own_streams;  // Of a thread client.
};

class DryRun;
class LibraryCall;

// All that Sluice keeps for a thread. A library calls the driver by itself, so what its hook knows
// can reach `submit` only through here.
struct ThreadState {
  struct Binding {
    Tenant* tenant = nullptr;
    bool moves_default_stream = false;
  };
  struct Route {
    CUcontext context = nullptr;
    CUstream stream = nullptr;
    Tenant* tenant = nullptr;
    uint64_t epoch = 0;
    StreamQueue* queue = nullptr;
  };

  Binding binding;
  Route last_route;
  LibraryCall* library_call = nullptr;
  DryRun* dry_run = nullptr;
  Annotation declared;  // For its next kernel.
  int residences = 0;
  Nanos retries_until{};  // An allocation that was refused so that it would empty its cache.
  bool takes_bus_errors = false;

  bool is_coasting() const { return last_route.queue && last_route.queue->is_coasting; }
};

inline thread_local constinit ThreadState this_thread;

// The clients of a process, and which of them each stream's work belongs to.
class Process {
 public:
  // With no `is_client`, only thread clients are scheduled. `on_new_client` runs before each one
  // first touches shared state.
  Process(
      Settings settings, bool is_client, const Driver& driver, Clock& clock,
      std::function<void(const Gpu&)> on_new_client = [](const Gpu&) {});

  ~Process() { memory.swapper.stop(); }

  bool is_scheduling() const { return is_scheduling_.load(std::memory_order_relaxed); }
  // Calls pass through from now on. With a cause, that is a failure.
  void stop_scheduling(const char* cause = nullptr);

  // Null if nobody schedules work on that stream from this thread. Captured work is scheduled when
  // its graph is launched.
  StreamQueue* route(CUstream stream);
  // The client that work on `stream` belongs to, captured or not. May be null.
  Client* client_of(CUstream stream);
  // The client of the program as a whole, on the current or the given GPU. May be null.
  Client* own_client(std::optional<CUdevice> device = {});
  Context& context(CUcontext handle);
  std::vector<Client*> clients();
  std::vector<Context*> contexts();
  bool has_several_clients() const { return has_several_clients_; }
  // False if none of its clients ever will, which is quicker to ask than whose a stream is.
  bool may_slice() const { return settings.may_slice() || environment.has_thread_clients; }

  Tenant& add_thread_tenant(int priority, const std::string& name);
  // The tenant's priority stream in the current context.
  CUstream own_stream(Tenant& tenant);
  // Gives up the side streams that the tenant has used, and its places after `grace`.
  void release(Tenant& tenant, Nanos grace);
  // An empty name leaves it as it was.
  void resume(Tenant& tenant, const std::string& name = "");

  GraphTwins& twins() { return twins_; }
  void before_capture();
  void after_capture();
  void forget_stream(CUstream stream);
  // Runs `destroy` with all polling paused. It may end the context `named`, and any primary one.
  // Gives those that have gone.
  std::vector<CUcontext> end_contexts(CUcontext named, const std::function<bool()>& destroy);

  const Settings settings;
  Environment environment;
  Memory memory{*this};

 private:
  struct KnownContext {
    KnownContext(Process& process, CUcontext handle, const Gpu& gpu)
        : context(process.environment.driver, handle, gpu),
          partition(context, process.settings.confinement, process.environment.clock) {}

    Context context;
    SmPartition partition;
    std::map<std::pair<const Client*, CUstream>, StreamQueue> queues;
  };

  StreamQueue* queue_of(CUstream stream);
  StreamQueue* find_queue(CUcontext current, CUstream stream);
  const Gpu& gpu(CUdevice device);
  KnownContext& find_context(CUcontext handle);
  Client& client(Tenant& tenant, const Gpu& gpu);
  void set_stay(Tenant& tenant, Nanos until);

  const Driver& driver_ = environment.driver;
  const std::function<void(const Gpu&)> on_new_client_;
  std::atomic<bool> is_scheduling_ = true;
  std::atomic<bool> has_several_clients_ = false;
  std::atomic<uint64_t> routing_epoch_ = 1;  // Outdates each thread's last route.
  std::mutex capture_start_;

  std::mutex mutex_;
  std::map<CUdevice, Gpu> gpus_;
  std::deque<KnownContext> all_contexts_;
  std::map<CUcontext, KnownContext*> contexts_;
  std::deque<Tenant> tenants_;
  Tenant* own_tenant_ = nullptr;
  std::map<CUstream, Tenant*> stream_owners_;
  uint32_t queue_count_ = 0;
  std::deque<Client> clients_;
  GraphTwins twins_;
};

}  // namespace sluice::share
