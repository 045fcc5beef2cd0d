// Who runs when.

#include "simulation.h"

namespace sluice::share {
namespace {

using Scheduling = Simulation;

TEST_F(Scheduling, AJobStopsWhileAHigherClientIsBusy) {
  Program &server = client(kHigh), &job = client(kLow);
  job.keep_busy(300us);
  EXPECT_TRUE(runs(job));
  server.keep_busy(2ms);
  EXPECT_TRUE(is_held(job));
  EXPECT_TRUE(job.client().membership.slot().is_held());
  EXPECT_EQ(server.progress(), 100);
  server.stop_launching();
  EXPECT_TRUE(runs(job));
}

TEST_F(Scheduling, ARequestWaitsForOneIntervalAtMostAndTheJobGetsTheRest) {
  Program &server = client(kHigh), &job = client(kLow);
  job.keep_busy(50us);
  run_for(50ms);
  const int64_t before = job.finished;
  const Nanos start = timeline.now();
  for (int request = 0; request < 200; ++request) {
    ASSERT_LE(server.request(100us, 10), 1ms + timing::kGateInterval);
    run_for(4ms + request * 1us);
  }
  EXPECT_GT((job.finished - before) * 50.0us / (timeline.now() - start), 0.78);
}

TEST_F(Scheduling, AClientIsIdleOnceItsStreamsDrainWithNoSynchronise) {
  Program &server = client(kHigh), &job = client(kLow);
  server.request(2ms, 5);
  server.launch(2ms, 100);
  EXPECT_NEAR(job.request(10us) / 1.0ms, 200, 1.5);
}

TEST_F(Scheduling, TheJobMayStartFirstAndCoast) {
  Program& job = client(kLow);
  job.keep_busy(10us);
  run_for(200ms);
  EXPECT_EQ(job.client().membership.totals.gates, 0);
  client(kHigh).keep_busy(2ms);
  EXPECT_TRUE(is_held(job));
}

TEST_F(Scheduling, AServerIsBusyForWorkThatItIssuedWhileCoasting) {
  Program& server = client(kHigh);
  server.request(8ms, 5);
  server.request(1us, 5000);
  server.launch(8ms, 100);
  run_for(790ms);
  EXPECT_TRUE(server.client().membership.slot().busy);
  run_for(20ms);
  EXPECT_FALSE(server.client().membership.slot().busy);
}

TEST_F(Scheduling, WorkThatWasQueuedDuringAServersHiccupCanBeHeld) {
  Program &server = client(kHigh), &job = client(kLow);
  server.clock.is_frozen = true;
  run_for(200ms);
  job.launch(5ms, 100);
  server.clock.is_frozen = false;
  run_for(10ms);
  EXPECT_LE(server.request(1ms), 6ms);
  server.keep_busy(2ms);
  EXPECT_TRUE(is_held(job));
  EXPECT_GT(job.unfinished(), 90);

  server.stop_launching();
  server.clock.is_frozen = true;
  run_for(timing::kGoneAfter + 10ms);
  EXPECT_FALSE(job.client().membership.company().has_anyone);
}

TEST_F(Scheduling, EachPriorityHoldsThoseBelowIt) {
  Program &first = client(2), &second = client(3), &third = client(4);
  third.keep_busy(300us);
  EXPECT_TRUE(runs(third));
  second.keep_busy(2ms);
  EXPECT_TRUE(is_held(third) && runs(second));
  first.keep_busy(2ms);
  EXPECT_TRUE(is_held(second) && is_held(third) && runs(first));
}

TEST_F(Scheduling, GatesAreSpacedByLearnedDurations) {
  client(kHigh);
  Program& job = client(kLow, {{"--gate-interval", "10ms"}});
  job.request(200us, 10);
  const uint64_t before = job.client().membership.totals.gates;
  job.request(200us, 200);
  EXPECT_EQ(job.client().membership.totals.gates - before, 4);
}

TEST_F(Scheduling, SlicesLengthenBesideAServerWithLongRequests) {
  Program &server = client(kHigh), &job = client(kLow),
          &fixed = client(kLow, {{"--gate-interval", "150us"}});
  const auto serve = [&](Nanos length) {
    for (int request = 0; request < 5; ++request) server.request(length), run_for(20ms);
  };
  serve(45ms);
  EXPECT_EQ(job.client().slice_length(false), 500us);
  EXPECT_EQ(job.client().slice_length(true), 150us);
  EXPECT_EQ(fixed.client().slice_length(false), 150us);
  serve(100us);
  EXPECT_EQ(job.client().slice_length(false), 150us);
}

TEST_F(Scheduling, AFailedLaunchGivesTheDriversErrorAndHoldsNobody) {
  Program &server = client(kHigh), &job = client(kLow);
  EXPECT_EQ(server.launch(10us, 1, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_LT(job.request(10us), 2ms);
}

TEST_F(Scheduling, AGraphYieldsMidway) {
  Program& job = client(kLow);
  CUgraphExec graph = job.capture(2ms, 500);
  Program& server = client(kHigh);
  job.finished = 0;
  job.replay(graph);
  run_for(51ms);
  server.keep_busy(2ms);
  EXPECT_TRUE(is_held(job));
  EXPECT_EQ(job.finished, 26);
  server.stop_launching();
  job.synchronise();
  EXPECT_EQ(job.finished, 500);
}

TEST_F(Scheduling, WithoutGatesLaunchesAreHeldOnTheHost) {
  for (const char* failure : {"cuMemHostRegister_v2=1", "cuStreamWaitValue32_v2=801"}) {
    gpu.failures = failure;
    Program &server = client(kHigh), &job = client(kLow);
    server.keep_busy(2ms);
    run_for(1ms);
    const Nanos start = timeline.now();
    job.launch(300us, 10);
    EXPECT_NEAR((timeline.now() - start) / 1.0ms, 10 * 10, 11) << failure;
    server.stop_launching();
    run_for(200ms);
    EXPECT_LT(job.request(300us, 10), 4ms) << failure;
  }
}

class UnderMps : public Simulation {
 protected:
  UnderMps() { gpu.is_under_mps = true; }

  // A server whose requests are GPU-bound, once it has been measured. It is then never idle.
  Program& measured_server(std::string_view slowdown) {
    Program& server = client(kHigh, {{"--slowdown", slowdown}});
    client(kLow);
    for (int request = 0; request < 6; ++request) server.request(5ms, 10), run_for(10ms);
    return server;
  }

  // The first one's share of the device.
  double share_of(Program& one, Nanos kernel, Nanos span) {
    return one.progress(span) * seconds(kernel) / seconds(span);
  }
};

TEST_F(UnderMps, AJobRunsBesideAServerThatCanAffordIt) {
  Program &job = client(kLow), &server = measured_server("1000%");
  server.launch(5ms, 30);
  EXPECT_LT(job.request(2ms), 10ms);
}

TEST_F(UnderMps, NothingRunsBesideAServerThatAllowsNoSlowdown) {
  Program &job = client(kLow), &server = measured_server("0%");
  server.launch(5ms, 30);
  EXPECT_GT(job.request(2ms), 150ms);
}

TEST_F(UnderMps, AJobShowsAsHeldWhileOnlyItsLongWorkIsBarred) {
  Program &job = client(kLow), &server = measured_server("200%");
  server.launch(5ms, 30);
  job.launch(1500us);
  run_for(20ms);
  const Slot& slot = job.client().membership.slot();
  EXPECT_TRUE(slot.gate & kBrief);
  EXPECT_TRUE(slot.is_held());
}

TEST_F(UnderMps, ALaunchBoundServerStopsTheJobOnceItsWorkGrows) {
  for (const auto& [kernel, count] : {std::pair<Nanos, int>{50ms, 2}, {200us, 50}}) {
    Program &server = client(kHigh, {{"--slowdown", "20%"}}), &job = client(kLow);
    server.request(200us, 10);
    for (int launch = 1; launch <= 20'000; ++launch) {
      server.launch(1us), run_for(10us);
      if (launch % 1000 == 0) server.synchronise();
    }
    ASSERT_EQ(server.client().membership.slot().overlap_level, OverlapLevel::kAll);

    job.keep_busy(2ms, 1);
    const auto serve_for = [&, kernel = kernel, count = count](Nanos span) {
      const int64_t before = job.finished;
      for (const Nanos end = timeline.now() + span; timeline.now() < end;)
        server.request(kernel, count);
      return job.finished - before;
    };
    serve_for(500ms);
    EXPECT_LT(serve_for(1s), 50) << kernel.count();  // Of 500, when a level is tried again.
    job.stop_launching();
    run_for(1s);
  }
}

TEST_F(UnderMps, EqualsShareFairlyWhateverTheirKernels) {
  for (const Nanos kernel : {1ms, 3ms, 5ms, 7ms}) {
    Program &coarse = client(kLow), &fine = client(kLow);
    coarse.keep_busy(kernel);
    fine.keep_busy(200us);
    run_for(500ms);
    const double share = share_of(coarse, kernel, 2s);
    EXPECT_NEAR(share / (1 - share), 1, 0.1) << kernel.count();
    coarse.stop_launching(), fine.stop_launching();
    run_for(1s);
  }
}

TEST_F(UnderMps, StoppingAJobEarnsItNoCredit) {
  Program &first = client(kLow), &second = client(kLow);
  first.keep_busy(500us);
  second.keep_busy(500us);
  run_for(200ms);
  first.clock.is_frozen = true;
  run_for(3s);
  first.clock.is_frozen = false;
  EXPECT_NEAR(share_of(first, 500us, 1s), 0.5, 0.025);
}

TEST_F(UnderMps, AMinimumShareCoversLongWorkBesideAServerThatAdmitsTheRest) {
  Program &job = client(kLow, {{"--min-share", "25%"}}), &server = measured_server("200%");
  job.keep_busy(1500us);
  const int64_t before = job.finished;
  for (int request = 0; request < 20; ++request) server.request(5ms, 8);
  EXPECT_GT(job.finished - before, 30);
}

TEST_F(Scheduling, AMinimumShareOpensTheGatesForThatPartOfTheTime) {
  Program &server = client(kHigh), &job = client(kLow, {{"--min-share", "25%"}});
  server.keep_busy(2ms);
  job.keep_busy(300us);
  run_for(100ms);
  const auto& held = job.client().membership.totals.held_nanoseconds;
  const int64_t before = held;
  EXPECT_GT(job.progress(2s), 200);
  EXPECT_NEAR(Nanos(held - before) / 2.0s, 0.75, 0.025);
}

TEST_F(Scheduling, AJobGetsThroughItsStartUpBesideAServerThatIsNeverIdle) {
  client(kHigh).keep_busy(2ms);
  Program& job = start(kLow);
  const Nanos start = timeline.now();
  for (int kernel = 1; kernel <= 50; ++kernel) job.request(kernel * 10us, 4);
  EXPECT_LT(timeline.now() - start, 4s);

  job.keep_busy(300us);
  run_for(1s);
  EXPECT_EQ(job.progress(5s), 0);
}

TEST_F(Scheduling, AStartUpThatNeverEndsIsHeldInTheEnd) {
  client(kHigh).keep_busy(2ms);
  Program& job = start(kLow);
  unsigned shapes = 0;
  const auto loop = job.clock.repeat(
      "loop", [&] { return job.unfinished() < 8 ? job.launch(1ms, 1, ++shapes), 5us : 500us; });
  EXPECT_GT(job.progress(25s), 1000);
  EXPECT_EQ(job.progress(2s), 0);
}

}  // namespace
}  // namespace sluice::share
