#pragma once

#include <list>

#include "pipeline/onnx_variant.h"

// What `sluice compile` writes for the CPU and CUDA. docs/deploying.md describes the files.
namespace sluice::onnx {

using Variants = std::list<std::shared_ptr<const Variant>>;

// Of `model`, only the inputs and the outputs' names are stored.
void write_compiled_folder(const std::filesystem::path& folder, const Model& model,
                           const Variants& variants, const Engine& engine);

struct CompiledModel {
  Model model;
  Variants variants;
  std::unique_ptr<Engine> engine;
};

// An empty `device` is the folder's own target.
CompiledModel read_compiled_folder(const std::filesystem::path& folder, const std::string& device);

}  // namespace sluice::onnx
