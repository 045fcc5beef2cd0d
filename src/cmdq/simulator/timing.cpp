#include "cmdq/simulator/timing.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>

#include "cmdq/format/dependencies.h"
#include "cmdq/simulator/cost.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kNever = int64_t{1} << 62;

template <class T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

// The transfers in flight, and how they share DRAM.
class DramChannel {
 public:
  explicit DramChannel(const Hardware& hardware)
      : dma_(hardware.dma), taken_(hardware.transfers_in_flight()) {}

  bool has_room() const { return flights_.size() < taken_.size(); }

  // Gives the transfer's lane.
  int32_t start(EntryId id, const Cost& cost, int32_t bank) {
    const int64_t conflicts = std::ranges::count(flights_, bank, &Flight::bank);
    const auto lane = int32_t(std::find(taken_.begin(), taken_.end(), false) - taken_.begin());
    taken_[lane] = true;
    flights_.push_back({id, lane, bank,
                        now_ + cost.setup_cycles + conflicts * dma_.spm_conflict_cycles,
                        double(cost.cycles - cost.setup_cycles)});
    return lane;
  }

  // When a transfer next ends, or starts to stream.
  int64_t next_event() {
    int64_t next = kNever;
    const int sharers = for_each_streaming([](Flight&) {});
    for_each_streaming([&](Flight& flight) {
      const double cycles = std::ceil(flight.work * sharers - kSlack);
      next = std::min(next, now_ + int64_t(std::min<double>(cycles, kNever - now_)));
    });
    for (const Flight& flight : flights_)
      if (flight.streams_at > now_) next = std::min(next, flight.streams_at);
    return next;
  }

  // Moves on to `time`, which is no later than the next event.
  void advance(int64_t time, const auto& on_finish) {
    const int sharers = for_each_streaming([](Flight&) {});
    for_each_streaming([&](Flight& flight) { flight.work -= double(time - now_) / sharers; });
    now_ = time;
    std::erase_if(flights_, [&](const Flight& flight) {
      if (flight.work * sharers > kSlack || flight.streams_at > now_ || sharers == 0) return false;
      taken_[flight.lane] = false;
      on_finish(flight.id);
      return true;
    });
  }

 private:
  static constexpr double kSlack = 1e-6;  // Thirds of a cycle must add up to whole ones.

  struct Flight {
    EntryId id;
    int32_t lane, bank;
    int64_t streams_at;
    double work;  // The cycles that it still needs, with DRAM to itself.
  };

  int for_each_streaming(const auto& visit) {
    int count = 0;
    for (Flight& flight : flights_) {
      if (flight.streams_at > now_) continue;
      visit(flight);
      ++count;
      if (dma_.contention == Contention::kFifo) break;
    }
    return count;
  }

  const Hardware::Dma& dma_;
  std::vector<Flight> flights_;  // Oldest first.
  std::vector<bool> taken_;
  int64_t now_ = 0;
};

// Each bank serves the commands that use it in the order in which they start.
class Banks {
 public:
  explicit Banks(const Hardware& hardware)
      : hardware_(hardware), free_at_(hardware.spm.num_banks) {}

  // For a command that starts now: how long after its own `cycles` it has all its bytes.
  int64_t delay(const Entry& entry, int64_t now, int64_t cycles) {
    const double rate = hardware_.spm.bank_bytes_per_cycle;
    if (rate == 0) return 0;
    double served = 0;
    for_each_bank_use(entry, hardware_, [&](int32_t bank, int64_t bytes) {
      free_at_[bank] = std::max<double>(free_at_[bank], now) + bytes / rate;
      served = std::max(served, free_at_[bank]);
    });
    return int64_t(
        std::clamp<double>(std::ceil(served - now - cycles), 0, double(kNever - now) / 2));
  }

 private:
  const Hardware& hardware_;
  std::vector<double> free_at_;
};

class EventLoop {
 public:
  EventLoop(const Queue& queue, const Hardware& hardware, Step step)
      : queue_(queue),
        hardware_(hardware),
        step_(step),
        graph_(queue),
        waiting_(graph_.size()),
        units_(hardware.num_te + hardware.num_ve + 2),
        dram_(hardware),
        banks_(hardware) {
    timeline_.entries.resize(queue.entries.size());
  }

  Timeline run() && {
    for (int32_t node = 0; node < graph_.size(); ++node) {
      waiting_[node] = int32_t(graph_.before(node).size());
      if (waiting_[node] == 0) release(node);
    }
    for (;;) {
      gather_completions();
      issue();
      const int64_t next =
          std::min(dram_.next_event(), running_.empty() ? kNever : running_.top().first);
      if (next >= kNever) break;
      advance(next);
    }
    if (completed_ < graph_.size()) {
      graph_.order();  // Names a circle of dependencies, if that is why.
      fail("the queue takes over 2^62 cycles");
    }
    timeline_.cycles = now_;
    return std::move(timeline_);
  }

 private:
  // A TE, a VE, the move engine or the host.
  struct Unit {
    MinHeap<EntryId> ready;
    bool busy = false;
    Operand weights;  // Of a TE's last command.
  };

  Unit& unit_of(const Entry& entry) {
    const Engine engine = engine_of(entry.opcode);
    if (engine == Engine::kMove) return units_.end()[-2];
    if (engine == Engine::kHost) return units_.back();
    return units_.at(entry.unit + (engine == Engine::kVector ? hardware_.num_te : 0));
  }

  // Of a command that starts now. Waiting for a bank counts as set-up.
  Cost price(const Entry& entry) {
    if (follows_position(entry)) return price(resolve(entry, step_));
    Cost cost = cost_of(entry, hardware_);
    if (const auto* product = std::get_if<Product>(&entry.command)) {
      const Operand held = std::exchange(unit_of(entry).weights, product->wgt);
      if (product->same_weights && held != product->wgt) {
        cost.cycles = product_cycles(product->m, product->n, product->k, bits_of(product->wgt.type),
                                     bits_of(product->ifm.type), hardware_);
      }
    }
    const int64_t delay = banks_.delay(entry, now_, cost.cycles);
    timeline_.bank_conflict_cycles += delay;
    cost.cycles += delay;
    cost.setup_cycles += delay;
    return cost;
  }

  void release(int32_t node) {
    if (graph_.is_gate(node)) return finished_.push_back(node);
    const Entry& entry = queue_.entries[node];
    timeline_.entries[node].start = now_;
    const Engine engine = engine_of(entry.opcode);
    if (engine == Engine::kControl || is_skipped(entry, step_)) return finished_.push_back(node);
    if (engine == Engine::kDma) return transfers_.push(node);
    Unit& unit = unit_of(entry);
    unit.ready.push(node);
    stirred_.push_back(&unit);
  }

  void gather_completions() {
    while (!finished_.empty()) {
      const int32_t node = finished_.back();
      finished_.pop_back();
      ++completed_;
      if (!graph_.is_gate(node)) timeline_.entries[node].end = now_;
      for (const int32_t later : graph_.after(node))
        if (--waiting_[later] == 0) release(later);
    }
  }

  void issue() {
    for (Unit* unit : stirred_) {
      if (unit->busy || unit->ready.empty()) continue;
      const EntryId id = unit->ready.top();
      unit->ready.pop();
      unit->busy = true;
      const Entry& entry = queue_.entries[id];
      timeline_.entries[id] = {.start = now_, .lane = entry.unit};
      running_.emplace(now_ + std::min(price(entry).cycles, kNever - now_), id);
    }
    stirred_.clear();
    for (; dram_.has_room() && !transfers_.empty(); transfers_.pop()) {
      const EntryId id = transfers_.top();
      const Entry& entry = queue_.entries[id];
      const auto* cache = std::get_if<CacheTransfer>(&entry.command);
      const int32_t bank = cache ? cache->spm.bank : entry.as<Transfer>().spm.bank;
      timeline_.entries[id] = {.start = now_, .lane = dram_.start(id, price(entry), bank)};
    }
  }

  void advance(int64_t time) {
    now_ = time;
    dram_.advance(time, [&](EntryId id) { finished_.push_back(id); });
    for (; !running_.empty() && running_.top().first == time; running_.pop()) {
      finished_.push_back(running_.top().second);
      Unit& unit = unit_of(queue_.entries[finished_.back()]);
      unit.busy = false;
      stirred_.push_back(&unit);
    }
  }

  const Queue& queue_;
  const Hardware& hardware_;
  Step step_;
  Dependencies graph_;
  std::vector<int32_t> waiting_;  // For each node, how many others it still waits for.
  std::vector<int32_t> finished_;
  int32_t completed_ = 0;
  std::vector<Unit> units_;
  std::vector<Unit*> stirred_;  // Those that may be able to start something.
  MinHeap<std::pair<int64_t, EntryId>> running_;
  MinHeap<EntryId> transfers_;
  DramChannel dram_;
  Banks banks_;
  int64_t now_ = 0;
  Timeline timeline_;
};

}  // namespace

Timeline time_queue(const Queue& queue, const Hardware& hardware, Step step) {
  return EventLoop(queue, hardware, step).run();
}

}  // namespace sluice::cmdq
