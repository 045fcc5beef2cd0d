#include "sluice/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "support/error.h"

namespace sluice {
namespace {

constexpr std::array<std::string_view, 13> kDTypeNames = {
    "bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};

template <class To, class From>
To convert_element(From value) {
  if constexpr (std::is_class_v<From>) {
    return convert_element<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && is_integer(kDTypeOf<To>)) {
    // C++ leaves a float outside the integer's range undefined.
    if (std::abs(value) < 0x1p63) return static_cast<To>(static_cast<int64_t>(value));
    if (value > 0 && value < 0x1p64) return static_cast<To>(static_cast<uint64_t>(value));
    return std::numeric_limits<To>::min();
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
  }
}

}  // namespace

std::string_view name_of(DType dtype) { return kDTypeNames.at(static_cast<size_t>(dtype)); }

std::optional<DType> parse_dtype(std::string_view name) {
  const auto found = std::ranges::find(kDTypeNames, name);
  if (found == kDTypeNames.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypeNames.begin());
}

size_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto element) { return sizeof element; });
}

Half::Half(float value) : bits(std::bit_cast<uint16_t>(static_cast<_Float16>(value))) {}

Half::operator float() const { return std::bit_cast<_Float16>(bits); }

BFloat16::BFloat16(float value) {
  const auto wide = std::bit_cast<uint32_t>(value);
  bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}

int64_t checked_numel(std::span<const int64_t> shape) {
  constexpr int64_t kLimit = int64_t{1} << 48;
  int64_t product = 1;  // Of the sizes but zeros, so that strides can't overflow either.
  for (const int64_t size : shape) {
    if (size < 0) fail("shape [{}] has a negative size", fmt::join(shape, ", "));
    if (size > kLimit / product) fail("shape [{}] is too large", fmt::join(shape, ", "));
    product *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : product;
}

Tensor::Tensor(DType dtype, Dims shape)
    : dtype_(dtype), shape_(std::move(shape)), numel_(checked_numel(shape_)) {
  data_ = static_cast<std::byte*>(std::calloc(std::max<size_t>(nbytes(), 1), 1));
  if (!data_) fail<Error>("no memory for {}[{}]", dtype, fmt::join(shape_, ", "));
  owner_ = std::shared_ptr<void>(data_, std::free);
}

Tensor Tensor::view(DType dtype, Dims shape, const void* data, std::shared_ptr<const void> owner) {
  return unaligned_view(dtype, std::move(shape), data, std::move(owner)).aligned();
}

Tensor Tensor::unaligned_view(DType dtype, Dims shape, const void* data,
                              std::shared_ptr<const void> owner) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.numel_ = checked_numel(shape);
  tensor.shape_ = std::move(shape);
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  tensor.owner_ = std::move(owner);
  return tensor;
}

Tensor Tensor::copy_of(DType dtype, Dims shape, std::span<const std::byte> bytes) {
  const size_t needed = checked_numel(shape) * size_of(dtype);
  if (bytes.size() != needed) {
    fail("{}[{}] takes {} bytes, not {}", dtype, fmt::join(shape, ", "), needed, bytes.size());
  }
  Tensor tensor(dtype, std::move(shape));
  std::ranges::copy(bytes, tensor.data_);
  return tensor;
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, shape_);
  visit_dtype(dtype_, [&]<class From>(From) {
    visit_dtype(dtype, [&]<class To>(To) {
      const auto* from = reinterpret_cast<const From*>(data_);
      auto* to = reinterpret_cast<To*>(result.data_);
      for (int64_t i = 0; i < numel_; ++i) to[i] = convert_element<To>(from[i]);
    });
  });
  return result;
}

Tensor Tensor::reshape(Dims shape) const {
  if (checked_numel(shape) != numel_) {
    fail("can't reshape [{}] to [{}]", fmt::join(shape_, ", "), fmt::join(shape, ", "));
  }
  return unaligned_view(dtype_, std::move(shape), data_, owner_);
}

Tensor Tensor::clone() const { return copy_of(dtype_, shape_, bytes()); }

Tensor Tensor::aligned() const {
  return reinterpret_cast<uintptr_t>(data_) % size_of(dtype_) == 0 ? *this : clone();
}

void Tensor::expect(DType dtype) const {
  if (dtype != dtype_) fail("the tensor holds {}, not {}", dtype_, dtype);
}

}  // namespace sluice
