#include "cli/command.h"
#include "cli/tensor_files.h"
#include "sluice/onnx.h"

namespace sluice::cli {
namespace {

struct InferFlags {
  std::string model;
  std::string device;
  std::vector<std::string> inputs;
  std::string output;
};

int infer(const InferFlags& flags) {
  const onnx::Session session(flags.model, flags.device);
  write_tensors(flags.output, session.run(read_tensors("--input", flags.inputs)));
  return 0;
}

const Command infer_command(
    "infer", "Run an ONNX model or a compiled folder", [](Flags& flags) -> Action {
      auto given = std::make_shared<InferFlags>();
      flags.required("MODEL", given->model,
                     "An .onnx file, or what `compile` wrote for cpu or cuda");
      flags.optional("--device", given->device,
                     "cpu (or the target of the folder), cuda, cuda:N, or the slow interpreter");
      flags.repeated("--input", given->inputs, "NAME=FILE.npy, once for each input");
      flags.required("--output", given->output, "The folder that gets NAME.npy for each output");
      return [given] { return infer(*given); };
    });

}  // namespace
}  // namespace sluice::cli
