#include "cmdq/reports/occupancy.h"

#include "cmdq/format/access.h"
#include "cmdq/format/stretches.h"

namespace sluice::cmdq {
namespace {

class BankLives {
 public:
  BankLives(int64_t cycles, int64_t windows) : histogram_(cycles, windows) {}

  void read(int64_t begin, int64_t end, Interval when) {
    const auto last = lives_.cut(end);
    for (auto it = lives_.cut(begin); it != last; ++it)
      if (Interval& life = it->second; life.end > 0) life.end = std::max(life.end, when.end);
  }

  // Views count with their bounds, so a write may begin while the life before still lasts.
  void write(int64_t begin, int64_t end, Interval when) {
    const auto last = lives_.cut(end), first = lives_.cut(begin);
    for (auto it = first; it != last; ++it) {
      const int64_t start = it->second.start, stop = std::min(it->second.end, when.start);
      histogram_.add(start, stop, double(std::next(it)->first - it->first) * (stop - start));
    }
    lives_.replace(first, last, when);
  }

  Histogram finish(int64_t bytes, int64_t cycles) && {
    write(0, bytes, {cycles, cycles});
    return std::move(histogram_);
  }

 private:
  Stretches<Interval> lives_;
  Histogram histogram_;
};

}  // namespace

std::vector<Histogram> spm_occupancy(const TimedRun& run, int64_t windows) {
  const Hardware::Spm& spm = run.hardware->spm;
  std::vector<BankLives> banks(spm.num_banks, BankLives(run.timeline.cycles, windows));
  run.for_each_event([&](const Event& event) {
    const Interval when{event.interval.start - run.start, event.interval.end - run.start};
    for (const Access& access : accesses_of(event.entry)) {
      const int64_t begin = access.operand.offset, end = access.end();
      if (access.operand.bank == kDram || begin == end) continue;
      BankLives& bank = banks[access.operand.bank];
      access.writes ? bank.write(begin, end, when) : bank.read(begin, end, when);
    }
  });
  std::vector<Histogram> histograms;
  histograms.reserve(banks.size());
  for (BankLives& bank : banks)
    histograms.push_back(std::move(bank).finish(spm.bank_size_bytes, run.timeline.cycles));
  return histograms;
}

}  // namespace sluice::cmdq
