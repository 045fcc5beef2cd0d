#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// Only MLIR's own bindings can read all of its text and bytecode, and they are for Python. So
// python/sluice/stablehlo turns a module into ONNX, and this runs it.
namespace sluice::stablehlo {

bool starts_like_mlir(std::string_view contents);
// By its extension, or else by how it starts.
bool is_mlir(const std::filesystem::path& path);

// A serialized ModelProto. It uses the Python that SLUICE_PYTHON names, or else that of the
// environment which holds this code, or else `python3`.
std::string as_onnx(const std::filesystem::path& path);

}  // namespace sluice::stablehlo
