#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cmdq/checker/checker.h"
#include "cmdq/reports/report.h"
#include "cmdq/reports/summary_text.h"
#include "cmdq/simulator/machine.h"
#include "module.h"
#include "npy_files.h"

namespace sluice::python {
namespace {

using Tokens = std::vector<int64_t>;

// A program that has passed the checker.
struct Simulator {
  Simulator(const std::filesystem::path& path, const std::optional<std::string>& hardware)
      : program(cmdq::open_program(path)) {
    if (hardware) program.hardware = cmdq::load_hardware(*hardware);
    cmdq::check(program);
  }

  cmdq::Workload workload(const std::optional<Tokens>& prompt, int64_t new_tokens) const {
    return prompt ? cmdq::Workload(program, *prompt, new_tokens) : cmdq::Workload(program);
  }

  std::string figures(const std::optional<Tokens>& prompt, int64_t new_tokens) const {
    const cmdq::Workload work = workload(prompt, new_tokens);
    return cmdq::summary_json(cmdq::summarize(work), work);
  }

  std::string report(const std::optional<Tokens>& prompt, int64_t new_tokens) const {
    const cmdq::Workload work = workload(prompt, new_tokens);
    return cmdq::report_html(work, cmdq::summarize(work));
  }

  NpyFiles run(const NpyFiles& files, std::optional<uint64_t> shuffle) const {
    cmdq::NamedTensors tensors = parse_npy_files(files);
    {
      const nb::gil_scoped_release unlocked;
      tensors = cmdq::Machine(program, shuffle).run(tensors);
    }
    NpyFiles outputs;
    for (const auto& [name, tensor] : tensors) {
      const std::string file = format_npy(tensor);
      outputs[name] = nb::bytes(file.data(), file.size());
    }
    return outputs;
  }

  nb::tuple generate(const Tokens& prompt, int64_t new_tokens, const Tokens& forced,
                     std::optional<uint64_t> shuffle) const {
    cmdq::Generation made;
    {
      const nb::gil_scoped_release unlocked;
      made = cmdq::Machine(program, shuffle).generate(prompt, new_tokens, {true, forced});
    }
    return nb::make_tuple(made.tokens,
                          nb::bytes(made.logits.data(), made.logits.size() * sizeof(float)));
  }

  cmdq::Program program;
};

const Submodule kSimulator("simulator", [](nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Simulator>(module, "Simulator")
      .def(nb::init<const std::filesystem::path&, const std::optional<std::string>&>(), nb::arg(),
           nb::arg().none())
      .def("figures", &Simulator::figures, nb::arg().none(), nb::arg(), Unlocked())
      .def("report", &Simulator::report, nb::arg().none(), nb::arg(), Unlocked())
      .def("run", &Simulator::run, nb::arg(), nb::arg().none())
      .def("generate", &Simulator::generate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
});

}  // namespace
}  // namespace sluice::python
