#pragma once

#include <atomic>
#include <deque>
#include <thread>

#include "share/engine/gpu.h"
#include "share/gate_spacer.h"
#include "share/profile.h"

namespace sluice::share {

class Client;

// An operation, from its launch until it is known to have finished.
struct Record {
  Profile* profile = nullptr;
  Nanos predicted{};
  Nanos issued{};
  bool is_confined = false;
  Event start;  // If it is being timed.
  Event end;    // A marker: when it completes, so have all the records before it.
};

// One stream of one client. It lives as long as the client, whose lock guards it.
// All threads' default streams in a context make one lane, with a marker on every record, since
// no other thread can query them.
struct Lane {
  Client& client;
  Context& context;
  const CUstream stream;
  const uint32_t number;

  std::deque<Record> records;
  GateSpacer spacer;
  std::thread::id last_thread;
  Nanos since_marker{};
  Nanos seen_running{};  // The last time that a poll found work unfinished.
  int open_tickets = 0;  // Records that threads are still issuing, and may yet put a marker on.
  bool is_listed = false;
  // While this holds, operations get no record: the last one has no marker, so it lasts until the
  // stream drains and stands for them too. Whoever would end that record clears this first.
  std::atomic<bool> is_coasting = false;

  // The last traced operation's end, from which the next one is placed in time.
  Event anchor;
  Nanos anchor_time{};

  bool is_per_thread() const { return stream == CU_STREAM_PER_THREAD; }
};

}  // namespace sluice::share
