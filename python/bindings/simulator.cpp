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
#include "pipeline/npu_host.h"

namespace sluice::python {
namespace {

using Prompts = std::vector<cmdq::Tokens>;

// A program that has passed the checker.
struct Simulator {
  Simulator(const std::filesystem::path& path, const std::optional<std::string>& hardware)
      : program(cmdq::open_program(path)) {
    if (hardware) program.hardware = cmdq::load_hardware(*hardware);
    cmdq::check(program);
  }

  cmdq::Workload workload(const std::optional<Prompts>& prompt, int64_t new_tokens) const {
    return prompt ? cmdq::Workload(program, *prompt, new_tokens) : cmdq::Workload(program);
  }

  std::string figures(const std::optional<Prompts>& prompt, int64_t new_tokens) const {
    const cmdq::Workload work = workload(prompt, new_tokens);
    return cmdq::summary_json(cmdq::summarize(work), work);
  }

  std::string report(const std::optional<Prompts>& prompt, int64_t new_tokens) const {
    const cmdq::Workload work = workload(prompt, new_tokens);
    return cmdq::report_html(work, cmdq::summarize(work));
  }

  NpyFiles run(const NpyFiles& files, std::optional<uint64_t> shuffle) const {
    cmdq::NamedTensors tensors = parse_npy_files(files);
    {
      const nb::gil_scoped_release unlocked;
      cmdq::Machine machine(program, shuffle);
      tensors = npu::run_model(program, machine, tensors);
    }
    NpyFiles outputs;
    for (const auto& [name, tensor] : tensors) {
      const std::string file = format_npy(tensor);
      outputs[name] = nb::bytes(file.data(), file.size());
    }
    return outputs;
  }

  nb::list generate(const Prompts& prompts, int64_t new_tokens, const Prompts& forced,
                    const NpyFiles& inputs, std::optional<uint64_t> shuffle) const {
    const cmdq::GenerateOptions options{true, forced, parse_npy_files(inputs)};
    std::vector<cmdq::Generation> all;
    {
      const nb::gil_scoped_release unlocked;
      all = cmdq::Machine(program, shuffle).generate(prompts, new_tokens, options);
    }
    nb::list pairs;
    for (const auto& [tokens, logits] : all)
      pairs.append(nb::make_tuple(tokens, nb::bytes(logits.data(), logits.size() * sizeof(float))));
    return pairs;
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
      .def("generate", &Simulator::generate, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());
});

}  // namespace
}  // namespace sluice::python
