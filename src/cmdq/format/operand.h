#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "support/rounding.h"

// How a command names data: a strided view of elements in an SPM bank or in DRAM.
namespace sluice::cmdq {

// Integers are signed and little-endian. Narrow ones are packed from the low bits of a byte up.
// Finite values saturate at the largest float16.
enum class Type : uint8_t { kInt2, kInt4, kInt8, kInt16, kInt32, kFloat16, kFloat32 };

inline constexpr std::string_view kTypeNames[] = {"int2",  "int4", "int8", "int16",
                                                  "int32", "fp16", "fp32"};

constexpr bool is_float(Type type) { return type >= Type::kFloat16; }
constexpr int bits_of(Type type) { return 2 << (int(type) - (is_float(type) ? 2 : 0)); }
constexpr int64_t bytes_of(Type type, int64_t count) { return ceil_div(count * bits_of(type), 8); }
constexpr int64_t highest(Type integer) { return (int64_t{1} << (bits_of(integer) - 1)) - 1; }
constexpr int64_t lowest(Type integer) { return -highest(integer) - 1; }
Type integer_type(int64_t bits);  // An InputError unless `bits` is 2, 4, 8, 16 or 32.
std::string_view name_of(Type type);

// Sizes or strides, in elements, outermost first. Held inline: a queue has millions of them.
class Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }

  void push_back(int64_t value);  // An InputError past kMaxRank, or outside [0, 2^31).
  void set(int axis, int64_t value);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t back() const { return values_[size_ - 1]; }
  const int32_t* begin() const { return values_.data(); }
  const int32_t* end() const { return values_.data() + size_; }
  int64_t product() const;  // An InputError past 2^48.
  bool operator==(const Dims&) const = default;

 private:
  std::array<int32_t, kMaxRank> values_{};
  int32_t size_ = 0;
};

// The strides of a row-major array.
Dims dense_strides(const Dims& shape);

inline constexpr int32_t kAbsent = -1;  // As a bank: the command has no such operand.
inline constexpr int32_t kDram = -2;    // As a bank: `offset` is a DRAM address.

// The command gives the shape. Element (i, j, ...) lies `skip + i * strides[0] + j * strides[1]...`
// elements past the byte `offset`, and stands for the real number (element - zero_point) * scale.
// Writing divides by the scale, rounds half to even and saturates. Floats are stored as they are.
struct Operand {
  int32_t bank = kAbsent;
  int64_t offset = 0;
  Type type = Type::kInt8;
  Dims strides;  // Empty for row-major. A stride of 0 repeats an input.
  float scale = 1;
  int32_t zero_point = 0;
  int32_t skip = 0;  // For packed elements that start inside a byte.

  explicit operator bool() const { return bank != kAbsent; }
  bool operator==(const Operand&) const = default;

  // The same view, `elements` further on.
  Operand advanced(int64_t elements) const {
    Operand moved = *this;
    const int64_t bit = (skip + elements) * bits_of(type);
    moved.offset += bit >> 3;
    moved.skip = (bit & 7) / bits_of(type);
    return moved;
  }
};

}  // namespace sluice::cmdq
