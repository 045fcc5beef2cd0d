#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "sluice/tensor.h"

namespace sluice::onnx {

using NamedTensors = std::map<std::string, Tensor>;

// For Session::compile. Sizes that these don't fix stay open.
struct CompileSettings {
  std::string target = "cpu";  // Or "cuda" or "cuda:N", which must be there.
  std::map<std::string, std::vector<int64_t>> shapes;  // By input.
  std::map<std::string, int64_t> dims;                 // By a size's name, such as "batch".
  NamedTensors constants;                              // These are inputs no more.
  NamedTensors example;                                // Inputs that the result is sure to serve.
};

// An ONNX model or a compiled folder, ready to run:
//
//   const sluice::onnx::Session session("resnet.onnx", "cuda");
//   const sluice::Tensor logits = session.run({{"input", image}}).at("logits");
//
// The first run compiles for the shapes that it is given. Once a size has changed it is compiled
// as a symbol, so later values cost nothing. A bad model or input is an InputError.
class SLUICE_API Session {
 public:
  // `device` is "cpu", "cuda", "cuda:N", or "interpreter", which is slow but compiles nothing.
  // By default it is the CPU, or a folder's target. The model's files are mapped, and must not
  // change while the session lives.
  explicit Session(const std::filesystem::path& model, const std::string& device = "");
  // From a serialized ModelProto. External data, if there is any, lies in `folder`.
  static Session from_bytes(std::string model, const std::string& device = "cpu",
                            const std::filesystem::path& folder = {});

  // Writes a folder that a Session runs with no compiler and no model file.
  static void compile(const std::filesystem::path& model, const std::filesystem::path& folder,
                      const CompileSettings& settings = {});

  // In the model's order. An input that has an initializer is not listed, but may be given.
  std::vector<std::string> input_names() const;
  const std::vector<std::string>& output_names() const;

  // Inputs and outputs are in host memory. Several threads may call it at once.
  NamedTensors run(const NamedTensors& inputs) const;

  // How many variants of the model have been compiled so far.
  int compilations() const;
  // The graph IR that runs for these inputs, as text.
  std::string describe(const NamedTensors& inputs) const;

 private:
  class State;
  explicit Session(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace sluice::onnx
