#include "share/policy/admission.h"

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

Mask beside_higher(const ClientState& self, const ClientState& higher) {
  // Across domains the driver would hand over the whole GPU for a time slice.
  if (self.domain != higher.domain) return kAdmitNone;
  switch (higher.overlap_level) {
    case OverlapLevel::kComplementary: return complementing(higher.bound);
    case OverlapLevel::kBrief: return kAllNarrow | kBrief;
    case OverlapLevel::kAll: return kAdmitAll;
    default: return kAdmitNone;
  }
}

bool has_the_turn(const ClientState& equal, const ClientState& self) {
  const auto place = [](const ClientState& one) {
    return std::pair(one.served / timing::kTurn, one.client);
  };
  return self.backlogged && equal.backlogged && place(equal) < place(self);
}

}  // namespace

bool take_turns(const ClientState& one, const ClientState& other) {
  return one.priority == other.priority && one.priority != kHighestPriority &&
         one.domain == other.domain;
}

WorkClass classify(const Demand& demand, double sm_threshold) {
  if (demand.duration <= 0ns || demand.duration > timing::kBriefLimit) return kLong;
  if (demand.sm_share >= sm_threshold || demand.duration > timing::kNarrowLimit) return kBrief;
  switch (demand.bound) {
    case Bound::kCompute: return kNarrowCompute;
    case Bound::kMemory: return kNarrowMemory;
    default: return kNarrow;
  }
}

bool covers(WorkClass gate, WorkClass later) {
  return gate == later || later == kNarrow || (gate >= kBrief && gate > later);
}

Mask admit(const ClientState& self, std::span<const ClientState> everyone) {
  if (self.exempt) return kAdmitAll;
  if (self.throttled) return kAdmitNone;
  Mask mask = kAdmitAll;
  for (const ClientState& other : everyone) {
    if (other.client == self.client || !other.busy || other.throttled) continue;
    if (other.priority < self.priority) mask &= beside_higher(self, other);
    if (take_turns(self, other) && has_the_turn(other, self)) mask = kAdmitNone;
  }
  return mask;
}

}  // namespace sluice::share
