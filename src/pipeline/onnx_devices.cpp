#include "pipeline/onnx_devices.h"

#include <mutex>
#include <utility>

#include "cpu/library.h"
#include "cuda/library.h"
#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/transform.h"
#include "pipeline/compile.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice::onnx {
namespace {

Runner interpreted(const graph::Graph& graph) {
  return [&graph](std::span<const Tensor> inputs) {
    std::vector<Tensor> outputs = graph::interpret(graph, inputs);
    for (Tensor& output : outputs) output = output.clone();
    return outputs;
  };
}

Compiler cpu_compiler() {
  const CompileOptions options{{.device = open_device("cpu"), .library = cpu::open_library()}};
  return [options](const graph::Graph& graph) -> Runner {
    const std::shared_ptr executable = compile(graph::eliminate_dead_code(graph), options);
    return [executable](std::span<const Tensor> inputs) { return executable->run(inputs); };
  };
}

// cuDNN pads both sides alike, and models from TensorFlow often don't.
graph::Value with_even_padding(graph::Graph&, const graph::Node& node,
                               std::span<const graph::Value> operands) {
  if (node.op != graph::Op::kConv) return {};
  graph::Window window = node.get<graph::Window>();
  if (window.pad_before == window.pad_after) return {};
  const auto take_out = [](graph::Ints& amounts) {
    graph::Shape on_all_axes(2);
    for (int64_t& amount : amounts) on_all_axes.emplace_back(std::exchange(amount, 0));
    return on_all_axes;
  };
  const graph::Value x = pad(operands[0], take_out(window.pad_before), take_out(window.pad_after));
  return conv(x, operands[1], operands.size() > 2 ? operands[2] : graph::Value(), window);
}

Compiler cuda_compiler(int index) {
  const CompileOptions options{
      {.device = open_device("cuda", index), .library = cuda::open_library()}};
  const auto turn = std::make_shared<std::mutex>();  // The library serves one run at a time.
  return [options, turn](const graph::Graph& graph) -> Runner {
    const std::shared_ptr executable = compile(rebuild(graph, with_even_padding), options);
    return [executable, turn](std::span<const Tensor> inputs) {
      const std::lock_guard lock(*turn);
      return executable->run(inputs);
    };
  };
}

}  // namespace

Compiler compiler_for(std::string_view device) {
  if (device == "interpreter") return interpreted;
  if (device == "cpu") return cpu_compiler();
  if (device == "cuda") return cuda_compiler(0);
  if (device.starts_with("cuda:")) {
    if (const auto index = parse_number<int>(device.substr(5))) return cuda_compiler(*index);
  }
  fail("the device is '{}', not cpu, cuda, cuda:N or interpreter", device);
}

}  // namespace sluice::onnx
