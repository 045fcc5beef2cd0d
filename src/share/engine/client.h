#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "share/activity.h"
#include "share/catalog.h"
#include "share/curiosity.h"
#include "share/engine/brief_mutex.h"
#include "share/engine/lane.h"
#include "share/engine/work.h"
#include "share/seat.h"
#include "share/trace.h"

namespace sluice::share {

// What all the clients of a process have in common.
struct Surroundings {
  SavedKernels saved_kernels;
  std::unique_ptr<Trace> trace;
  // While a stream captures, a query could break the capture, so launches bring their own markers.
  std::atomic<int> captures = 0;
  // Streams of one context may share a hardware queue, where a gate would stop them all.
  std::atomic<bool> has_thread_clients = false;
  const uint64_t domain = random_id();
};

// An operation between Client::begin and Client::finish.
struct Ticket {
  Lane* lane = nullptr;
  Record record;
  std::optional<WorkClass> inner_gate;  // For between the kernels of a long library call.
  bool is_coasting = false;
  bool needs_marker = false;
  bool made_busy = false;
};

// One client on one GPU: its queues of operation records, and the scheduler thread that retires
// them and notices idleness. The program's own threads issue the operations (issue.cpp and
// yield.cpp); the rest is in client.cpp and retire.cpp.
class Client {
 public:
  Client(const Settings& settings, const Gpu& gpu, Surroundings& surroundings);

  // Marks the client busy, and gates or holds the operation as needed.
  Ticket begin(Lane& lane, const Work& work, const Caller* caller);
  // Before each further kernel of the same operation.
  void resume(const Ticket& ticket);
  void finish(const Ticket& ticket, bool was_issued);

  // Retires what has finished. `synchronised` says that the caller has just waited for the GPU.
  void poll(bool synchronised = false);
  // Puts a marker behind unmarked work, so that these streams need not be touched again.
  void seal(CUstream only = nullptr);
  // Forgets a context that is gone. Polling must be paused.
  void drop_lanes(const Context& context);
  [[nodiscard]] std::unique_lock<std::mutex> pause_polling() { return std::unique_lock(polling_); }

  Lane& lane(Context& context, CUstream stream);
  // A copy of what is known now. With no caller, it is as long as under any caller.
  Profile profile_of(const Work& work, const Caller* caller);
  void unlearn(const Work& work);
  void export_profiles(SavedKernels& saved);

  // Whether anyone can hold this client up, or be held up by it.
  bool may_be_held() const { return seat_.has_higher() || seat_.has_equal(); }
  bool holds_others() const { return seat_.has_lower(); }
  // How long the pieces of long work on this stream should be, or zero to leave it whole.
  Nanos slice_length(CUstream stream) const;
  // The gate word as the GPU sees it, or zero if launches are held on the host instead.
  CUdeviceptr gate_address(const Context& context);

  bool has_pending_work();
  void stop();

  const Settings& settings() const { return settings_; }
  const Gpu& gpu() const { return gpu_; }
  Seat& seat() { return seat_; }

 private:
  using Lock = std::unique_lock<BriefMutex>;

  Profile& find_profile(Lock& lock, const Work& work, const Caller* caller);
  Ticket open_record(Lane& lane, const Work& work, const Caller* caller);
  void close_record(Ticket ticket, bool was_issued);
  bool should_confine(const Lane& lane, const Work& work, const Profile& profile) const;
  bool may_coast(const Lane& lane, Nanos time) const;
  Nanos gate_interval() const;
  void yield_before(Lane& lane, WorkClass work, std::optional<WorkClass> gate);
  void hold_on_host(WorkClass work);
  bool is_held_on_host() const;
  void replace_gates();

  void poll_lane(Lane& lane, bool synchronised);
  void retire(Lane& lane, size_t count, bool synchronised);
  void measure(Lane& lane, Record& record);

  Nanos schedule();
  bool is_poll_due(Nanos time) const;
  Nanos next_poll_in(Nanos time) const;
  void publish(Nanos time);
  void report(Nanos time);
  // Whether it matters to see at once that the work has drained.
  bool is_attentive() const { return seat_.stops_lower() || surroundings_.trace; }
  // Whether it watches its work only for the feedback's sake, as a launch-bound server does.
  bool is_easygoing() const { return holds_others() && !is_attentive() && !seat_.has_equal(); }

  const Settings& settings_;
  const Gpu& gpu_;
  Surroundings& surroundings_;
  Seat seat_;
  const uint32_t track_ = static_cast<uint32_t>(random_id() >> 44) + 1;

  std::mutex polling_;  // Held while streams are queried, and taken before mutex_.
  BriefMutex mutex_;    // Never held across a driver call.
  Activity activity_;
  Catalog catalog_;
  Curiosity curiosity_;
  std::map<std::pair<const Context*, CUstream>, Lane> lanes_;
  std::vector<Lane*> listed_;  // The lanes that may have records.
  Nanos compute_lead_{};       // Recent compute-bound time less memory-bound time.

  std::atomic<Nanos> last_coast_{};  // With company. Activity hears of it when it matters.

  std::atomic<Slot*> gate_page_ = &seat_.slot();
  std::atomic<CUdeviceptr> gate_address_ = 0;
  std::atomic<CUcontext> gate_context_ = nullptr;  // The one that pinned it.
  std::atomic<bool> gates_work_ = true;

  Nanos last_poll_{};
  Nanos last_report_{};
  Mask traced_gate_ = 0;
  Worker scheduler_;
};

// While one lives, the client may be waiting for the others' work, so it soon stops holding them.
// Under MPS, allocating, freeing and loading a module can wait for the whole GPU.
class Blocked {
 public:
  explicit Blocked(Client* client) : client_(client) {
    if (client_) client_->seat().slot().blocked_since = now();
  }
  Blocked(const Blocked&) = delete;
  ~Blocked() {
    if (client_) client_->seat().slot().blocked_since = 0ns;
  }

 private:
  Client* client_;
};

}  // namespace sluice::share
