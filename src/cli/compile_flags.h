#pragma once

#include "cli/command.h"
#include "sluice/npu.h"

namespace sluice::cli {

// What `compile`, `compare` and `sweep` share: the model, its inputs, and how to compile it.
struct CompileFlags {
  std::string model, hardware = "edge", qconfig = "w8a8", level = "1", profile;
  std::vector<std::string> calibration, shapes, dims, constants;
  std::optional<int64_t> context, prefill, seed;
  double search_seconds = npu::CompileOptions().search_seconds;
  std::string calibration_method = npu::CompileOptions().calibration_method;
  std::string min_cosine;  // Of `compile` only.
  bool no_host = false;

  void declare(Flags& flags);
  void declare_min_cosine(Flags& flags);
  // Reads the files that the flags name.
  npu::CompileOptions options() const;
};

}  // namespace sluice::cli
