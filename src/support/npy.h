#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/tensor.h"

// NumPy's .npy format, versions 1 to 3.
namespace sluice {

// Always row-major and little-endian, however the file stored it.
struct NpyArray {
  char kind = 'f';  // As in NumPy: b, i, u or f. V, of two bytes, is how it stores bfloat16.
  int item_size = 4;
  std::vector<int64_t> shape;
  std::vector<std::byte> data;

  std::string dtype_name() const;  // Such as "float32".
  bool operator==(const NpyArray&) const = default;
};

// Both throw an InputError that names the cause.
NpyArray parse_npy(std::string_view contents);
NpyArray read_npy(const std::filesystem::path& path);

std::string format_npy(const NpyArray& array);
void write_npy(const std::filesystem::path& path, const NpyArray& array);  // Atomic.

// Both copy the elements.
Tensor to_tensor(const NpyArray& array);
NpyArray to_array(const Tensor& tensor);

// A file name, less its extension, for any tensor name. Ordinary names stay as they are; slashes,
// control characters, '%' and a leading dot become %XX; a very long name ends in a hash.
std::string safe_file_name(std::string_view name);

}  // namespace sluice
