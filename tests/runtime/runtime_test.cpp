#include <gmock/gmock.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "graph/builder.h"
#include "pipeline/compile.h"
#include "runtime/kernel_cache.h"
#include "runtime/memory_plan.h"

namespace sluice::runtime {
namespace {

namespace fs = std::filesystem;

TEST(MemoryPlan, BuffersThatLiveTogetherNeverOverlap) {
  std::mt19937 random(3);
  std::vector<Lifetime> buffers(300);
  for (int step = 0; step < std::ssize(buffers); ++step) {
    buffers[step] = {random() % 5000, step, step + static_cast<int>(random() % 9)};
  }
  const auto [offsets, bytes] = plan_memory(buffers);
  EXPECT_LT(bytes, 12 * 5000);
  for (size_t i = 0; i < buffers.size(); ++i) {
    ASSERT_LE(offsets[i] + buffers[i].bytes, bytes);
    for (size_t j = i + 1; j < buffers.size() && buffers[j].first <= buffers[i].last; ++j) {
      ASSERT_TRUE(offsets[i] + buffers[i].bytes <= offsets[j] ||
                  offsets[j] + buffers[j].bytes <= offsets[i]);
    }
  }
}

class CacheTest : public ::testing::Test {
 protected:
  CacheTest() { setenv("SLUICE_CACHE_DIR", folder_.c_str(), 1); }
  ~CacheTest() override {
    unsetenv("CXX");
    fs::remove_all(folder_);
  }

  static std::unique_ptr<Executable> compile_scaling(int factor) {
    graph::Graph graph;
    const graph::Value x = graph.add_input("x", {DType::kInt32, {graph.add_symbol("n", 4)}});
    graph.add_output(x * factor);
    graph.add_output(reduce(graph::Reducer::kSum, x, {0}));
    return compile(std::move(graph), {{open_device("cpu")}});
  }

  static int last_of_scaled_ones(const Executable& executable, int64_t count) {
    const Tensor ones = Tensor::of({count}, std::vector<int32_t>(count, 1));
    return executable.run({&ones, 1})[0].to_vector<int32_t>().back();
  }

  std::vector<fs::file_time_type> entries() const {
    std::vector<fs::file_time_type> times;
    for (const auto& entry : fs::recursive_directory_iterator(folder_))
      times.push_back(entry.last_write_time());
    return times;
  }

  const fs::path folder_ =
      fs::path(::testing::TempDir()) / ("sluice-cache-" + std::to_string(getpid()));
};

TEST_F(CacheTest, NewSizesAndWarmStartsCompileNothing) {
  const auto executable = compile_scaling(3);
  const auto cold = entries();
  for (int64_t count = 1; count < 100; ++count)
    ASSERT_EQ(last_of_scaled_ones(*executable, count), 3);
  EXPECT_EQ(last_of_scaled_ones(*compile_scaling(3), 5), 3);
  EXPECT_EQ(entries(), cold);
}

TEST_F(CacheTest, ThreadsMayCompileOneGraphAtOnce) {
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([] { EXPECT_EQ(last_of_scaled_ones(*compile_scaling(5), 9), 5); });
  }
}

TEST_F(CacheTest, ADamagedEntryCountsAsAbsent) {
  const KernelCache cache("test", ".bin");
  cache.write(std::vector<std::string>{"a", "b"}, std::string(100, 'x'));
  EXPECT_EQ(cache.read("b"), std::string(100, 'x'));
  for (const size_t length : {131, 40, 0}) {
    fs::resize_file(cache.path_of("b"), length);
    EXPECT_EQ(cache.read("b"), std::nullopt);
  }
  cache.write(std::vector<std::string>{"a", "b"}, "mended");
  EXPECT_EQ(cache.read("b"), "mended");
}

TEST_F(CacheTest, KilledWritersLeaveWholeEntries) {
  const KernelCache cache("test", ".bin");
  const std::vector<std::string> names = {"a", "b"};
  const std::string binary(1 << 20, 'x');
  cache.write(names, binary);
  for (int round = 0; round < 10; ++round) {
    const pid_t writer = fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) {
      while (true) cache.write(names, binary);
    }
    EXPECT_EQ(cache.read("a"), binary);
    usleep(700 * round);
    kill(writer, SIGKILL);
    waitpid(writer, nullptr, 0);
    EXPECT_EQ(cache.read("b"), binary);
  }
}

TEST_F(CacheTest, PruningTakesWhatWasUsedLeastRecently) {
  const KernelCache cache("test", ".cubin");
  const std::vector<std::string> names = {"fresh", "old", "older", "oldest"};
  for (int age = 0; age < 4; ++age) {
    cache.write({&names[age], 1}, std::string(968, 'x'));
    const auto then = fs::file_time_type::clock::now() - std::chrono::hours(24 * age);
    fs::last_write_time(cache.path_of(names[age]), then);
  }
  fs::copy(cache.path_of("old"), folder_ / "users.cubin");
  fs::last_write_time(folder_ / "users.cubin", fs::last_write_time(cache.path_of("oldest")));
  ASSERT_TRUE(cache.read("oldest"));

  prune_kernels(folder_, 3000);
  EXPECT_FALSE(fs::exists(cache.path_of("older")));
  EXPECT_TRUE(fs::exists(cache.path_of("old")));
  prune_kernels(folder_, 0);
  EXPECT_FALSE(fs::exists(cache.path_of("old")));
  EXPECT_TRUE(cache.read("fresh") && cache.read("oldest") && fs::exists(folder_ / "users.cubin"));
}

TEST_F(CacheTest, AMissingCompilerIsNamed) {
  setenv("CXX", "no-such-compiler", 1);
  EXPECT_THAT(
      [] { compile_scaling(2); },
      ::testing::ThrowsMessage<Error>(::testing::HasSubstr("'no-such-compiler' can't be run")));
}

}  // namespace
}  // namespace sluice::runtime
