// Segments and their replay, on a CPU that pretends to record as a GPU does.

#include <gtest/gtest.h>

#include <algorithm>

#include "graph/builder.h"
#include "pipeline/compile.h"
#include "runtime/device.h"
#include "runtime/segments.h"

namespace sluice::runtime {
namespace {

// Like a caching allocator, it hands out the first free block of a size.
class RecordingCpu : public Device {
 public:
  int recordings = 0;
  size_t copied_bytes = 0;
  size_t largest_allocation = 0;

  loop::Target target() const override { return {true, 1}; }
  KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                      bool) const override {
    return cpu_->generate(kernel, hints, true);
  }
  std::string prelude() const override { return cpu_->prelude(); }
  std::vector<void*> build(std::span<const KernelCode* const> kernels) override {
    return cpu_->build(kernels);
  }
  void transfer(const Copy& copy, Stream) override {
    copied_bytes += copy.bytes;
    cpu_->transfer(copy, nullptr);
  }

  Memory allocate(size_t bytes, Stream) override {
    largest_allocation = std::max(largest_allocation, bytes);
    for (const auto& [size, block] : blocks_) {
      if (size == bytes && block.owner.use_count() == 1) return block;
    }
    return blocks_.emplace_back(bytes, cpu_->allocate(bytes, nullptr)).second;
  }

  void launch(const Launch& launch, std::span<int64_t> arguments, Stream stream) override {
    if (!stream) return cpu_->launch(launch, arguments, nullptr);
    static_cast<Launches*>(stream)->all.emplace_back(launch,
                                                     Ints(arguments.begin(), arguments.end()));
  }

  bool can_replay(Stream) const override { return true; }
  std::unique_ptr<Recording> record(Stream, const std::function<void(Stream)>& work) override {
    auto launches = std::make_unique<Launches>();
    launches->device = cpu_.get();
    work(launches.get());
    ++recordings;
    return launches;
  }

 private:
  struct Launches : Recording {
    Device* device = nullptr;
    std::vector<std::pair<Launch, Ints>> all;

    void replay(Stream) override {
      for (auto& [launch, arguments] : all) device->launch(launch, arguments, nullptr);
    }
  };

  std::shared_ptr<Device> cpu_ = open_device("cpu");
  std::vector<std::pair<size_t, Memory>> blocks_;
};

// Eight kernels, each of which adds one to a uniform tensor of 2 MiB.
class ReplayTest : public ::testing::Test {
 protected:
  static constexpr int64_t kCount = 1 << 19;

  ReplayTest() {
    graph::Graph graph;
    graph::Value x = graph.add_input("x", {DType::kInt32, {kCount}});
    for (int step = 0; step < 8; ++step) {
      x = scan(graph::Reducer::kMax, flip(x, 0) + 1, 0);
    }
    graph.add_output(x);
    executable_ = compile(std::move(graph), {{device_}});
  }

  Memory filled(int32_t value) {
    Memory memory = device_->allocate(4 * kCount, nullptr);
    std::fill_n(static_cast<int32_t*>(memory.data), kCount, value);
    return memory;
  }
  Memory run(Memory input) { return executable_->run({std::move(input)}, {}, nullptr)[0]; }
  static int32_t last_of(const Memory& memory) {
    return static_cast<int32_t*>(memory.data)[kCount - 1];
  }

  std::shared_ptr<RecordingCpu> device_ = std::make_shared<RecordingCpu>();
  std::unique_ptr<Executable> executable_;
};

TEST_F(ReplayTest, AddressesThatRecurNeedNoCopies) {
  Memory latest;
  for (int i = 0; i < 20; ++i) {
    latest = run(filled(i));
    ASSERT_EQ(last_of(latest), i + 8);
  }
  EXPECT_GE(executable_->replays(), 14);
  EXPECT_LE(device_->recordings, 3);
  EXPECT_EQ(device_->copied_bytes, 0);
}

TEST_F(ReplayTest, OutputsThatAreKeptStayAsTheyWere) {
  std::vector<Memory> kept(16);
  for (int i = 0; i < std::ssize(kept); ++i) kept[i] = run(filled(i));
  for (int i = 0; i < std::ssize(kept); ++i) EXPECT_EQ(last_of(kept[i]), i + 8);
  EXPECT_GE(executable_->replays(), 10);
}

TEST(Memory, ALargeTemporaryIsOverwrittenByItsLastReader) {
  constexpr int64_t kCount = 1 << 18;
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {DType::kInt32, {kCount}});
  const graph::Value sums = scan(graph::Reducer::kSum, x, 0);
  const graph::Value powers = elementwise(graph::Op::kPow, {sums % 5, sums % 3});
  graph.add_output(slice(powers + flip(powers, 0), 0, 0, 2));
  const auto device = std::make_shared<RecordingCpu>();
  const Tensor ones = Tensor::of({kCount}, std::vector<int32_t>(kCount, 1));
  // 1^1 + 4^1, and 2^2 + 3^0.
  EXPECT_EQ(compile(std::move(graph), {{device}})->run({&ones, 1})[0].to_vector<int32_t>(),
            (std::vector{5, 5}));
  EXPECT_EQ(device->largest_allocation, 4 * kCount);
}

TEST(Segments, EndWhereFreedInputsMakeRoomAndAroundLoneSteps) {
  constexpr size_t kLarge = size_t{1} << 30;
  // Two inputs die in the first steps, and a temporary and an output as large come later.
  const std::vector<Lifetime> buffers = {
      {kLarge, -1, 1}, {kLarge, -1, 2}, {kLarge, 4, 6}, {kLarge, 6, 10}};
  std::vector<bool> is_alone(10);
  EXPECT_EQ(cut_segments(buffers, is_alone), (std::vector{4, 10}));
  is_alone[7] = true;
  EXPECT_EQ(cut_segments(buffers, is_alone), (std::vector{4, 7, 8, 10}));
  EXPECT_EQ(cut_segments({}, std::vector<bool>(10)), std::vector{10});
}

}  // namespace
}  // namespace sluice::runtime
