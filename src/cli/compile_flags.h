#pragma once

#include "cli/command.h"
#include "sluice/npu.h"

namespace sluice::cli {

// What `compile` and `sweep` share: the model, its inputs, and how to compile it.
struct CompileFlags {
  std::string model, hardware = "edge", qconfig = "w8a8", level = "1", profile;
  std::vector<std::string> calibration, shapes, dims, constants;
  std::optional<int64_t> context, prefill, seed;
  double search_seconds = npu::CompileOptions().search_seconds;
  bool no_host = false;

  void declare(Flags& flags);
  // Reads the files that the flags name.
  npu::CompileOptions options() const;
};

}  // namespace sluice::cli
