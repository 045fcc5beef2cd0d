#include <gmock/gmock.h>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/pass_manager.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

class Passes : public testing::Test {
 protected:
  static Value sigmoid(Value value) { return elementwise(Op::kSigmoid, {value}); }

  // The ops that optimizing leaves, but for inputs.
  std::string optimized(const std::vector<Value>& outputs, const PassManager& passes = {}) {
    for (const Value output : outputs) graph.add_output(output);
    optimize(graph, passes);
    verify(graph);
    std::string ops;
    for (const Value node : graph.nodes()) {
      if (node->op != Op::kInput) ops.append(ops.empty() ? "" : " ").append(info(node->op).name);
    }
    return ops;
  }

  Graph graph;
  Value x = graph.add_input("x", {DType::kFloat32, {2, 3}});
  Value y = graph.add_input("y", {DType::kFloat32, {2, 3}});
};

TEST_F(Passes, FusesMulAdd) { EXPECT_EQ(optimized({y + x * y}), "mul_add"); }
TEST_F(Passes, FusesAddSigmoid) { EXPECT_EQ(optimized({sigmoid(x + y)}), "add_sigmoid"); }
TEST_F(Passes, FusesAllThree) { EXPECT_EQ(optimized({sigmoid(x * y + x)}), "mul_add_sigmoid"); }

TEST_F(Passes, KeepsAnIntermediateWithTwoUsers) {
  const Value product = x * y;
  EXPECT_EQ(optimized({sigmoid(product + x), product}), "mul add_sigmoid");
}

TEST_F(Passes, MergesRepeatsAndDropsDeadCode) {
  sigmoid(x);
  EXPECT_EQ(optimized({(x - y) / (x - y)}), "sub div");
}

TEST_F(Passes, SkipsDisabledPasses) {
  EXPECT_EQ(optimized({x * y + x}, {.disabled = {"fuse_elementwise"}}), "mul add");
}

TEST_F(Passes, KeepsCallsWithEffectsApart) {
  for (int i = 0; i < 2; ++i) call(graph, {.name = "print", .has_effects = true}, {}, {});
  EXPECT_EQ(optimized({x}), "call call");
}

TEST_F(Passes, RemovesExactIdentitiesOnly) {
  const Value rounded = cast(cast(x, DType::kFloat16), DType::kFloat32);
  const Value same =
      cast(cast(transpose(transpose(y * 1, 0, 1), 0, 1), DType::kFloat64), DType::kFloat32);
  EXPECT_EQ(optimized({rounded, same + 0}), "cast cast full add");
}

TEST_F(Passes, FoldsConstants) {
  const Value table = constant(graph, Tensor::of<float>({3, 2}, {1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(optimized({transpose(table, 0, 1) * (full_like(x, 2) + 8)}), "constant");
  EXPECT_THAT(graph.outputs()[0].value->get<Literal>().tensor.to_vector<float>(),
              testing::ElementsAre(10, 30, 50, 20, 40, 60));
}

TEST_F(Passes, LeavesLargeViewsAndQuantizedWeights) {
  const Value weights = constant(graph, Tensor(DType::kInt8, {64, 64}));
  const Value scale = constant(graph, Tensor::of<float>({}, {0.5F}));
  EXPECT_EQ(optimized({dequantize(transpose(weights, 0, 1), scale, {}, {})}),
            "constant constant permute full dequantize");
}

TEST_F(Passes, DecomposesAllButWhatIsKept) {
  graph.set_scope("block");
  graph.add_output(softmax(layer_norm(x, {}, {}, -1, 1e-5), 1));
  const Graph result = decompose(graph, [](const Node& node) { return node.op == Op::kSoftmax; });
  for (const Value node : result.nodes().subspan(2)) {
    EXPECT_EQ(is_composite(node->op), node == result.outputs()[0].value);
    EXPECT_EQ(node->name, "block");
  }
}

TEST_F(Passes, Specializes) {
  const Size n = graph.add_symbol("n");
  graph.add_output(flip(iota(graph, {n}, 0), 0) + n);
  const std::vector<Tensor> inputs(2, Tensor(DType::kFloat32, {2, 3}));
  EXPECT_THAT(interpret(specialize(graph, Ints{3}), inputs)[0].to_vector<int>(),
              testing::ElementsAre(5, 4, 3));
}

}  // namespace
}  // namespace sluice::graph
