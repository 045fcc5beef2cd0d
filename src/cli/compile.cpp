#include "cli/compile_flags.h"
#include "support/error.h"

namespace sluice::cli {
namespace {

struct CompileCommandFlags : CompileFlags {
  std::string target = "npu", output;
  bool dump = false;
};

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

const Command kCompile("compile", "Compile an ONNX model to a command queue for an NPU",
                       [](Flags& flags) -> Action {
                         const auto given = std::make_shared<CompileCommandFlags>();
                         flags.choice("--target", given->target, {"npu"}, "What to compile for");
                         flags.required("-o,--output", given->output,
                                        "The folder that gets the queue and all that it needs");
                         given->declare(flags);
                         given->declare_min_cosine(flags);
                         flags.toggle("--dump", given->dump,
                                      "Also write each stage, and the graph as StableHLO");
                         return [given] { return compile_for_npu(*given); };
                       });

}  // namespace
}  // namespace sluice::cli
