#include "pipeline/onnx_devices.h"

#include <utility>

#include "cpu/library.h"
#include "cuda/library.h"
#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/transform.h"
#include "runtime/device.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice::onnx {
namespace {

// cuDNN pads both sides alike, and models from TensorFlow often don't. oneDNN's quick kernels pad
// no further than they unroll. Sluice's own, for one axis, pad any amount.
bool library_can_pad(const graph::Window& window, bool is_gpu) {
  constexpr int64_t kWidestQuickPadding = 12;
  if (is_gpu) return window.pad_before == window.pad_after;
  if (window.kernel.size() == 1 && window.groups == 1) return true;
  return std::max(window.pad_before.back(), window.pad_after.back()) <= kWidestQuickPadding;
}

graph::Value with_explicit_padding(graph::Window window, std::span<const graph::Value> operands) {
  const auto take_out = [](graph::Ints& amounts) {
    graph::Shape on_all_axes(2);
    for (int64_t& amount : amounts) on_all_axes.emplace_back(std::exchange(amount, 0));
    return on_all_axes;
  };
  const graph::Value x = pad(operands[0], take_out(window.pad_before), take_out(window.pad_after));
  return conv(x, operands[1], operands.size() > 2 ? operands[2] : graph::Value(), window);
}

}  // namespace

Engine::Engine(std::string_view device) {
  if (device == "interpreter") return;
  if (device == "cpu") {
    options_.environment = {.device = open_device("cpu"), .library = cpu::open_library()};
    return;
  }
  const std::optional<int> index = device == "cuda" ? 0
                                   : device.starts_with("cuda:")
                                       ? parse_number<int>(device.substr(5))
                                       : std::nullopt;
  if (!index) fail("the device is '{}', not cpu, cuda, cuda:N or interpreter", device);
  options_.environment = {.device = open_device("cuda", *index),
                          .library = cuda::open_library(),
                          .flags_bad_indices = true};
  // With one host, all variants and stages have one copy of the weights.
  options_.environment.host = runtime::make_plain_host(options_.environment.device);
}

bool Engine::is_gpu() const {
  return environment().device && environment().device->target().is_gpu;
}

Generality Engine::generality() const {
  if (is_gpu()) return {.host_work = HostWork::kWhereNeeded, .keeps_codes_packed = true};
  return {.host_work = HostWork::kWhereFaster, .has_cpu_calls = environment().library != nullptr};
}

graph::Graph Engine::adapted(const graph::Graph& graph) const {
  return rebuild(graph, [&](graph::Graph&, const graph::Node& node, auto operands) {
    const bool stays = node.op != graph::Op::kConv || node.type.dtype != operands[0].dtype() ||
                       library_can_pad(node.get<graph::Window>(), is_gpu());
    return stays ? graph::Value() : with_explicit_padding(node.get<graph::Window>(), operands);
  });
}

loop::Schedule Engine::schedule(const graph::Graph& graph) const {
  return compile_to_schedule(adapted(graph), options_);
}

std::vector<Tensor> Engine::run(Stage& stage, std::span<const Tensor> inputs,
                                std::span<const int64_t> symbols) const {
  if (!environment().device) {
    std::vector<Tensor> outputs = graph::interpret(stage.graph, inputs, nullptr, symbols);
    for (Tensor& output : outputs) output = output.clone();
    return outputs;
  }
  if (const std::lock_guard lock(stage.building); !stage.executable)
    stage.executable = sluice::compile(adapted(stage.graph), options_);
  std::unique_lock turn(turn_, std::defer_lock);
  if (is_gpu()) turn.lock();
  return stage.executable->run(inputs, symbols);
}

}  // namespace sluice::onnx
