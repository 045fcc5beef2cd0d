#include "sluice/npu.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "npy_files.h"
#include "stablehlo/reader.h"

namespace sluice::python {
namespace {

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
      .def_rw("host", &CompileOptions::host)
      .def_rw("calibration_method", &CompileOptions::calibration_method)
      .def_rw("min_cosine", &CompileOptions::min_cosine, nb::arg().none())
      .def("set_arrays",
           [](CompileOptions& options, const NpyFiles& calibration, const NpyFiles& constants) {
             options.calibration = parse_npy_files(calibration);
             options.constants = parse_npy_files(constants);
           });

  nb::class_<CmdqArtifact>(module, "CmdqArtifact")
      .def("cmdq", &CmdqArtifact::cmdq)
      .def("ir", &CmdqArtifact::ir)
      .def("tile_graph", &CmdqArtifact::tile_graph)
      .def("spm_allocation", &CmdqArtifact::spm_allocation)
      .def("schedule", &CmdqArtifact::schedule)
      .def("found_qconfig", &CmdqArtifact::found_qconfig)
      .def("computes_values", &CmdqArtifact::computes_values)
      .def("save", &CmdqArtifact::save, unlocked);

  module.def("is_mlir", &stablehlo::is_mlir);
  module.def("starts_like_mlir", [](const nb::bytes& data) {
    return stablehlo::starts_like_mlir({data.c_str(), data.size()});
  });
  module.def("compile", &npu::OfflineCompiler::compile, unlocked);
  module.def("compare", [](const std::filesystem::path& folder, const Source& model,
                           const NpyFiles& files, const CompileOptions& options) {
    const auto inputs = parse_npy_files(files);
    const nb::gil_scoped_release released;
    return npu::OfflineCompiler::compare(folder, model, inputs, options);
  });
});

}  // namespace
}  // namespace sluice::python
