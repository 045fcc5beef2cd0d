// --max-share, and the pressure that a slowed client puts on jobs.

#include <fstream>
#include <random>

#include "share/memory/host_store.h"
#include "simulation.h"

namespace sluice::share {
namespace {

class Limits : public Simulation {
 protected:
  // The part of the time in which the GPU runs that program's kernels.
  double share_of(Program& program, Nanos kernel, Nanos span = 5s) {
    return seconds(kernel * program.progress(span)) / seconds(span);
  }

  // Only the variable tells a given slowdown from the default.
  Program& server_promised(const char* slowdown) {
    setenv("SLUICE_SLOWDOWN", slowdown, 1);
    Program& server = client(kHigh);
    unsetenv("SLUICE_SLOWDOWN");
    return server;
  }

  // Leaves the GPU to the next case of a loop.
  static void finish(Program& program) {
    program.stop_launching();
    program.synchronise();
    program.process().stop_scheduling();
  }

  // A request every few milliseconds, beside whatever runs. Gives their mean time.
  Nanos serve(Program& server, Nanos span) {
    std::minstd_rand luck(1);
    Nanos total{};
    int requests = 0;
    for (const Nanos end = timeline.now() + span; timeline.now() < end; ++requests) {
      total += server.request(1ms);
      run_for(Nanos(2'000'000 + luck() % 3'000'000));
    }
    return total / requests;
  }
};

TEST_F(Limits, MaxShareHoldsAloneWhateverTheKernelsLength) {
  for (const Nanos kernel : {Nanos(100us), Nanos(3ms), Nanos(40ms)}) {
    for (const auto& [flag, share] : {std::pair("10%", 0.1), {"30%", 0.3}, {"80%", 0.8}}) {
      Program& job = client(kLow, {{"--max-share", flag}});
      job.keep_busy(kernel, kernel < 1ms ? 32 : 4);
      run_for(500ms);
      EXPECT_NEAR(share_of(job, kernel), share, 0.02) << flag << " of " << kernel.count() << " ns";
      finish(job);
    }
  }
}

TEST_F(Limits, MaxShareHoldsForAProgramThatWaitsForEachStep) {
  Program& job = client(kHigh, {{"--max-share", "30%"}});
  const Nanos start = timeline.now();
  for (int step = 0; step < 300; ++step) job.request(500us, 10);
  EXPECT_NEAR(1.5 / seconds(timeline.now() - start), 0.3, 0.02);
}

TEST_F(Limits, AThrottledServerLeavesItsTimeToAJob) {
  Program &server = client(kHigh, {{"--max-share", "30%"}}), &job = client(kLow);
  server.keep_busy(500us);
  job.keep_busy(100us);
  run_for(500ms);
  EXPECT_NEAR(share_of(job, 100us), 0.7, 0.05);
}

TEST_F(Limits, AGivenSlowdownCostsAJobItsTimeAndADefaultOneDoesNot) {
  for (const bool is_given : {false, true}) {
    Program& server = is_given ? server_promised("10%") : client(kHigh);
    serve(server, 100ms);
    Program& job = client(kLow);
    job.keep_busy(1500us, 4);
    serve(server, 10s);
    EXPECT_EQ(job.client().membership.duty() < 1, is_given);
    EXPECT_TRUE(is_given || server.client().membership.slot().misses_target);

    run_for(3s);  // An idle server presses nobody.
    EXPECT_EQ(job.client().membership.duty(), 1);
    finish(job);
    finish(server);
  }
}

TEST_F(Limits, AGivenSlowdownCoversAJobThatHadLoweredTheClockBefore) {
  for (const auto& [added, duty, tolerance] : {std::tuple(0.0, 1.0, 0.01), {0.5, 0.55, 0.2}}) {
    Program& job = client(kLow);
    job.keep_busy(100us);
    Program& server = server_promised("25%");
    double mean = 0;
    for (int turn = -40; turn < 40; ++turn) {
      const double now = job.client().membership.duty();
      server.slowness = 1 + added * now * now;
      serve(server, 200ms);
      if (turn >= 0) mean += now / 40;
    }
    EXPECT_NEAR(mean, duty, tolerance) << added;
    finish(job);
    finish(server);
  }
}

TEST_F(Limits, AGivenSlowdownHoldsThoughTimingsIncludeTheirLaunch) {
  for (const auto& [kernel, is_slowed] : {std::pair(250us, false), {600us, true}}) {
    Program& server = server_promised("10%");
    server.launch_time = 120us;
    const Nanos alone = serve(server, 100ms);
    Program& job = client(kLow);
    job.keep_busy(kernel, 8);
    serve(server, 8s);
    EXPECT_LT(seconds(serve(server, 8s)) / seconds(alone), 1.1);
    EXPECT_EQ(job.client().membership.duty() < 1, is_slowed);
    finish(job);
    finish(server);
  }
}

TEST_F(Limits, AServerWhoseOwnWorkHasGrownLetsAJobGoAgain) {
  Program& server = server_promised("25%");
  serve(server, 100ms);
  Program& job = client(kLow);
  job.keep_busy(100us);
  server.slowness = 1.5;
  serve(server, 6s);
  EXPECT_LT(job.client().membership.duty(), 1);
  serve(server, 24s);
  EXPECT_EQ(job.client().membership.duty(), 1);
}

TEST_F(Limits, HostMemoryIsTheLeastThatAnyCgroupLeaves) {
  constexpr int64_t kGibibyte = 1 << 30, kMargin = 256 << 20;
  const auto put = [&](const std::string& name, const auto& contents) {
    create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << contents << '\n';
  };
  put("proc/meminfo", "MemTotal: 99999999 kB\nMemAvailable: 67108864 kB");
  EXPECT_EQ(available_host_memory(folder), 64 * kGibibyte - kMargin);

  put("proc/self/cgroup", "0::/pods/one");
  put("sys/fs/cgroup/pods/one/memory.max", "max");
  put("sys/fs/cgroup/pods/memory.max", 8 * kGibibyte);
  put("sys/fs/cgroup/pods/memory.current", 7 * kGibibyte);
  put("sys/fs/cgroup/pods/memory.stat", "anon 1\ninactive_file 2147483648");
  EXPECT_EQ(available_host_memory(folder), 3 * kGibibyte - kMargin);

  put("proc/self/cgroup", "4:memory:/seen/from/the/host");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", kGibibyte);
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", kGibibyte);
  EXPECT_EQ(available_host_memory(folder), 0);
}

}  // namespace
}  // namespace sluice::share
