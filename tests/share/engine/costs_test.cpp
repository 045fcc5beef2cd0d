// What Sluice itself asks of the driver, which is most of what it costs on a GPU.

#include "simulation.h"

namespace sluice::share {
namespace {

class Costs : public Simulation {
 protected:
  // Since they were last counted.
  int queries() { return take("cuStreamQuery") + take("cuEventQuery"); }
  int events() { return take("cuEventRecord"); }
  int gates() { return take("cuStreamWaitValue32_v2"); }

  // One that launches small kernels more slowly than they run.
  void launch_eagerly(Program& program, int kernels) {
    for (int kernel = 0; kernel < kernels; ++kernel) program.launch(5us), run_for(10us);
    program.synchronise();
  }
  // Of 700 us, as one graph's would be.
  void serve(Program& server, int requests, bool synchronises = true) {
    for (int request = 0; request < requests; ++request) {
      server.launch(700us);
      if (synchronises) server.synchronise();
      run_for(synchronises ? 3ms : 3700us);
    }
  }

 private:
  int take(const char* function) { return std::exchange(gpu.calls[function], 0); }
};

TEST_F(Costs, AloneAThousandLaunchesBringAFewCalls) {
  Program& job = client(kLow);
  launch_eagerly(job, 10'000);
  gpu.calls.clear();
  launch_eagerly(job, 10'000);
  EXPECT_EQ(gates(), 0);
  EXPECT_LE(queries() + events(), 40);
}

TEST_F(Costs, AJobBesideAnIdleServerPaysForGatesByItsWorkAndNotByItsLaunches) {
  client(kHigh);
  Program& job = client(kLow);
  launch_eagerly(job, 10'000);
  gpu.calls.clear();
  launch_eagerly(job, 10'000);
  EXPECT_NEAR(gates(), 10'000 * 5us / timing::kGateInterval, 40);
  EXPECT_LE(events(), 250);
  EXPECT_LE(queries(), 200);
}

TEST_F(Costs, AServerThatSynchronisesIsAskedOnceARequest) {
  Program &server = client(kHigh), &job = client(kLow);
  serve(server, 130);
  gpu.calls.clear();
  serve(server, 100);
  EXPECT_EQ(queries(), 100);

  server.launch(700us);
  job.launch(10us);
  server.synchronise();
  EXPECT_LT(job.synchronise(), 100us);
}

TEST_F(Costs, AServerIsWatchedCloselyOnlyWhileAJobHasWork) {
  Program &server = client(kHigh), &job = client(kLow);
  serve(server, 130, false);
  gpu.calls.clear();
  serve(server, 100, false);
  const int watched = queries();
  run_for(timing::kDormantAfter);
  serve(server, 100, false);
  EXPECT_LT(queries(), watched * 2 / 3);

  // The job is held from its first launch, and soon goes on as promptly as before.
  server.launch(700us);
  EXPECT_NEAR(job.request(10us) / 1.0ms, 1.7, 1);
  run_for(20ms);
  server.launch(700us);
  EXPECT_NEAR(job.request(10us) / 1.0us, 780, 70);
}

TEST_F(Costs, ACallIsNotPlannedWhileAllItsKernelsAreKnownToBeShort) {
  client(kHigh);
  Program& job = client(kLow);
  const Annotation matmul{"matmul", Kind::kLibraryCall, {1e10, 1e7}};
  EXPECT_TRUE(job.would_cut(matmul));
  for (int use = 0; use < 4; ++use) job.call(matmul, 20us);
  EXPECT_FALSE(job.would_cut(matmul));
  EXPECT_TRUE(job.would_cut({matmul.name, Kind::kLibraryCall, {2e10, 1e7}}));

  // As for the same sizes at an odd alignment.
  for (int use = 0; use < 4; ++use) {
    job.call(matmul, 2ms);
    EXPECT_TRUE(job.would_cut(matmul));
  }
}

TEST_F(Costs, AMatmulThatIsSlowForItsSizeStaysCutWhenSlicesGrow) {
  client(kHigh);
  Program& job = client(kLow);
  const Operand half{.element_size = 2};
  const Matmul matmul{4096, 4096, 1792, 1, half, half, half, half};
  // Its FLOPs suggest 600 us, so it is cut at once, and never timed whole.
  for (int use = 0; use < 8; ++use) ASSERT_GT(job.multiply(matmul, 8ms, 150us), 1);
  EXPECT_GT(job.multiply(matmul, 8ms, 500us), 4);
}

}  // namespace
}  // namespace sluice::share
