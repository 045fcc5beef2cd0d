#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "share/engine/client.h"
#include "support/log.h"

namespace sluice::share {

// Whom work is done for: the program that `sluice run` started, or a thread client.
// It becomes a Client on each GPU that it uses.
struct Tenant {
  Settings settings;
  std::atomic<bool> is_scheduled = true;
  std::atomic<Nanos> stays_until = Nanos::max();
  std::map<const Gpu*, Client*> clients;           // Guarded by the process.
  std::map<const Context*, CUstream> own_streams;  // Of a thread client. Likewise.
};

// The calling thread's part in this.
struct ThreadState {
  Tenant* tenant = nullptr;
  bool moves_default_stream = false;
};

inline thread_local constinit ThreadState this_thread_state;

// Everything that Sluice keeps in a process. It is made at the first use of the GPU and never
// destroyed, since the program's threads may outlive its static objects.
class Process {
 public:
  // Null when calls should pass straight through.
  static Process* active() {
    const State state = state_.load(std::memory_order_acquire);
    return state == State::kOn ? instance_ : state == State::kUnknown ? start(false) : nullptr;
  }
  // For thread clients, which need no `sluice run`. Throws if the settings are bad.
  static Process& require();
  // Makes calls pass through from now on.
  static void give_up(const char* cause);

  // Null if nobody schedules work on that stream from this thread.
  Lane* lane(CUstream stream);
  // The client of the program as a whole, on the current or the given GPU. May be null.
  Client* own_client();
  Client* own_client(CUdevice device);
  Context& context(CUcontext handle);
  std::vector<Client*> clients();
  bool has_several_clients() const { return has_several_clients_; }
  // False if none of its clients ever will, which is quicker to ask than whose a stream is.
  bool may_slice() const { return settings_.may_slice() || surroundings_.has_thread_clients; }

  Tenant& add_thread_tenant(Settings settings);
  // The tenant's priority stream in the current context.
  CUstream own_stream(Tenant& tenant);
  // Gives up the side streams that the tenant has used, and its seats after `grace`.
  void release(Tenant& tenant, Nanos grace);
  void resume(Tenant& tenant);

  void before_capture();
  void after_capture() { --surroundings_.captures; }
  void forget_stream(CUstream stream);
  // Runs `destroy` with all polling paused, then asks which contexts it took.
  void forget_contexts(const std::function<bool(const Context&)>& is_gone,
                       const std::function<void()>& destroy);
  // Changes whenever a context goes.
  uint64_t context_epoch() const { return context_epoch_; }

 private:
  enum class State { kUnknown, kOn, kIdle, kOff };

  Process();
  static Process* start(bool required);
  static void after_fork_in_child();
  static void at_exit();

  Lane* find_lane(CUcontext current, CUstream stream);
  const Gpu& gpu(CUdevice device);
  std::vector<Context*> contexts();
  Context& find_context(CUcontext handle);
  Client& client(Tenant& tenant, const Gpu& gpu);
  void keep_files(bool is_last);
  Nanos keep_code_private();

  static inline std::atomic<State> state_ = State::kUnknown;
  static inline Process* instance_ = nullptr;

  const Settings settings_ = settings_from_environment();
  Surroundings surroundings_;
  std::atomic<uint64_t> routing_epoch_ = 1;  // Outdates each thread's remembered lane.
  std::atomic<uint64_t> context_epoch_ = 0;
  std::atomic<bool> has_several_clients_ = false;
  std::mutex capture_start_;

  std::mutex mutex_;
  std::map<CUdevice, Gpu> gpus_;
  std::deque<Context> all_contexts_;
  std::map<CUcontext, Context*> contexts_;
  std::deque<Tenant> tenants_;
  Tenant* own_tenant_ = nullptr;
  std::deque<Client> clients_;
  std::map<CUstream, Tenant*> stream_owners_;

  Nanos last_save_ = now();
  Worker scribe_;
  Worker copyist_;
};

// Runs Sluice's part of a hooked call. The program's call goes ahead whatever happens here.
template <class Action>
void attempt(Action&& action) noexcept {
  try {
    if (Process* process = Process::active()) action(*process);
  } catch (const std::exception& error) {
    Process::give_up(error.what());
  }
}

}  // namespace sluice::share
