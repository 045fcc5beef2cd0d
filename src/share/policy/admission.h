#pragma once

#include <cstdint>
#include <span>

#include "share/timing.h"

// Who may run. Pure functions: no clock, no driver, no shared state.
namespace sluice::share {

constexpr int kHighestPriority = 0;
constexpr int kLowestPriority = 7;

// What limits an operation's speed.
enum class Bound : uint8_t { kUnknown, kCompute, kMemory };

// What an operation takes from the GPU.
struct Demand {
  Nanos duration{};     // Zero while unknown.
  double sm_share = 1;  // The part of the SMs that it occupies.
  Bound bound = Bound::kUnknown;
};

// A gate waits for one of these bits in its client's gate word.
enum WorkClass : uint32_t {
  kNarrow = 1 << 0,  // Under the SM threshold and short.
  kNarrowCompute = 1 << 1,
  kNarrowMemory = 1 << 2,
  kBrief = 1 << 3,
  kLong = 1 << 4,
};

using Mask = uint32_t;
constexpr Mask kAdmitNone = 0;
constexpr Mask kAdmitAll = (kLong << 1) - 1;

WorkClass classify(const Demand& demand, double sm_threshold);

// Whether work of class `later` is admitted whenever work of class `gate` is.
bool covers(WorkClass gate, WorkClass later);

// How much a busy client lets lower ones run beside it.
enum class OverlapLevel : uint8_t { kNone, kComplementary, kBrief, kAll };

// One live process, or thread client, as the others see it.
struct ClientState {
  uint64_t client;
  uint64_t domain;  // Kernels run side by side only within a domain: one context, or one MPS.
  int priority;
  bool busy;
  bool backlogged;  // Has work queued that is waiting for the GPU.
  bool exempt;      // Is taking its minimum share.
  OverlapLevel overlap_level;
  Bound bound;
  Nanos served;    // The length of its turns so far, from a common point when it joined a backlog.
  bool throttled;  // Has used up its duty cycle.
};

// Within a domain the longer kernels win, so backlogged equals take turns. Across domains
// the driver's time slices are fair already. The highest priority never waits for anyone.
bool take_turns(const ClientState& one, const ClientState& other);

// The classes of work that `self` may start. `everyone` may include it.
Mask admit(const ClientState& self, std::span<const ClientState> everyone);

}  // namespace sluice::share
