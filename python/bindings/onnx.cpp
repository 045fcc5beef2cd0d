#include "sluice/onnx.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "onnx/model.h"
#include "onnx/op_table.h"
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
