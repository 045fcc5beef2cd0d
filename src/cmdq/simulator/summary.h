#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cmdq/simulator/energy.h"
#include "cmdq/simulator/simulation.h"

namespace sluice::cmdq {

// What some commands did: those of a layer, a phase or a whole workload.
struct Totals {
  int64_t cycles = 0;
  std::optional<double> roofline_cycles = 0;  // Unknown for a plain 1.0 file.
  int64_t commands = 0;
  int64_t macs = 0;
  int64_t dram_bytes_read = 0, dram_bytes_write = 0, dram_bytes_aligned = 0;
  int64_t kv_bytes_read = 0, kv_bytes_written = 0;
  // Summed over the engines of a kind. DRAM is busy while data streams, not during a set-up.
  int64_t te_cycles = 0, ve_cycles = 0, move_cycles = 0, dram_cycles = 0;
  int64_t host_calls = 0, host_bytes = 0, host_cycles = 0;
  Energy energy;

  void add(const Event& event, const Hardware& hardware);
  Totals& operator+=(const Totals& other);
  // The cycles of the busiest kind of engine, for each engine, and its name.
  std::pair<int64_t, std::string_view> busiest(const Hardware& hardware) const;
  // "TE", "VE", "MOVE", "DRAM" or "HOST", whichever is busiest; "latency" if even that idles half
  // the time.
  std::string_view bound(const Hardware& hardware) const;
};

// For each layer of the run's queue, and last for the commands of no layer. Layers overlap, so each
// has the cycles that it puts on the critical path: they add up to the run. `also` sees each event.
std::vector<Totals> layer_totals(const TimedRun& run,
                                 const std::function<void(const Event&)>& also = {});

struct Summary {
  struct OfLayer {
    const Layer* layer;  // Null for the commands of no layer.
    Totals totals;
  };

  Totals total;
  std::vector<OfLayer> layers;  // Over all runs. A decoder's two queues share names.
  Totals prefill, decode;       // Before the first new token, and after.
  int64_t prompt_tokens = 0, decode_steps = 0;  // Of each sequence.
  int64_t batch = 1;
  std::vector<int64_t> te_cycles, ve_cycles;  // For each engine.
  int64_t dma_cycles = 0;                     // With any transfer in flight.
  int64_t max_concurrent_transfers = 0;
  int64_t bank_conflict_cycles = 0;
};

Summary summarize(const Workload& workload);

}  // namespace sluice::cmdq
