#pragma once

#include <deque>
#include <thread>

#include "share/policy/gate_spacer.h"
#include "share/runtime/sm_partition.h"

namespace sluice::share {

struct Client;

// An operation, from its launch until it is known to have finished.
struct Record {
  Profile* profile = nullptr;
  Demand demand;             // As it was known at the launch.
  Mask gates = kAdmitNone;   // The classes that it waits for.
  bool is_reshaped = false;  // It runs in slices, or on a part of the SMs.
  Nanos issued{};
  Event start;  // If it is being timed.
  Event end;    // A marker: when it completes, so have all the records before it.
};

// One stream of one client, which it lives as long as. All threads' default streams in a context
// make one queue, with a marker on every record, since no other thread can query them.
struct StreamQueue {
  Client& client;
  Context& context;
  SmPartition& partition;
  const CUstream stream;
  const uint32_t number;

  // The poller's.
  std::deque<Record> records;
  Nanos seen_running{};  // The last time that a poll found work unfinished.
  int open_tickets = 0;  // Records that threads are still issuing, and may yet put a marker on.
  bool is_listed = false;
  std::atomic<Nanos> since_marker{};
  // While this holds, operations get no record: the last one has no marker, so it lasts until the
  // stream drains and stands for them too. Whoever would end that record clears this first.
  std::atomic<bool> is_coasting = false;

  // The gate's.
  GateSpacer spacer;
  std::thread::id last_thread;

  // The profiler's: the last traced operation's end, from which the next one is placed in time.
  Event anchor;
  Nanos anchor_time{};

  bool is_per_thread() const { return stream == CU_STREAM_PER_THREAD; }
};

// A record on its way through `submit`, with what each step tells the later ones.
struct Ticket {
  StreamQueue* queue = nullptr;
  Record record;
  bool is_coasting = false;
  bool is_first = false;  // Nothing else of the client's is unfinished.
  bool made_busy = false;
  bool is_sample = false;    // Its timing is wanted for its profile.
  bool is_familiar = false;  // The profiler can do without the next ones.
  int64_t slices = 1;
  Nanos marker_interval = timing::kMarkerInterval;
  std::optional<WorkClass> inner_gate;  // For between its slices, or a long library call's kernels.
};

}  // namespace sluice::share
