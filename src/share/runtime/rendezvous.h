#pragma once

#include <map>

#include "share/ipc/rank_table.h"
#include "share/runtime/process.h"

namespace sluice::share {

// A collective's kernel spins until every rank has started it, so one held rank would keep the GPUs
// of the others busy, beside their own servers. So the ranks on a node meet first: each passes its
// gate, says so from its stream, and waits there, on no SM, until the others have too.
//
// A stream waits only for a word of its own process, which a timer writes. So nothing that another
// process does can make it wait for good: it gives up on a rank that is late without being held.
class Rendezvous {
 public:
  using Communicator = const void*;

  explicit Rendezvous(Process& process) : process_(process) {}

  void add(Communicator communicator, std::unique_ptr<RankTable> table, Client& client);
  // Its collectives no longer wait for anything of ours.
  void remove(Communicator communicator);

  // The same in each rank that makes this split, and new for each split. No client for a stranger.
  struct Offspring {
    uint64_t id = 0;
    Client* client = nullptr;
  };
  Offspring split(Communicator parent, int color);

  // Before each collective, with the queue that it will go to.
  void meet(Communicator communicator, StreamQueue& queue);

 private:
  // A stream raises `arrived` to a meeting's ticket, and waits for `released` to reach it.
  struct Turnstile {
    std::atomic<uint32_t> arrived, released;
  };
  // Those of one context. They are never unpinned, since a stream may still name them.
  struct Turnstiles {
    explicit Turnstiles(const Context& context);

    Mapping memory;
    CUdeviceptr address = 0;
    std::vector<Turnstile*> unused;
  };
  struct Meeting {
    uint64_t collective;
    Turnstiles* pool;
    Turnstile* turnstile;
    uint32_t ticket;

    bool has_arrived() const { return turnstile->arrived == ticket; }
    bool is_released() const { return turnstile->released == ticket; }
    void release() const { turnstile->released = ticket; }
  };
  struct Rank {
    std::unique_ptr<RankTable> table;
    Client* client;
    uint64_t collectives = 0, splits = 0;
    std::deque<Meeting> meetings;  // In order, until they are over.
    Nanos lateness{};              // Of the others, for the first of those.
    bool awaits_held_rank = false;
  };

  bool needs_meetings(const Rank& rank) const;
  Turnstiles& turnstiles(const Context& context);
  Nanos step();
  void advance(Rank& rank, Nanos elapsed, Nanos time);
  void give_up(Rank& rank, Nanos time);
  void publish(const Rank& rank, Nanos time) const;
  RankState state_of(const Client& client, Nanos time) const;

  Process& process_;
  Clock& clock_ = process_.environment.clock;

  std::mutex pinning_;
  std::map<const Context*, Turnstiles> pools_;

  std::mutex mutex_;  // Never held across a driver call, which may wait for the timer.
  std::map<Communicator, Rank> ranks_;
  Nanos patience_ = timing::kRankPatience;
  Nanos last_step_{}, last_meeting_{}, last_given_up_{};
  std::unique_ptr<Timer> timer_;
};

}  // namespace sluice::share
