// Compiling a graph to run under PyTorch. sluice/executable.py is the other half.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "casters.h"
#include "cpu/library.h"
#include "graph/transform.h"
#include "loops.h"
#include "pipeline/compile.h"
#include "runtime/device.h"
#include "runtime/kernel_cache.h"
#include "torch_host.h"

namespace sluice::python {
namespace {

// Calls compile() or explain() on a copy of the graph, without the GIL.
template <auto kPipeline>
auto run_pipeline(const graph::Graph& graph, const std::string& device, int index, nb::object glue,
                  std::vector<std::string> disable, bool replay) {
  const nb::object lower = glue.attr("lower");
  CompileOptions options{.disable = std::move(disable)};
  options.environment = {.host = make_torch_host(glue, device != "cpu"),
                         .library = make_torch_library(glue, device != "cpu"),
                         .replay = replay};
  if (const nb::object matmuls = glue.attr("matmuls"); !matmuls.is_none())
    options.matmuls = parse_matmuls(nb::cast<std::string>(matmuls));
  options.stream = std::bit_cast<runtime::Stream>(nb::cast<uintptr_t>(glue.attr("stream")()));
  if (auto& place = options.environment; device == "cpu") {
    place.library = cpu::with_direct_matmuls(place.library, place.host);
  }
  options.lower_custom = [&](loop::GraphLowering& lowering, const graph::Node& node,
                             std::span<const loop::TensorBox> operands) {
    const nb::gil_scoped_acquire gil;
    return lower_in_python(lower(node.get<graph::Callee>().id), lowering, node, operands);
  };
  const nb::gil_scoped_release released;
  options.environment.device = open_device(device, index);
  return kPipeline(rebuild(graph, [](auto&&...) { return graph::Value(); }), options);
}

nb::list run_executable(const runtime::Executable& executable, nb::list tensors,
                        const runtime::Ints& symbols, uintptr_t stream) {
  std::vector<runtime::Memory> memory;
  memory.reserve(tensors.size());
  for (const nb::handle tensor : tensors) memory.push_back(memory_of(nb::borrow(tensor)));
  tensors.clear();
  memory = executable.run(std::move(memory), symbols, std::bit_cast<runtime::Stream>(stream));
  nb::list outputs;
  for (const runtime::Memory& output : memory) outputs.append(tensor_of(output));
  return outputs;
}

const Submodule kRuntimeModule("runtime", [](nb::module_& m) {
  nb::class_<runtime::Executable>(m, "Executable")
      .def("run", run_executable)
      .def_prop_ro("replays", &runtime::Executable::replays);

  using Kernel = Explanation::Kernel;
  nb::class_<Kernel>(m, "Kernel")
      .def("__repr__", [](const Kernel& kernel) { return kernel.name; })
      .def_ro("name", &Kernel::name)
      .def_ro("source", &Kernel::source)
      .def_ro("nodes", &Kernel::nodes)
      .def_ro("flops", &Kernel::flops)
      .def_ro("bytes", &Kernel::bytes);
  nb::class_<Explanation>(m, "Explanation")
      .def_ro("graph_before", &Explanation::graph_before)
      .def_ro("graph_after", &Explanation::graph_after)
      .def_ro("ir_pre_fusion", &Explanation::ir_pre_fusion)
      .def_ro("ir_post_fusion", &Explanation::ir_post_fusion)
      .def_ro("source", &Explanation::source)
      .def_ro("kernels", &Explanation::kernels)
      .def_ro("library_calls", &Explanation::library_calls)
      .def_ro("fallbacks", &Explanation::fallbacks)
      .def_ro("node_counts", &Explanation::node_counts)
      .def_ro("not_fused", &Explanation::not_fused);

  m.def("compile", run_pipeline<compile>);
  m.def("explain", run_pipeline<explain>);
  m.def("future_slice_seconds",
        [](int gpu) { return open_device("cuda", gpu)->future_slice_limits().call_seconds; });
  m.def("keeps_odd_rows", graph::keeps_odd_rows);
  m.def("pass_names", compile_pass_names);
  m.def("cache_root", runtime::cache_root);
  m.def("used_cache_files", runtime::used_cache_files);
});

}  // namespace
}  // namespace sluice::python
