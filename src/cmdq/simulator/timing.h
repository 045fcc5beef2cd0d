#pragma once

#include <vector>

#include "cmdq/format/hardware.h"
#include "cmdq/format/queue.h"

namespace sluice::cmdq {

// When an entry ran: from `start` up to, but not including, `end`.
struct Interval {
  int64_t start = 0, end = 0;
  int32_t lane = 0;  // Its TE or VE, or its place among the transfers in flight.
};

struct Timeline {
  std::vector<Interval> entries;
  int64_t cycles = 0;
  int64_t bank_conflict_cycles = 0;  // What commands took beyond their price, waiting for banks.
};

// Runs a checked queue on the event-driven model. An idle engine takes its ready entry of the
// lowest id; transfers that are past their set-up share DRAM evenly from moment to moment.
Timeline time_queue(const Queue& queue, const Hardware& hardware, Step step);
inline Timeline time_queue(const Queue& queue, const Hardware& hardware) {
  return time_queue(queue, hardware, queue.first_step());
}

}  // namespace sluice::cmdq
