#include "share/policy.h"

#include <utility>

namespace sluice::share {
namespace {

constexpr Mask kAllNarrow = kNarrow | kNarrowCompute | kNarrowMemory;

Mask complementing(Bound bound) {
  switch (bound) {
    case Bound::kCompute: return kNarrow | kNarrowMemory;
    case Bound::kMemory: return kNarrow | kNarrowCompute;
    default: return kAllNarrow;
  }
}

Mask beside_higher(const Standing& self, const Standing& higher) {
  // Across domains the driver would hand over the whole GPU for a time slice.
  if (self.domain != higher.domain) return kAdmitNone;
  switch (higher.latitude) {
    case Latitude::kComplementary: return complementing(higher.bound);
    case Latitude::kBrief: return kAllNarrow | kBrief;
    case Latitude::kAll: return kAdmitAll;
    default: return kAdmitNone;
  }
}

bool has_the_turn(const Standing& equal, const Standing& self) {
  const auto place = [](const Standing& one) { return std::pair(one.served / kTurn, one.client); };
  return self.backlogged && equal.backlogged && place(equal) < place(self);
}

}  // namespace

bool take_turns(const Standing& one, const Standing& other) {
  return one.priority == other.priority && one.priority != kHighestPriority &&
         one.domain == other.domain;
}

WorkClass classify(const Demand& demand, double sm_threshold) {
  if (demand.duration <= 0ns || demand.duration > kBriefLimit) return kLong;
  if (demand.sm_share >= sm_threshold || demand.duration > kNarrowBudget) return kBrief;
  switch (demand.bound) {
    case Bound::kCompute: return kNarrowCompute;
    case Bound::kMemory: return kNarrowMemory;
    default: return kNarrow;
  }
}

bool covers(WorkClass gate, WorkClass later) {
  return gate == later || later == kNarrow || (gate >= kBrief && gate > later);
}

Mask admit(const Standing& self, std::span<const Standing> everyone) {
  if (self.exempt) return kAdmitAll;
  Mask mask = kAdmitAll;
  for (const Standing& other : everyone) {
    if (other.client == self.client || !other.busy) continue;
    if (other.priority < self.priority) mask &= beside_higher(self, other);
    if (take_turns(self, other) && has_the_turn(other, self)) mask = kAdmitNone;
  }
  return mask;
}

}  // namespace sluice::share
