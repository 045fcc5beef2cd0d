#include "share/policy/admission.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "share/policy/gate_spacer.h"
#include "share/policy/memory.h"

namespace sluice::share {
namespace {

constexpr WorkClass kClasses[] = {kNarrow, kNarrowCompute, kNarrowMemory, kBrief, kLong};

ClientState state(uint64_t client, int priority, bool busy) {
  return {.client = client, .domain = 1, .priority = priority, .busy = busy};
}

Mask beside(const ClientState& self, const ClientState& other) { return admit(self, {&other, 1}); }

TEST(Policy, OnlyABusyHigherClientHolds) {
  const ClientState job = state(1, 4, true);
  EXPECT_EQ(admit(job, {}), kAdmitAll);
  EXPECT_EQ(beside(job, state(2, 3, true)), kAdmitNone);
  EXPECT_EQ(beside(job, state(2, 3, false)), kAdmitAll);
  EXPECT_EQ(beside(job, state(2, 4, true)), kAdmitAll);
  EXPECT_EQ(beside(job, state(2, 5, true)), kAdmitAll);
}

TEST(Policy, AClientNeverHoldsItself) {
  EXPECT_EQ(beside(state(1, 7, true), state(1, 0, true)), kAdmitAll);
}

TEST(Policy, ComplementaryWorkIsNarrowAndOfTheOtherKind) {
  ClientState server = state(2, 0, true);
  server.overlap_level = OverlapLevel::kComplementary;
  server.bound = Bound::kCompute;
  EXPECT_EQ(beside(state(1, 7, true), server), kNarrow | kNarrowMemory);
  server.bound = Bound::kMemory;
  EXPECT_EQ(beside(state(1, 7, true), server), kNarrow | kNarrowCompute);
  server.bound = Bound::kUnknown;
  EXPECT_EQ(beside(state(1, 7, true), server), kNarrow | kNarrowCompute | kNarrowMemory);
}

TEST(Policy, OverlapCountsOnlyWhereKernelsRunSideBySide) {
  ClientState server = state(2, 0, true);
  server.overlap_level = OverlapLevel::kAll;
  EXPECT_EQ(beside(state(1, 7, true), server), kAdmitAll);
  server.domain = 2;
  EXPECT_EQ(beside(state(1, 7, true), server), kAdmitNone);
}

TEST(Policy, AMinimumShareOverridesEveryone) {
  ClientState job = state(1, 7, true);
  job.exempt = true;
  EXPECT_EQ(beside(job, state(2, 0, true)), kAdmitAll);
}

TEST(Policy, OfTwoWaitingEqualsTheOneAheadYields) {
  ClientState ahead = state(1, 7, true);
  ClientState behind = state(2, 7, true);
  ahead.backlogged = behind.backlogged = true;
  ahead.served = timing::kTurn;
  EXPECT_EQ(beside(ahead, behind), kAdmitNone);
  EXPECT_EQ(beside(behind, ahead), kAdmitAll);
  behind.domain = 2;
  EXPECT_EQ(beside(ahead, behind), kAdmitAll);
  behind.domain = ahead.domain;
  behind.backlogged = false;
  EXPECT_EQ(beside(ahead, behind), kAdmitAll);
}

TEST(Policy, Classes) {
  EXPECT_EQ(classify({0us, 0.1, Bound::kMemory}, 0.5), kLong);
  EXPECT_EQ(classify({2ms, 0.1, Bound::kMemory}, 0.5), kLong);
  EXPECT_EQ(classify({300us, 0.1, Bound::kMemory}, 0.5), kBrief);
  EXPECT_EQ(classify({20us, 0.5, Bound::kMemory}, 0.5), kBrief);
  EXPECT_EQ(classify({20us, 0.1, Bound::kMemory}, 0.5), kNarrowMemory);
  EXPECT_EQ(classify({20us, 0.1, Bound::kCompute}, 0.5), kNarrowCompute);
  EXPECT_EQ(classify({20us, 0.1, Bound::kUnknown}, 0.5), kNarrow);
}

TEST(Policy, SomeoneAlwaysRunsAndGatesCoverWhatTheyClaim) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<ClientState> everyone(1 + random() % 6);
    for (uint64_t id = 0; ClientState & one : everyone) {
      one = {++id,
             random() % 2,
             int(random() % 3),
             true,
             random() % 2 == 0,
             false,
             OverlapLevel(random() % 4),
             Bound(random() % 3),
             Nanos(random() % 100'000'000)};
    }
    bool someone_runs = false;
    for (const ClientState& one : everyone) {
      const Mask mask = admit(one, everyone);
      someone_runs |= mask == kAdmitAll;
      for (const WorkClass gate : kClasses) {
        for (const WorkClass later : kClasses) {
          ASSERT_TRUE(!covers(gate, later) || !(mask & gate) || (mask & later));
        }
      }
    }
    ASSERT_TRUE(someone_runs);
  }
}

int gates_among(int count, WorkClass work, Nanos duration) {
  GateSpacer spacer;
  int gates = 0;
  for (int i = 0; i < count; ++i) gates += spacer.advance(work, duration, 100us).has_value();
  return gates;
}

TEST(GateSpacer, SpacesByPredictedTime) {
  EXPECT_EQ(gates_among(100, kBrief, 25us), 25);
  EXPECT_EQ(gates_among(100, kBrief, 200us), 100);
  EXPECT_EQ(gates_among(100, kLong, 0us), 100);
}

TEST(GateSpacer, WorseWorkNeedsItsOwnGateAndTinyWorkDoesNot) {
  GateSpacer spacer;
  EXPECT_EQ(spacer.advance(kBrief, 5us, 2ms), kBrief);
  EXPECT_EQ(spacer.advance(kLong, 1500us, 2ms), kLong);
  EXPECT_EQ(spacer.advance(kBrief, 500us, 100us), kBrief);
  EXPECT_FALSE(spacer.advance(kNarrowMemory, 5us, 100us));
  EXPECT_EQ(spacer.advance(kBrief, 50us, 100us), kBrief);
}

TEST(Outlook, AServerThatHasYetToSayItIsIdleIsWorthAsking) {
  const MemoryState asker{.client = 1},
      server{.client = 2, .swaps_when_idle = true, .resident = 40};
  const Outlook hope = outlook(asker, {&server, 1}, 0);
  EXPECT_EQ(hope.yielding, 40);
  EXPECT_EQ(hope.offered + hope.awaited, 0);
}

TEST(ClaimDeadline, EachHopeLastsAsLongAsTheManualSays) {
  const auto patience = [](ClaimDeadline::Signs signs, Nanos signs_last = 1h, Nanos moves = 0s) {
    constexpr Nanos kStart = 100s;
    ClaimDeadline deadline(kStart);
    Nanos waited{};
    for (; waited < 1min; waited += 100ms) {
      if (waited > signs_last) signs = {};
      signs.last_progress = kStart + std::min(waited, moves);
      if (deadline.has_passed(signs, kStart + waited)) break;
    }
    return waited;
  };
  EXPECT_EQ(patience({}), 0s);
  EXPECT_EQ(patience({.may_be_offered = true}), 3s);
  EXPECT_EQ(patience({.is_being_served = true}), 13s);
  EXPECT_EQ(patience({.is_being_served = true}, 5s), 8s);
  EXPECT_EQ(patience({.is_being_served = true}, 1h, 20s), 33s);
  EXPECT_EQ(patience({.may_come = true}), 1min);
}

TEST(GateSpacer, OnlyARunOfNarrowWorkGetsNarrowGates) {
  GateSpacer spacer;
  EXPECT_EQ(spacer.advance(kNarrowMemory, 5us, 100us), kBrief);
  EXPECT_FALSE(spacer.advance(kBrief, 20us, 100us));
  for (int i = 0; i < 4; ++i) spacer.advance(kNarrowMemory, 90us, 100us);
  EXPECT_EQ(spacer.advance(kNarrowMemory, 90us, 100us), kNarrowMemory);
  EXPECT_EQ(spacer.advance(kNarrowCompute, 1us, 100us), kBrief);
}

}  // namespace
}  // namespace sluice::share
