#include "cmdq/simulator/simulation.h"

#include <algorithm>

#include "support/error.h"
#include "support/progress.h"

namespace sluice::cmdq {

void TimedRun::for_each_event(const std::function<void(const Event&)>& visit) const {
  std::vector<std::pair<int64_t, EntryId>> starts;
  for (EntryId id = 0; id < std::ssize(timeline.entries); ++id)
    if (const Interval& when = timeline.entries[id]; when.end > when.start)
      starts.emplace_back(when.start, id);
  std::ranges::sort(starts);

  for (const auto& [offset, id] : starts) {
    const Interval interval{start + offset, start + timeline.entries[id].end,
                            timeline.entries[id].lane};
    const auto emit = [&, id = id](const Entry& entry) {
      visit({id, entry, interval, cost_of(entry, *hardware)});
    };
    const Entry& entry = queue->entries[id];
    follows_position(entry) ? emit(resolve(entry, step)) : emit(entry);
  }
}

std::vector<EntryId> critical_path(const Queue& queue, const Timeline& timeline) {
  const std::vector<Interval>& times = timeline.entries;
  const auto end_of = [&](EntryId id) { return times[id].end; };
  std::vector<EntryId> by_end, path;
  for (EntryId id = 0; id < std::ssize(times); ++id)
    if (times[id].end > times[id].start) by_end.push_back(id);
  std::ranges::stable_sort(by_end, {}, end_of);

  // Of the commands that end in one cycle, the likeliest reason for the later one's start.
  const auto blame = [&](EntryId id) {
    if (path.empty()) return 0;
    const Entry& later = queue.entries[path.back()];
    if (std::ranges::count(later.deps, id)) return 2;
    return int(engine_of(queue.entries[id].opcode) == engine_of(later.opcode) &&
               times[id].lane == times[path.back()].lane);
  };
  for (int64_t now = timeline.cycles; now > 0; now = times[path.back()].start) {
    const auto candidates = std::ranges::equal_range(by_end, now, {}, end_of);
    SLUICE_ASSERT(!candidates.empty());
    path.push_back(*std::ranges::max_element(candidates, {}, blame));
  }
  return path;
}

Workload::Workload(const Program& program)
    : program_(program), runs_{{&program.main.queue, program.main.queue.first_step()}} {}

Workload::Workload(const Program& program, const std::vector<Tokens>& prompts, int64_t new_tokens)
    : program_(program), runs_(plan_generation(program, prompts, new_tokens)), generates_(true) {}

TimedRun Workload::time(const Run& run, int64_t start) const {
  return {run, &hardware(), time_queue(*run.queue, hardware(), run.step), start};
}

void Workload::for_each_run(const std::function<void(const TimedRun&)>& visit) const {
  int64_t now = 0;
  Progress progress("timing", runs_.size());
  for (const Run& run : runs_) {
    const TimedRun timed = time(run, now);
    visit(timed);
    now = timed.end();
    progress.advance();
  }
}

}  // namespace sluice::cmdq
