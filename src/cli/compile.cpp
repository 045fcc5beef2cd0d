#include <unistd.h>

#include "cli/compile_flags.h"
#include "cli/tensor_files.h"
#include "sluice/onnx.h"
#include "support/error.h"
#include "support/python.h"

namespace sluice::cli {
namespace {

struct CompileCommandFlags : CompileFlags {
  std::string target = "npu", output;
  bool dump = false;
  std::vector<std::string> example;
};

// Only PyTorch reads its archives.
[[noreturn]] void hand_over_to_python(const CompileCommandFlags& flags) {
  if (!flags.shapes.empty() || !flags.dims.empty() || !flags.constants.empty() ||
      !flags.example.empty())
    fail("a .pt2 archive has its own sizes, so it takes no --shape, --dim, --const or --input");
  const std::string python = find_python();
  execlp(python.c_str(), python.c_str(), "-P", "-m", "sluice.export", flags.model.c_str(),
         flags.output.c_str(), flags.target.c_str(), nullptr);
  fail_with_errno("a .pt2 archive needs Python with PyTorch, but can't run " + python);
}

int compile_for_processor(const CompileCommandFlags& flags) {
  const CompileFlags usual;
  if (flags.hardware != usual.hardware || flags.qconfig != usual.qconfig ||
      !flags.calibration.empty() || flags.context || flags.prefill || flags.dump)
    fail("--hw, --qconfig, --calibrate, --context, --prefill and --dump are for --target npu");
  if (flags.model.ends_with(".pt2")) hand_over_to_python(flags);
  const npu::CompileOptions given = flags.options();
  onnx::Session::compile(flags.model, flags.output,
                         {flags.target, given.shapes, given.dims, given.constants,
                          read_tensors("--input", flags.example)});
  fmt::print("wrote {}\n", flags.output);
  return 0;
}

int compile_for_npu(const CompileCommandFlags& flags) {
  const npu::CmdqArtifact artifact =
      npu::OfflineCompiler::compile(flags.model, flags.hardware, flags.qconfig, flags.options());
  artifact.save(flags.output, flags.dump);
  fmt::print("wrote {}{}\n", (std::filesystem::path(flags.output) / "cmdq.json").string(),
             artifact.computes_values() ? "" : " (for timing only: values need --calibrate)");
  if (!artifact.found_qconfig().empty())
    fmt::print("wrote {}\n", (std::filesystem::path(flags.output) / "qconfig.json").string());
  return 0;
}

const Command kCompile(
    "compile", "Compile a model for an NPU, the CPU or CUDA", [](Flags& flags) -> Action {
      const auto given = std::make_shared<CompileCommandFlags>();
      flags.choice("--target", given->target, {"npu", "cpu", "cuda"}, "What to compile for");
      flags.required("-o,--output", given->output,
                     "The folder that gets all that is needed to run it");
      flags.repeated("--input", given->example,
                     "NAME=x.npy: an input that cpu or cuda code must serve");
      given->declare(flags);
      given->declare_min_cosine(flags);
      flags.toggle("--dump", given->dump, "Also write each stage, and the graph as StableHLO");
      return [given] {
        return given->target == "npu" ? compile_for_npu(*given) : compile_for_processor(*given);
      };
    });

}  // namespace
}  // namespace sluice::cli
