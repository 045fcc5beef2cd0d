#include <gmock/gmock.h>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/pass_manager.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

class Passes : public testing::Test {
 protected:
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

TEST_F(Passes, SkipsDisabledPasses) {
  EXPECT_EQ(optimized({x * y + x}, {.disabled = {"fuse_elementwise"}}), "mul add");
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

// Small whole numbers, so that any order of summation gives the same result.
std::vector<std::vector<float>> results_of(const Graph& graph) {
  std::vector<Tensor> inputs;
  int next = 0;
  for (const Value input : graph.inputs()) {
    Tensor tensor(DType::kFloat32, evaluate(input.shape()));
    for (float& element : tensor.values<float>()) element = static_cast<float>(next++ % 7 - 3);
    inputs.push_back(tensor.cast(input.dtype()));
  }
  std::vector<std::vector<float>> results;
  for (const Tensor& output : interpret(graph, inputs))
    results.push_back(output.to_vector<float>());
  return results;
}

std::vector<Shape> matmul_shapes(const Graph& graph) {
  std::vector<Shape> shapes;
  for (const Value node : graph.nodes()) {
    if (node->op == Op::kMatMul)
      shapes.push_back({node.size(0), node.size(1), node->operands[0].size(1)});
  }
  return shapes;
}

TEST_F(Passes, MergesMatmulsWithWeightsOnly) {
  for (const int64_t width : {8, 16, 8}) {
    const Value weight = graph.add_input("weight", {DType::kFloat32, {width, 3}});
    const Value bias = graph.add_input("bias", {DType::kFloat32, {width}});
    graph.add_output(matmul(x, transpose(weight, 0, 1), bias) * 2);
  }
  graph.add_output(matmul(x, transpose(y * y, 0, 1)));
  const Graph merged = merge_matmuls(graph);
  EXPECT_THAT(matmul_shapes(merged), testing::ElementsAre(Shape{2, 32, 3}, Shape{2, 2, 3}));
  EXPECT_EQ(results_of(merged), results_of(graph));
}

TEST_F(Passes, AlignsLargeMatmuls) {
  const Value a = graph.add_input("a", {DType::kFloat16, {513, 515}});
  const Value few_rows = graph.add_input("few rows", {DType::kFloat16, {32, 512}});
  const Value table = graph.add_input("table", {DType::kFloat16, {8195, 512}});
  graph.add_output(matmul(transpose(a, 0, 1), a));
  graph.add_output(matmul(few_rows, transpose(table, 0, 1)));
  const Graph aligned = align_matmuls(graph);
  EXPECT_THAT(matmul_shapes(aligned),
              testing::ElementsAre(Shape{520, 520, 513}, Shape{32, 8192, 512}, Shape{32, 8, 512}));
  EXPECT_EQ(results_of(aligned), results_of(graph));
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
