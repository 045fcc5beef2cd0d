#pragma once

#include "share/memory/movable_memory.h"
#include "share/memory/pools.h"

namespace sluice::share {

class Process;

// Moves a process's memory to the host when others claim it, and back when the process needs it.
// A thread of its own evicts. The thread that is to use the memory restores it.
class Swapper {
 public:
  Swapper(Process& process, MovableMemory& movable, Pools& pools);

  // Runs `allocate`, which takes about that many bytes. If the GPU has no room, it has room made or
  // waits for it, as far as the client's settings allow, and runs it again. `may_be_cached`
  // says that it is of a kind that caching allocators make.
  CUresult with_room(Client& client, uint64_t bytes, const std::function<CUresult()>& allocate,
                     bool may_be_cached = false);

  // Keeps the memory on the GPU across threads, for a capture. It must be resident already.
  void hold() { ++users_; }
  void let_go() { --users_; }

  // No memory moves while the result lives.
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(moving_); }
  // Moving must be paused.
  void drop(CUcontext gone);
  // For the end of the process. Memory can still come back.
  void stop();

 private:
  friend class Residence;

  // What is kept for each GPU.
  struct Card {
    CUcontext context = nullptr;  // That copies are made in.
    CUstream stream = nullptr;
    uint64_t swaps_out = 0, swaps_in = 0;
    const char* refusal = nullptr;
    Nanos refusing_until{};
    bool was_paused = false;
  };

  CUresult enter();
  CUresult restore(Client& client);
  bool refill(Client& client);
  void start();
  void reopen();

  Nanos step();
  bool serve(Client& client);
  void note_use();
  void publish(Client& client);
  uint64_t bytes_to_give(Client& client);
  bool drain();
  const char* evict(Client& client);
  uint64_t all_movable();
  bool fit_store();
  Card* prepare(Client& client);
  void note_swap(Client& client, const char* name, uint64_t bytes, Nanos start);

  Process& process_;
  Environment& environment_;
  const Driver& driver_ = environment_.driver;
  Clock& clock_ = environment_.clock;
  MovableMemory& movable_;
  Pools& pools_;
  const bool is_enabled_;

  std::atomic<int> users_ = 0;
  std::atomic<bool> is_open_ = true;  // All memory is resident, and nobody waits to move it.
  std::atomic<bool> is_draining_ = false;
  std::atomic<bool> was_used_ = false;
  std::recursive_mutex claiming_;  // A slot has room for one claim. Taken before moving_.

  std::mutex moving_;
  std::map<Client*, Card> cards_;
  HostStore store_{driver_};
  uint64_t host_room_;
  Nanos last_survey_{}, store_needed_at_{};
  Nanos last_use_ = clock_.now();

  std::mutex starting_;
  std::unique_ptr<Timer> timer_;
};

// From `begin` until it ends, all the process's memory is on the GPU. A thread may have several.
class Residence {
 public:
  Residence() = default;
  Residence(const Residence&) = delete;
  ~Residence() {
    if (swapper_) end();
  }

  // It waits for as long as it takes, and fails only if the program is interrupted meanwhile.
  CUresult begin(Swapper& swapper) {
    return swapper.is_enabled_ && !swapper_ ? enter(swapper) : CUDA_SUCCESS;
  }
  CUresult run(Swapper& swapper, const auto& call) {
    const CUresult failure = begin(swapper);
    return failure ? failure : call();
  }

 private:
  CUresult enter(Swapper& swapper);
  void end();

  Swapper* swapper_ = nullptr;
};

}  // namespace sluice::share
