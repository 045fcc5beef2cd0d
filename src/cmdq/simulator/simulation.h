#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cmdq/simulator/cost.h"
#include "cmdq/simulator/generation.h"
#include "cmdq/simulator/timing.h"

// Timing whole workloads, and adding up what happened.
namespace sluice::cmdq {

// A command that kept an engine busy.
struct Event {
  EntryId id;
  const Entry& entry;  // Resolved.
  Interval interval;   // From the start of the workload.
  Cost cost;

  Engine engine() const { return engine_of(entry.opcode); }
  int64_t cycles() const { return interval.end - interval.start; }
  bool writes_dram() const {
    return entry.opcode == Opcode::kStore || entry.opcode == Opcode::kKvStore;
  }
};

// A run once it is timed.
struct TimedRun : Run {
  const Hardware* hardware;
  Timeline timeline;
  int64_t start;

  int64_t end() const { return start + timeline.cycles; }
  // In the order in which they start.
  void for_each_event(const std::function<void(const Event&)>& visit) const;
};

// Commands from the last to end back to cycle 0, each of which started as the next in the list
// ended, because it waited for that one or for its engine.
std::vector<EntryId> critical_path(const Queue& queue, const Timeline& timeline);

// Runs that follow one another on one NPU. It refers to the program, which must have passed
// `check`.
class Workload {
 public:
  // The main queue, once.
  explicit Workload(const Program& program);
  // Prompts and the tokens made from them. Their values don't change the timing.
  Workload(const Program& program, const std::vector<Tokens>& prompts, int64_t new_tokens);

  const Program& program() const { return program_; }
  const Hardware& hardware() const { return program_.hardware; }
  const std::vector<Run>& runs() const { return runs_; }
  bool generates() const { return generates_; }

  // Times the runs anew and keeps none, so a long generation takes the memory of one step.
  void for_each_run(const std::function<void(const TimedRun&)>& visit) const;
  TimedRun time(const Run& run, int64_t start = 0) const;

 private:
  const Program& program_;
  std::vector<Run> runs_;
  bool generates_ = false;
};

}  // namespace sluice::cmdq
