#pragma once

#include <mutex>

#include "onnx/importer.h"
#include "pipeline/compile.h"

namespace sluice::onnx {

// One graph of a model. It is compiled when it first runs, unless it came compiled.
struct Stage {
  graph::Graph graph;
  std::mutex building;
  std::unique_ptr<runtime::Executable> executable;
};

// Where a Session's graphs run. Several threads may use it at once.
class Engine {
 public:
  // Opens "cpu", "cuda", "cuda:N" or "interpreter".
  explicit Engine(std::string_view device);

  // What the importer should do for this device.
  Generality generality() const;
  const runtime::Environment& environment() const { return options_.environment; }
  loop::Schedule schedule(const graph::Graph& graph) const;
  // From host tensors to fresh host tensors.
  std::vector<Tensor> run(Stage& stage, std::span<const Tensor> inputs,
                          std::span<const int64_t> symbols) const;

 private:
  bool is_gpu() const;
  graph::Graph adapted(const graph::Graph& graph) const;

  CompileOptions options_;   // With no device for the interpreter.
  mutable std::mutex turn_;  // CUDA's libraries serve one run at a time.
};

}  // namespace sluice::onnx
