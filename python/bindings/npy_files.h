#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "module.h"
#include "support/npy.h"

// The NPU's tensors cross as the bytes of .npy files, which both sides read and write already.
namespace sluice::python {

using NpyFiles = std::map<std::string, nb::bytes>;

inline std::map<std::string, Tensor> parse_npy_files(const NpyFiles& files) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, file] : files) tensors[name] = parse_npy({file.c_str(), file.size()});
  return tensors;
}

}  // namespace sluice::python
