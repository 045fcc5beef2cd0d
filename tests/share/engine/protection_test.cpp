// Clients that stop, and places that are taken, damaged or deleted.

#include <fstream>
#include <random>

#include "share/ipc/notice.h"
#include "simulation.h"

namespace sluice::share {
namespace {

class Protection : public Simulation {
 protected:
  std::pair<Program&, Program&> held_pair() {
    Program &server = client(kHigh), &job = client(kLow);
    job.keep_busy(300us);
    run_for(200ms);
    server.keep_busy(2ms);
    EXPECT_TRUE(is_held(job));
    return {server, job};
  }

  // Takes every place that a client of that priority can have.
  std::list<ClientTable> crowd(int priority) {
    StateFolder().prepare();
    for (std::list<ClientTable> tables;;) {
      try {
        tables.emplace_back().join(table, priority);
      } catch (const InputError&) {
        return tables;
      }
    }
  }

  int notices() {
    return std::ranges::count_if(std::filesystem::directory_iterator(folder),
                                 [](auto& file) { return bool(Notice::read(file)); });
  }

  const std::filesystem::path table = folder / "GPU-f0f0f0f0-f0f0-f0f0-f0f0-f0f0f0f0f0f0.roster1";
};

TEST_F(Protection, TheJobGoesOnWhileItsServerIsStopped) {
  const auto [server, job] = held_pair();
  server.clock.is_frozen = true;
  EXPECT_GT(job.progress(100ms), 0);
  server.clock.is_frozen = false;
  EXPECT_TRUE(is_held(job));
}

TEST_F(Protection, TheJobGoesOnAtOnceWhenItsServerEnds) {
  const auto [server, job] = held_pair();
  server.process().stop_scheduling();
  EXPECT_GT(job.progress(5ms), 0);
}

TEST_F(Protection, AStoppedJobsQueueDrains) {
  const auto [server, job] = held_pair();
  job.clock.is_frozen = true;
  run_for(200ms);
  EXPECT_EQ(job.unfinished(), 0);
}

TEST_F(Protection, AServerThatMakesNoProgressLetsGoNowAndThen) {
  Program &server = client(kHigh), &job = client(kLow);
  server.launch(2s);
  int open = 0;
  for (int look = 0; look < 1000; ++look, run_for(1ms))
    open += job.client().membership.slot().gate == kAdmitAll;
  EXPECT_NEAR(open, 380, 40);
}

TEST_F(Protection, AServerInALongAllocationLetsGoUntilItReturns) {
  const auto [server, job] = held_pair();
  if (const Blocked allocating(&server.client().membership); true) {
    std::ignore = Blocked(&server.client().membership);  // Another thread's, which is over at once.
    EXPECT_GT(job.progress(15ms), 0);
  }
  EXPECT_TRUE(is_held(job));
}

TEST_F(Protection, JobsCannotTakeAServersPlace) {
  Program& job = client(kLow);
  const auto jobs = crowd(kLow);
  client(kHigh).keep_busy(2ms);
  job.keep_busy(300us);
  EXPECT_TRUE(is_held(job));
  EXPECT_EQ(notices(), 0);
}

TEST_F(Protection, AClientWithNoPlaceSaysSoAndTriesAgain) {
  Program& server = client(kHigh);
  auto jobs = crowd(kLow);
  Program& job = client(kLow);
  server.keep_busy(2ms);
  job.keep_busy(300us);
  EXPECT_TRUE(runs(job));
  EXPECT_EQ(notices(), 1);

  jobs.pop_front();
  run_for(300ms);
  EXPECT_TRUE(is_held(job));
  EXPECT_EQ(notices(), 0);
}

// A thread's fault on a truncated table may be handled only after the table has been joined anew.
TEST_F(Protection, ATableThatIsBlankedBeforeItsFirstBeatIsNotCurrent) {
  StateFolder().prepare();
  ClientTable clients;
  clients.join(table, kLow);
  EXPECT_TRUE(Mapping::blank(&clients.own()));
  EXPECT_FALSE(clients.is_current(table));
  clients.join(table, kLow);
  EXPECT_TRUE(clients.is_current(table));
}

TEST_F(Protection, AStrictClientDoesNoWorkUntilItHasAPlace) {
  auto jobs = crowd(kLow);
  Program& job = start(kLow, {{"--strict", "true"}});
  EXPECT_EQ(job.launch(1us), CUDA_ERROR_DEVICE_UNAVAILABLE);
  jobs.clear();
  run_for(200ms);
  EXPECT_EQ(job.launch(1us), CUDA_SUCCESS);
}

TEST_F(Protection, AThreadClientGivesItsPlaceBackAndGetsOneAgain) {
  Program& program = client(kLow);
  Tenant& tenant = program.process().add_thread_tenant(kLow, "thread");
  cuCtxSetCurrent(program.context());
  program.process().own_stream(tenant);
  cuCtxSetCurrent(nullptr);
  const size_t free = crowd(kLow).size();

  program.process().release(tenant, 1s);
  run_for(1100ms);
  EXPECT_EQ(crowd(kLow).size(), free + 1);
  program.process().resume(tenant);
  run_for(10us);
  EXPECT_EQ(crowd(kLow).size(), free);
}

TEST_F(Protection, ADeletedFolderHealsAndLeaksNothing) {
  const auto [server, job] = held_pair();
  const long resources = fake_resources();
  for (int round = 0; round < 3; ++round) {
    remove_all(folder);
    run_for(300ms);
    EXPECT_TRUE(is_held(job));
  }
  Program& newcomer = start(kLow);
  newcomer.keep_busy(300us);
  EXPECT_TRUE(is_held(newcomer));

  server.stop_launching(), job.stop_launching();
  run_for(300ms);
  EXPECT_EQ(job.unfinished(), 0);
  EXPECT_EQ(fake_resources(), resources + 2);  // The newcomer's stream and page.
}

TEST_F(Protection, AGraphKeepsItsGatesWhenThePlaceMoves) {
  Program &server = client(kHigh), &job = client(kLow);
  CUgraphExec graph = job.capture(2ms, 100);
  remove_all(folder);
  run_for(300ms);
  job.replay(graph);
  run_for(50ms);
  server.keep_busy(2ms);
  EXPECT_TRUE(is_held(job));
}

TEST_F(Protection, AnyBytesInTheTableHeal) {
  const auto [server, job] = held_pair();
  std::mt19937 random(0);
  for (int round = 0; round < 4; ++round) {
    std::string noise(1 << 16, '\0');
    for (char& byte : noise) byte = static_cast<char>(round % 2 ? random() : 0xff);
    std::fstream(table, std::ios::in | std::ios::out) << noise;
    run_for(200ms);
    ASSERT_TRUE(is_held(job)) << round;
  }
  server.stop_launching();
  EXPECT_TRUE(runs(job));
}

}  // namespace
}  // namespace sluice::share
