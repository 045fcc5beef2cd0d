#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "sluice/error.h"

namespace sluice {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

// As NumPy and PyTorch spell it: "bool", "uint8", "bfloat16", "float32".
SLUICE_API std::string_view name_of(DType dtype);
SLUICE_API std::optional<DType> parse_dtype(std::string_view name);
// Bytes of one element.
SLUICE_API size_t size_of(DType dtype);
inline std::string_view format_as(DType dtype) { return name_of(dtype); }

constexpr bool is_floating(DType dtype) { return dtype >= DType::kFloat16; }
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && !is_floating(dtype); }
constexpr bool is_unsigned(DType dtype) {
  return dtype >= DType::kUInt8 && dtype <= DType::kUInt64;
}

// The 16-bit floats. They round to nearest even, and do their arithmetic as float.
struct SLUICE_API Half {
  Half() = default;
  explicit Half(float value);
  operator float() const;
  uint16_t bits;
};

struct SLUICE_API BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value);
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

// Calls `f(T{})` with the C++ type of `dtype`.
template <class F>
constexpr decltype(auto) visit_dtype(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kBool: return f(bool{});
    case DType::kInt8: return f(int8_t{});
    case DType::kInt16: return f(int16_t{});
    case DType::kInt32: return f(int32_t{});
    case DType::kInt64: return f(int64_t{});
    case DType::kUInt8: return f(uint8_t{});
    case DType::kUInt16: return f(uint16_t{});
    case DType::kUInt32: return f(uint32_t{});
    case DType::kUInt64: return f(uint64_t{});
    case DType::kFloat16: return f(Half{});
    case DType::kBFloat16: return f(BFloat16{});
    case DType::kFloat32: return f(float{});
    case DType::kFloat64: break;
  }
  return f(double{});
}

template <class T>
inline constexpr DType kDTypeOf = [] {
  int index = 0;
  while (!visit_dtype(DType(index), []<class U>(U) { return std::is_same_v<T, U>; })) ++index;
  return DType(index);
}();

// A dense row-major array in host memory. Copies share their elements.
class SLUICE_API Tensor {
 public:
  using Dims = std::vector<int64_t>;

  // No elements: float32[0].
  Tensor() = default;
  // Zeros. An InputError, before anything is allocated, if a size is negative or absurd.
  Tensor(DType dtype, Dims shape);

  // Views memory that `owner` keeps alive, such as a mapped file; with no owner, the caller does.
  // Data that is not aligned for `dtype` is copied. Don't write to a view of read-only memory.
  static Tensor view(DType dtype, Dims shape, const void* data,
                     std::shared_ptr<const void> owner = nullptr);
  // As view, but it never copies. Whoever reads its elements, not just its bytes, calls aligned().
  static Tensor unaligned_view(DType dtype, Dims shape, const void* data,
                               std::shared_ptr<const void> owner);
  static Tensor copy_of(DType dtype, Dims shape, std::span<const std::byte> bytes);
  template <class T>
  static Tensor of(Dims shape, const std::vector<T>& values) {
    return copy_of(kDTypeOf<T>, std::move(shape), std::as_bytes(std::span(values)));
  }

  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t numel() const { return numel_; }
  size_t nbytes() const { return numel_ * size_of(dtype_); }

  std::byte* data() { return data_; }
  const std::byte* data() const { return data_; }
  std::span<const std::byte> bytes() const { return {data_, nbytes()}; }

  // The elements. An InputError unless T is the tensor's type.
  template <class T>
  std::span<T> values() {
    expect(kDTypeOf<T>);
    return {reinterpret_cast<T*>(data_), static_cast<size_t>(numel_)};
  }
  template <class T>
  std::span<const T> values() const {
    return const_cast<Tensor*>(this)->values<T>();
  }
  // The elements, converted.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor converted = cast(kDTypeOf<T>);
    return {converted.values<T>().begin(), converted.values<T>().end()};
  }

  // Floats round to nearest even, or toward zero into integers; integers wrap; nonzero is true.
  // Shares the elements if the type is already right.
  Tensor cast(DType dtype) const;
  // Shares the elements.
  Tensor reshape(Dims shape) const;
  Tensor clone() const;
  // Shares the elements, unless they are not aligned.
  Tensor aligned() const;

 private:
  void expect(DType dtype) const;

  DType dtype_ = DType::kFloat32;
  Dims shape_ = {0};
  int64_t numel_ = 0;
  std::byte* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

// The product of `shape`. An InputError if a size is negative or the product passes 2^48.
SLUICE_API int64_t checked_numel(std::span<const int64_t> shape);

}  // namespace sluice
