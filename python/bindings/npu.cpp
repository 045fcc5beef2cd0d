#include "sluice/npu.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "support/npy.h"

namespace sluice::python {
namespace {

// Arrays cross as the bytes of .npy files.
std::map<std::string, Tensor> tensors_from_npy(const std::map<std::string, nb::bytes>& files) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, file] : files)
    tensors[name] = to_tensor(parse_npy({file.c_str(), file.size()}));
  return tensors;
}

const Submodule npu_module("npu", [](nb::module_& module) {
  using npu::CmdqArtifact, npu::CompileOptions, npu::Source;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  nb::class_<Source>(module, "Source")
      .def(nb::init<const std::filesystem::path&>())
      .def_static("in_memory", [](const nb::bytes& data) {
        return Source::in_memory({data.c_str(), data.size()});
      });

  nb::class_<CompileOptions>(module, "CompileOptions")
      .def(nb::init())
      .def_rw("optimization", &CompileOptions::optimization)
      .def_rw("shapes", &CompileOptions::shapes)
      .def_rw("dims", &CompileOptions::dims)
      .def_rw("profile", &CompileOptions::profile)
      .def_rw("context", &CompileOptions::context, nb::arg().none())
      .def_rw("prefill", &CompileOptions::prefill, nb::arg().none())
      .def_rw("seed", &CompileOptions::seed)
      .def_rw("search_seconds", &CompileOptions::search_seconds)
      .def("set_arrays",
           [](CompileOptions& options, const std::map<std::string, nb::bytes>& calibration,
              const std::map<std::string, nb::bytes>& constants) {
             options.calibration = tensors_from_npy(calibration);
             options.constants = tensors_from_npy(constants);
           });

  nb::class_<CmdqArtifact>(module, "CmdqArtifact")
      .def("cmdq", &CmdqArtifact::cmdq)
      .def("ir", &CmdqArtifact::ir)
      .def("tile_graph", &CmdqArtifact::tile_graph)
      .def("spm_allocation", &CmdqArtifact::spm_allocation)
      .def("schedule", &CmdqArtifact::schedule)
      .def("computes_values", &CmdqArtifact::computes_values)
      .def("save", &CmdqArtifact::save, unlocked);

  module.def("compile", &npu::OfflineCompiler::compile, unlocked);
});

}  // namespace
}  // namespace sluice::python
