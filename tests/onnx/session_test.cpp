// The public C++ API, and what the importer gives other back ends.

#include <gmock/gmock.h>

#include "onnx/importer.h"
#include "sluice/onnx.h"

namespace sluice::onnx {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// A protobuf field of under 128 bytes, and one that holds a small number.
std::string field(int number, const std::string& bytes) {
  return std::string{char(number << 3 | 2), char(bytes.size())} + bytes;
}
std::string field(int number, int value) { return {char(number << 3), char(value)}; }

TEST(OnnxSession, RunsAModelFromBytes) {
  const std::string floats = field(2, field(1, field(1, 1)));
  const std::string graph = field(1, field(1, "x") + field(2, "y") + field(4, "Neg")) +
                            field(11, field(1, "x") + floats) + field(12, field(1, "y") + floats);
  const auto session = Session::from_bytes(field(7, graph) + field(8, field(2, 17)));
  EXPECT_THAT(session.input_names(), ElementsAre("x"));

  const NamedTensors outputs = session.run({{"x", Tensor::of<float>({2}, {1, -2})}});
  EXPECT_THAT(outputs.at("y").to_vector<float>(), ElementsAre(-1, 2));
  EXPECT_THROW(session.run({{"x", Tensor::of<int>({1}, {1})}}), InputError);
}

Model model_with_open_sizes() {
  return {.inputs = {{"past", DType::kFloat32, {{{.name = "past"}}}},
                     {"mask", DType::kFloat32, {{{.name = "past + 1"}}}},
                     {"axis", DType::kInt64, {{{.value = 1}}}}},
          .body = {.outputs = {"y"}, .nodes = {{"running", "CumSum", {"mask", "axis"}, {"y"}}}},
          .opset = 17};
}

TEST(OnnxImport, NamedSizesFollowFromFlagsOrFromOtherInputs) {
  const std::map<std::string, Tensor> axis = {{"axis", Tensor::of<double>({}, {0})}};
  for (const Bindings& bindings : {Bindings{.dims = {{"past", 4}}, .constants = axis},
                                   Bindings{.shapes = {{"past", {4}}}, .constants = axis}}) {
    const graph::Graph graph = import_graph(model_with_open_sizes(), bindings);
    EXPECT_EQ(graph.inputs().size(), 2U);
    EXPECT_EQ(graph.outputs()[0].value.shape(), graph::Shape{5});
    EXPECT_EQ(graph.outputs()[0].value->name, "running");
  }
}

TEST(OnnxImport, WhatIsUnboundNamesItsFlag) {
  const auto import_with = [](const Bindings& bindings) {
    return [bindings] { import_graph(model_with_open_sizes(), bindings); };
  };
  EXPECT_THAT(import_with({}), ThrowsMessage<InputError>(HasSubstr("--dim 'past=N'")));
  EXPECT_THAT(import_with({.dims = {{"past", 4}}}),
              ThrowsMessage<ValuesNeeded>(HasSubstr("--const axis=")));
  EXPECT_THAT(import_with({.dims = {{"batch", 4}}}),
              ThrowsMessage<InputError>(HasSubstr("no input has a size named 'batch'")));
}

}  // namespace
}  // namespace sluice::onnx
