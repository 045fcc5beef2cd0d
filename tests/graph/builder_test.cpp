#include "graph/builder.h"

#include <gmock/gmock.h>

namespace sluice::graph {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Builder, BroadcastsAndPrints) {
  Graph graph;
  const Size batch = graph.add_symbol("batch");
  const Value x = graph.add_input("x", {DType::kFloat32, {batch, 3}});
  const Value bias = graph.add_input("b\nias", {DType::kFloat32, {1, 3}});
  graph.add_output((x + bias) * 0.5, "y");
  verify(graph);
  EXPECT_EQ(to_string(graph),
            "symbol s0  # batch\n"
            "%0 = input(index=0, strides=[3, 1]) : float32[s0, 3]  # x\n"
            "%1 = input(index=1, strides=[3, 1]) : float32[1, 3]  # b?ias\n"
            "%2 = broadcast(%1) : float32[s0, 3]\n"
            "%3 = add(%0, %2) : float32[s0, 3]\n"
            "%4 = full(0.5) : float32[s0, 3]\n"
            "%5 = mul(%3, %4) : float32[s0, 3]\n"
            "output %5, strides=[3, 1]  # y\n");
}

TEST(Builder, NamesWhatIsWrong) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::kFloat32, {2, 3}});
  const Value n = graph.add_input("n", {DType::kInt32, {2, 3}});
  const std::pair<std::function<Value()>, const char*> mistakes[] = {
      {[&] { return x + n; }, "add: dtypes differ"},
      {[&] { return elementwise(Op::kExp, {n}); }, "exp: not defined for this dtype"},
      {[&] { return matmul(x, x); }, "matmul: inner sizes differ"},
      {[&] { return reshape(x, {7}); }, "reshape: element counts differ"},
      {[&] { return slice(x, 1, 2, 2); }, "slice: out of range"},
      {[&] { return permute(x, {0, 0}); }, "permute: not a permutation"},
      {[&] { return softmax(x, 2); }, "axis 2 is out of range"},
      {[&] { return max_pool(x, {.kernel = {2}}); }, "max_pool: wants"},
      {[&] { return x + transpose(x, 0, 1); }, "[2, 3] and [3, 2] don't broadcast"},
      {[&] { return broadcast_to(x, {1L << 50, 2, 3}); }, "too large"},
  };
  for (const auto& [build, message] : mistakes) {
    EXPECT_THAT(build, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

TEST(Builder, BindsSymbolsByInputShapes) {
  Graph graph;
  const Size past = graph.add_symbol("past");
  graph.add_input("mask", {DType::kBool, {past + 1}});
  graph.add_input("keys", {DType::kFloat32, {past, 4}});
  EXPECT_EQ(bind_symbols(graph, std::vector<Ints>{{6}, {5, 4}}), Ints{5});
  EXPECT_THAT([&] { bind_symbols(graph, std::vector<Ints>{{5}, {5, 4}}); },
              ThrowsMessage<InputError>(HasSubstr("'mask' must have the shape [6]")));
}

}  // namespace
}  // namespace sluice::graph
