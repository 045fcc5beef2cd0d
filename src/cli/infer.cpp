#include "cli/command.h"
#include "cli/tensor_files.h"
#include "sluice/onnx.h"

namespace sluice::cli {
namespace {

struct InferFlags {
  std::string model;
  std::string device = "cpu";
  std::vector<std::string> inputs;
  std::string output;
};

int infer(const InferFlags& flags) {
  const onnx::Session session(flags.model, flags.device);
  onnx::NamedTensors inputs;
  for (const auto& [name, array] : read_arrays("--input", flags.inputs))
    inputs[name] = to_tensor(array);

  NamedArrays outputs;
  for (const auto& [name, tensor] : session.run(inputs)) outputs[name] = to_array(tensor);
  write_arrays(flags.output, outputs);
  return 0;
}

const Command infer_command("infer", "Run an ONNX model", [](Flags& flags) -> Action {
  auto given = std::make_shared<InferFlags>();
  flags.required("MODEL", given->model, "An .onnx file");
  flags.choice("--device", given->device, {"cpu", "cuda"}, "Where it runs");
  flags.repeated("--input", given->inputs, "NAME=FILE.npy, once for each input");
  flags.required("--output", given->output, "The folder that gets NAME.npy for each output");
  return [given] { return infer(*given); };
});

}  // namespace
}  // namespace sluice::cli
