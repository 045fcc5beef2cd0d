#pragma once

#include "cmdq/simulator/cost.h"

// What a design takes besides time, from the tables of its hardware file.
namespace sluice::cmdq {

// In microjoules.
struct Energy {
  double te = 0, ve = 0, spm = 0, dram = 0, leakage = 0;

  double total() const { return te + ve + spm + dram + leakage; }
  Energy& operator+=(const Energy& other);
};

// In square millimetres.
struct Area {
  double te, ve, spm;

  double total() const { return te + ve + spm; }
};

// Without leakage, which goes by time. The entry is resolved, and `cost` is its cost.
Energy energy_of(const Entry& entry, const Cost& cost, const Hardware& hardware);
double leakage_over(int64_t cycles, const Hardware& hardware);
Area area_of(const Hardware& hardware);

}  // namespace sluice::cmdq
