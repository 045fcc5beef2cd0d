#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "cmdq/checker/checker.h"
#include "graph/builder.h"
#include "npu/compiler.h"
#include "npu/dependencies.h"
#include "npu/spm_space.h"

namespace sluice::npu {
namespace {

using testing::ElementsAre;

Ints places_of(const View& view) {
  Ints places(view.numel());
  for (int64_t i = 0; i < view.numel(); ++i) places[i] = view.locate(i);
  return places;
}

View random_view(std::mt19937& random) {
  Ints shape(1 + random() % 4);
  for (int64_t& size : shape) size = 1 + random() % 6;
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  const View view = View::dense(shape).permuted(order);
  return view.sliced(0, {static_cast<int64_t>(random() % view.shape[0]), view.shape[0]});
}

TEST(View, BoxesHoldExactlyThePositionsAskedFor) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const View view = random_view(random);
    const Ints all = places_of(view);
    const int64_t begin = random() % all.size(), end = begin + 1 + random() % (all.size() - begin);
    Ints covered;
    for (const View& box : view.boxes({begin, end})) {
      for (const int64_t place : places_of(box)) covered.push_back(place);
    }
    ASSERT_EQ(covered, Ints(all.begin() + begin, all.begin() + end));
  }
}

TEST(View, AReshapeKeepsTheOrderOrDeclines) {
  const View turned = View::dense({4, 6}).permuted(std::array{1, 0});
  EXPECT_EQ(places_of(*turned.reshaped({2, 3, 1, 2, 2})), places_of(turned));
  EXPECT_FALSE(turned.reshaped({24}));
}

TEST(SpmSpace, PrefersMemoryThatHasBeenFreeLonger) {
  SpmSpace space(1, 300);
  for (int i = 0; i < 3; ++i) space.take({0, 100 * i}, 100, i);
  EXPECT_FALSE(space.find_free(1, 0));
  space.release({0, 200}, 5);
  space.release({0, 0}, 9);
  EXPECT_EQ(space.find_free(100, 0)->offset, 200);
  EXPECT_FALSE(space.find_free(101, 0));
  EXPECT_THAT(space.find_victims(101, [](BufferId) { return 1; })->second, ElementsAre(1));
}

TEST(DependencyFinder, OrdersEveryKindOfHazard) {
  const auto transfer = [](cmdq::Opcode opcode, int64_t address, int64_t offset) {
    const cmdq::Operand dram{.bank = cmdq::kDram, .offset = address},
        spm{.bank = 0, .offset = offset};
    return cmdq::Entry{.opcode = opcode,
                       .command = cmdq::Transfer{.shape = {8}, .dram = dram, .spm = spm}};
  };
  using enum cmdq::Opcode;
  DependencyFinder finder(0);
  EXPECT_THAT(finder.add(0, transfer(kLoad, 0, 0)), ElementsAre());
  EXPECT_THAT(finder.add(1, transfer(kLoad, 0, 8)), ElementsAre());
  EXPECT_THAT(finder.add(2, transfer(kStore, 100, 4)), ElementsAre(0, 1));
  EXPECT_THAT(finder.add(3, transfer(kLoad, 200, 0)), ElementsAre(0, 2));
  EXPECT_THAT(finder.add(4, transfer(kLoad, 104, 64)), ElementsAre(2));
}

TEST(Compile, AProductAndItsReluAreOneLayer) {
  Workload workload{.name = "product"};
  const graph::Value x = workload.graph.add_input("x", {DType::kFloat32, {300, 200}});
  const graph::Value weights = graph::constant(workload.graph, Tensor(DType::kFloat32, {200, 100}));
  workload.graph.add_output(graph::elementwise(graph::Op::kRelu, {graph::matmul(x, weights)}), "y");
  const cmdq::Program program =
      compile(workload, cmdq::edge_hardware(), load_qconfig("w4a8")).program;
  EXPECT_NO_THROW(cmdq::check(program));
  ASSERT_EQ(program.main.queue.layers.size(), 1);
  EXPECT_EQ(program.main.queue.layers[0].macs, 300 * 200 * 100);
  EXPECT_EQ(program.main.queue.layers[0].weight_bytes, 200 * 100 / 2);
}

}  // namespace
}  // namespace sluice::npu
