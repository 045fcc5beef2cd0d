// What becomes of weights on a device with memory of its own.

#include <gtest/gtest.h>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/transform.h"
#include "onnx/importer.h"
#include "pipeline/compile.h"
#include "runtime/device.h"

namespace sluice::onnx {
namespace {

// The CPU, posing as a GPU and counting the bytes that it holds.
class CountingDevice : public runtime::Device {
 public:
  loop::Target target() const override { return {.is_gpu = true}; }
  runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                               bool wide) const override {
    return cpu_->generate(kernel, hints, wide);
  }
  std::string prelude() const override { return cpu_->prelude(); }
  std::vector<void*> build(std::span<const runtime::KernelCode* const> kernels) override {
    return cpu_->build(kernels);
  }
  void launch(const runtime::Launch& launch, std::span<int64_t> arguments,
              runtime::Stream stream) override {
    cpu_->launch(launch, arguments, stream);
  }
  void transfer(const runtime::Copy& copy, runtime::Stream stream) override {
    cpu_->transfer(copy, stream);
  }
  runtime::Memory allocate(size_t bytes, runtime::Stream stream) override {
    runtime::Memory memory = cpu_->allocate(bytes, stream);
    held += bytes;
    return {memory.data, {memory.data, [this, bytes, memory](void*) { held -= bytes; }}};
  }

  size_t held = 0;

 private:
  std::shared_ptr<runtime::Device> cpu_ = open_device("cpu");
};

class GpuWeights : public ::testing::Test {
 protected:
  static Tensor counting(const graph::Ints& shape, DType dtype) {
    std::vector<int> values(checked_numel(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int>(i * 7 % 101);
    return Tensor::of(shape, values).cast(dtype);
  }

  // Of a float32 x [1, 64]. Its results are small whole numbers, so they must match exactly.
  std::unique_ptr<runtime::Executable> compile_and_check(const graph::Graph& graph,
                                                         const graph::Graph& truth) {
    const std::vector x = {counting({1, 64}, DType::kFloat32)};
    auto executable = compile(eliminate_dead_code(graph), {{.device = device_, .host = host_}});
    EXPECT_EQ(executable->run(x)[0].to_vector<float>(), interpret(truth, x)[0].to_vector<float>());
    return executable;
  }

  std::unique_ptr<runtime::Executable> compile_product(const Tensor& weight) {
    graph::Graph graph;
    graph::Value matrix = constant(graph, weight);
    if (weight.dtype() == DType::kInt8)
      matrix = dequantize(matrix, full(graph, {DType::kFloat32, {}}, 2), {}, {});
    graph.add_output(matmul(graph.add_input("x", {DType::kFloat32, {1, 64}}), matrix));
    return compile_and_check(graph, graph);
  }

  std::shared_ptr<CountingDevice> device_ = std::make_shared<CountingDevice>();
  std::shared_ptr<runtime::Host> host_ = runtime::make_plain_host(device_);
};

TEST_F(GpuWeights, EqualOnesHaveOneCopyWhileAnExecutableNeedsIt) {
  const Tensor weight = counting({64, 48}, DType::kFloat32);
  auto first = compile_product(weight), second = compile_product(weight.clone());
  EXPECT_EQ(device_->held, weight.nbytes());

  Tensor other = weight.clone();
  other.values<float>().back() += 1;
  const auto third = compile_product(other);
  first.reset();
  EXPECT_EQ(device_->held, 2 * weight.nbytes());
  second.reset();
  EXPECT_EQ(device_->held, weight.nbytes());
}

TEST_F(GpuWeights, BytesStayBytes) {
  const auto executable = compile_product(counting({64, 48}, DType::kInt8));
  EXPECT_EQ(device_->held, 64 * 48);
}

TEST_F(GpuWeights, CodesOfFourBitsStayPacked) {
  const Tensor codes = counting({48, 2, 16}, DType::kUInt8),
               scales = counting({96}, DType::kFloat32);
  const AttributeMap sizes = {
      {"K", graph::Ints{64}}, {"N", graph::Ints{48}}, {"block_size", graph::Ints{32}}};
  const Model model{
      .inputs = {{"x", DType::kFloat32, {{{.value = 1}, {.value = 64}}}}},
      .body = {.outputs = {"y"},
               .initializers = {{"w", {codes}}, {"s", {scales}}},
               .nodes = {{"layer", "com.microsoft.MatMulNBits", {"x", "w", "s"}, {"y"}, sizes}}},
      .opset = 17};
  const auto executable = compile_and_check(
      import_general_graph(model, {}, {}, {.keeps_codes_packed = true}).graph, import_graph(model));
  EXPECT_EQ(device_->held, codes.nbytes() + scales.nbytes());
}

}  // namespace
}  // namespace sluice::onnx
