#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/tensor.h"

namespace sluice::npu {

struct Compilation;

// A model, a hardware description or a QConfig: a path or a preset's name, or else a file's
// contents.
class Source {
 public:
  Source(const char* name) : text_(name) {}
  Source(std::string name) : text_(std::move(name)) {}
  Source(const std::filesystem::path& path) : text_(path.string()) {}
  // A serialized ModelProto, or JSON or YAML.
  static Source in_memory(std::string contents) {
    Source source(std::move(contents));
    source.in_memory_ = true;
    return source;
  }

  bool is_in_memory() const { return in_memory_; }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  bool in_memory_ = false;
};

// The flags of `sluice compile`.
struct CompileOptions {
  int optimization = 1;                                // 0, 1 or 2.
  std::map<std::string, Tensor> calibration;           // By input. The first axis counts samples.
  std::map<std::string, std::vector<int64_t>> shapes;  // By input.
  std::map<std::string, int64_t> dims;                 // By a size's name, such as "batch".
  std::map<std::string, Tensor> constants;             // Inputs that are fixed at these values.
  std::filesystem::path profile;                       // A trace that corrects the cost model.

  // For a decoder: the tokens that the KV cache holds, and that one run of the prefill queue takes.
  std::optional<int64_t> context, prefill;

  // For -O2.
  uint64_t seed = 0;
  double search_seconds = 24;

  bool host = true;  // Whether the host may run what the NPU can't. If not, that is refused.

  std::string calibration_method = "mse";  // Or "minmax" or "percentile".
  // Widens layers until every output has this cosine with the float model's on the calibration
  // data.
  std::optional<double> min_cosine;
};

// A compiled model. Each stage is JSON, as `sluice compile --dump` writes it. Copies share it.
class SLUICE_API CmdqArtifact {
 public:
  explicit CmdqArtifact(std::shared_ptr<const Compilation> compilation)
      : compilation_(std::move(compilation)) {}

  // Of a decoder, these describe the prefill queue.
  std::string cmdq() const;
  std::string ir() const;
  std::string tile_graph() const;
  std::string spm_allocation() const;
  std::string schedule() const;

  // The QConfig that `min_cosine` found, or else empty. `save` writes it as qconfig.json.
  std::string found_qconfig() const;

  // False if scales are missing for want of calibration data, so that the queue is for timing only.
  bool computes_values() const;

  // Writes the folder that `sluice simulate` runs; with `dump`, every stage too, and the graph as
  // StableHLO.
  void save(const std::filesystem::path& folder, bool dump = false) const;

 private:
  std::shared_ptr<const Compilation> compilation_;
};

// Compiles ONNX models, and files of StableHLO, to command queues:
//
//   sluice::npu::OfflineCompiler::compile("resnet.onnx", "edge", "w8a8").save("out");
//
// The same arguments give the same bytes. A bad one is an InputError that names the cause.
class SLUICE_API OfflineCompiler {
 public:
  // `hw_config` may name a preset such as "edge", and `qconfig` "w8a8", "w4a8" or "fp32".
  static CmdqArtifact compile(const Source& model, const Source& hw_config = "edge",
                              const Source& qconfig = "w8a8", const CompileOptions& options = {});

  // What `sluice compare --json` prints: a compiled folder's error against its model in float32, by
  // layer and by output. Each input is one value, or samples along a first axis. Of the options it
  // needs the `constants`, and any `dims` that the folder's inputs don't show.
  static std::string compare(const std::filesystem::path& folder, const Source& model,
                             const std::map<std::string, Tensor>& inputs,
                             const CompileOptions& options = {});
};

}  // namespace sluice::npu
