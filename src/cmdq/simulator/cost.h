#pragma once

#include <functional>

#include "cmdq/format/entry.h"
#include "cmdq/format/hardware.h"
#include "cmdq/format/queue.h"

// The hardware's prices for one command at a time. timing.h adds waiting and sharing.
namespace sluice::cmdq {

struct Cost {
  int64_t cycles = 0;        // With nothing else running. Includes `setup_cycles`.
  int64_t setup_cycles = 0;  // The part of a transfer that leaves DRAM free for others.
  int64_t bytes = 0;         // Moved to or from DRAM, or inside SPM.
  int64_t aligned_bytes = 0;
  int64_t macs = 0;
  int64_t vector_ops = 0;  // Elements times passes, at a width of `vector_bits`.
  int vector_bits = 0;
};

// An entry that follows the position is priced at its full size: `resolve` it first.
Cost cost_of(const Entry& entry, const Hardware& hardware);

// Calls visit(bank, bytes) for each operand in SPM, with what the command moves to or from it.
void for_each_bank_use(const Entry& entry, const Hardware& hardware,
                       const std::function<void(int32_t, int64_t)>& visit);

// The parts of cost_of, for planners that have no entry yet.
int64_t dram_cycles(int64_t aligned_bytes, const Hardware& hardware);  // Without the set-up.
int64_t product_cycles(int64_t m, int64_t n, int64_t k, int weight_bits, int activation_bits,
                       const Hardware& hardware, bool same_weights = false);
// `bits` is the widest of the data in and out. `passes` is 0 for the opcode's own number.
int64_t vector_cycles(Opcode opcode, int64_t rows, int64_t length, int bits,
                      const Hardware& hardware, int64_t passes = 0);
int64_t move_cycles(int64_t bytes, const Hardware& hardware);

double dram_bytes_per_cycle(const Hardware& hardware);
double peak_macs_per_cycle(int weight_bits, int activation_bits, const Hardware& hardware);

// The longer of a layer's arithmetic at the peak rate and its weights at the full bandwidth.
double roofline_cycles(const Layer& layer, Step step, const Hardware& hardware);

}  // namespace sluice::cmdq
