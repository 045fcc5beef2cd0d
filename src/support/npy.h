#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "sluice/tensor.h"

// NumPy's .npy format, versions 1 to 3.
namespace sluice {

// The tensor is row-major and little-endian, however the file stored it. Two raw bytes, NumPy's
// "V2", are bfloat16. Both throw an InputError that names the cause.
Tensor parse_npy(std::string_view contents);
Tensor read_npy(const std::filesystem::path& path);

std::string format_npy(const Tensor& tensor);

}  // namespace sluice
