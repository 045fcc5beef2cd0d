#include "sluice/onnx.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "casters.h"
#include "graph/transform.h"
#include "module.h"
#include "onnx/model.h"
#include "onnx/op_table.h"
#include "pipeline/compiled_folder.h"
#include "support/error.h"

namespace sluice::python {
namespace {

// A tensor crosses as its dtype's name, its shape and its bytes, since buffers know no bfloat16.
template <class Bytes>
using FlatTensors = std::map<std::string, std::tuple<std::string, Tensor::Dims, Bytes>>;
using BytesIn = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;
using BytesOut = nb::ndarray<nb::numpy, uint8_t>;

onnx::NamedTensors view_flat_tensors(const FlatTensors<BytesIn>& flat) {
  onnx::NamedTensors tensors;
  for (const auto& [name, parts] : flat) {
    const auto& [dtype_name, shape, bytes] = parts;
    const auto dtype = parse_dtype(dtype_name);
    if (!dtype) fail("input '{}' has dtype {}, which is not supported", name, dtype_name);
    SLUICE_ASSERT(checked_numel(shape) * size_of(*dtype) == bytes.size());
    tensors[name] = Tensor::view(*dtype, shape, bytes.data());
  }
  return tensors;
}

FlatTensors<BytesOut> run_session(const onnx::Session& session,
                                  const FlatTensors<BytesIn>& inputs) {
  onnx::NamedTensors outputs;
  {
    const nb::gil_scoped_release unlocked;
    outputs = session.run(view_flat_tensors(inputs));
  }
  FlatTensors<BytesOut> flat;
  for (auto& [name, tensor] : outputs) {
    const nb::capsule owner(new Tensor(tensor),
                            [](void* held) noexcept { delete static_cast<Tensor*>(held); });
    flat[name] = {std::string(name_of(tensor.dtype())), tensor.shape(),
                  BytesOut(tensor.data(), {tensor.nbytes()}, owner)};
  }
  return flat;
}

void compile_model(const std::filesystem::path& model, const std::filesystem::path& folder,
                   const std::string& target, const std::map<std::string, Tensor::Dims>& shapes,
                   const std::map<std::string, int64_t>& dims,
                   const FlatTensors<BytesIn>& constants, const FlatTensors<BytesIn>& example) {
  const nb::gil_scoped_release unlocked;
  onnx::Session::compile(
      model, folder,
      {target, shapes, dims, view_flat_tensors(constants), view_flat_tensors(example)});
}

// Inputs of the graph that `weights` names become constants. It is right where no condition is
// negative.
void compile_graph(const graph::Graph& given, const FlatTensors<BytesIn>& weights,
                   const graph::Shape& conditions, const std::filesystem::path& folder,
                   const std::string& target) {
  const onnx::NamedTensors constants = view_flat_tensors(weights);
  graph::Graph bound = with_constant_inputs(given, constants);
  onnx::Model model;
  for (const graph::Value input : bound.inputs()) {
    onnx::Port& port =
        model.inputs.emplace_back(onnx::Port{input->name, input.dtype(), std::vector<onnx::Dim>()});
    for (const graph::Size& size : input.shape())
      port.shape->push_back({size.constant(), size.is_constant() ? "" : size.str()});
  }
  for (const graph::Output& output : bound.outputs()) model.body.outputs.push_back(output.name);
  const auto variant = std::make_shared<onnx::Variant>(
      onnx::GeneralGraph{std::move(bound), conditions}, onnx::NamedTensors());
  write_compiled_folder(folder, model, {variant}, onnx::Engine(target));
}

const Submodule onnx_module("onnx", [](nb::module_& module) {
  using onnx::Session;
  nb::class_<Session>(module, "Session")
      .def(nb::init<const std::filesystem::path&, const std::string&>())
      .def_static("from_bytes",
                  [](const nb::bytes& model, const std::string& device, const std::string& folder) {
                    return Session::from_bytes({model.c_str(), model.size()}, device, folder);
                  })
      .def_prop_ro("input_names", &Session::input_names)
      .def_prop_ro("output_names", &Session::output_names)
      .def_prop_ro("compilations", &Session::compilations)
      .def("run", run_session)
      .def("describe", [](const Session& session, const FlatTensors<BytesIn>& inputs) {
        return session.describe(view_flat_tensors(inputs));
      });

  module.def("compile", compile_model);
  module.def("compile_graph", compile_graph);
  module.attr("NEWEST_OPSET") = onnx::kNewestOpset;
  module.def("op_table", [] {
    std::vector<std::tuple<std::string_view, std::string_view, std::string_view>> table;
    for (const onnx::OpFamily& family : onnx::op_families()) {
      for (const onnx::OpRow& row : family.rows)
        table.emplace_back(family.title, row.name, row.note);
    }
    return table;
  });
});

}  // namespace
}  // namespace sluice::python
