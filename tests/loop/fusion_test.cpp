#include <gmock/gmock.h>

#include "graph/builder.h"
#include "graph/transform.h"
#include "loop/lowering.h"
#include "loop/print.h"

namespace sluice::loop {
namespace {

using graph::Graph;
using graph::Reducer;
using graph::Value;
using ::testing::HasSubstr;

class FusionTest : public ::testing::Test {
 protected:
  Value input(Shape shape) { return graph_.add_input("x", {DType::kFloat32, std::move(shape)}); }

  Schedule schedule(std::initializer_list<Value> outputs) {
    for (const Value output : outputs) graph_.add_output(output);
    const Graph primitives = decompose(graph_);
    const Target gpu{.is_gpu = true, .workers = 132};
    return make_schedule(GraphLowering(primitives, {gpu}).run(), {gpu});
  }

  Graph graph_;
};

TEST_F(FusionTest, ANormWithItsResidualStoresOnlyItsOutputs) {
  const Value sum = input({8, 16, 64}) + input({8, 16, 64});
  const Schedule fused = schedule({sum, layer_norm(sum, input({64}), input({64}), 2, 1e-5)});
  ASSERT_EQ(fused.steps.size(), 1);
  EXPECT_EQ(std::get<Kernel>(fused.steps[0]).stores.size(), 2);
  EXPECT_EQ(std::get<Kernel>(fused.steps[0]).passes(), 3);
}

TEST_F(FusionTest, ReshapesDoNotGetInTheWay) {
  const Size n = graph_.add_symbol("n", 5);
  const Value scores = softmax(reshape(input({n, 48}), {n * 4, 12}), 1);
  EXPECT_EQ(schedule({reshape(scores, {n, 2, 24}) * 2}).steps.size(), 1);
}

TEST_F(FusionTest, ReadersOfOneInputShareAKernel) {
  const Value x = input({32, 32});
  EXPECT_EQ(schedule({x + 1, x * 2, reduce(Reducer::kMax, input({4, 8}), {1}), -x}).steps.size(),
            2);
}

TEST_F(FusionTest, AReadAtAnotherIndexIsRefusedWithItsReason) {
  const Value powers = elementwise(Op::kExp, {input({64})});
  const Schedule apart = schedule({powers + flip(powers, 0)});
  ASSERT_EQ(apart.refusals.size(), 1);
  EXPECT_THAT(to_string(apart.refusals[0]), HasSubstr("is written at [i0] but read at"));
}

TEST_F(FusionTest, AnInputIsOverwrittenInPlaceOnlyWhereItIsRead) {
  const Value x = input({1000}), y = input({999});
  graph_.add_output(x + 1, "", {}, 0);
  graph_.add_output(flip(y, 0), "", {}, 1);
  const Schedule steps = schedule({});
  EXPECT_EQ(steps.steps.size(), 3);
  ASSERT_EQ(steps.refusals.size(), 1);
  EXPECT_THAT(to_string(steps.refusals[0]), HasSubstr("is overwritten at"));
}

TEST_F(FusionTest, ARunningStatisticIsUpdatedByTheKernelThatReduces) {
  const Value running = input({8, 1});
  graph_.add_output(running * 0.9 + mean(input({8, 100}), {1}), "", {}, 0);
  EXPECT_EQ(schedule({}).steps.size(), 1);
}

TEST_F(FusionTest, FewLongRowsAreSplitBetweenWorkers) {
  const Schedule split = schedule({reduce(Reducer::kSum, input({1 << 20, 64}), {0})});
  ASSERT_EQ(split.steps.size(), 2);
  EXPECT_GT(graph::product(std::get<Kernel>(split.steps[0]).outer).value(), 64 * 132);
}

TEST_F(FusionTest, ALongChainOfReusedValuesStaysLinear) {
  Value x = input({16, 16});
  for (int i = 0; i < 1000; ++i) x = x * transpose(x, 0, 1) + x;
  size_t expressions = 0;
  const Schedule chain = schedule({x});
  for (const Step& step : chain.steps) {
    expressions += std::get<Kernel>(step).expressions().size();
  }
  EXPECT_LT(expressions, 3 * graph_.nodes().size());
}

}  // namespace
}  // namespace sluice::loop
