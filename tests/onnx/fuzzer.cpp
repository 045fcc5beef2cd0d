// A libFuzzer target. Any bytes, as a .npy file or as a model, must work or give an InputError.

#include <algorithm>

#include "graph/interpreter.h"
#include "graph/transform.h"
#include "onnx/importer.h"
#include "support/error.h"
#include "support/npy.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kLargestRun = 1 << 14;  // Elements of a tensor.

void fuzz_npy(std::string_view bytes) {
  const std::string file = format_npy(parse_npy(bytes));
  SLUICE_ASSERT(format_npy(parse_npy(file)) == file);
}

void run_if_small(const graph::Graph& general, const Bindings& bindings) {
  std::vector<graph::Ints> shapes;
  for (const graph::Value input : general.inputs())
    shapes.push_back(bindings.shapes.at(input->name));
  const graph::Graph graph = decompose(specialize(general, bind_symbols(general, shapes)));
  const auto is_small = [](graph::Value x) { return product(x.shape()).value() <= kLargestRun; };
  if (!std::ranges::all_of(graph.nodes(), is_small)) return;

  std::vector<Tensor> inputs;
  inputs.reserve(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i)
    inputs.emplace_back(graph.inputs()[i].dtype(), shapes[i]);
  interpret(graph, inputs);
}

void fuzz_model(std::string_view bytes) {
  const Model model = parse_model(std::string(bytes));
  Bindings bindings;
  InputAxes varying;
  for (const Port& port : model.inputs) {
    graph::Ints& shape = bindings.shapes[port.name];
    for (const Dim& dim : port.shape.value_or(std::vector<Dim>())) {
      if (bytes.size() % 2) varying.emplace(port.name, shape.size());
      shape.push_back(dim.value.value_or(3));
    }
  }
  run_if_small(import_general_graph(model, bindings, varying).graph, bindings);
}

}  // namespace
}  // namespace sluice::onnx

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  (bytes.starts_with('\x93') ? sluice::onnx::fuzz_npy : sluice::onnx::fuzz_model)(bytes);
  return 0;
} catch (const sluice::InputError&) {
  return 0;
}
