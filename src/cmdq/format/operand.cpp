#include "cmdq/format/operand.h"

#include <limits>

#include "support/error.h"

namespace sluice::cmdq {

Type integer_type(int64_t bits) {
  for (const Type type : {Type::kInt2, Type::kInt4, Type::kInt8, Type::kInt16, Type::kInt32})
    if (bits_of(type) == bits) return type;
  fail("a width of {} bits is not one of 2, 4, 8, 16 and 32", bits);
}

std::string_view name_of(Type type) { return kTypeNames[int(type)]; }

void Dims::push_back(int64_t value) {
  if (size_ == kMaxRank) fail("a command has at most {} dimensions", kMaxRank);
  set(size_++, value);
}

void Dims::set(int axis, int64_t value) {
  if (value < 0 || value > std::numeric_limits<int32_t>::max())
    fail("a size or stride of {} is outside 0 to 2^31 - 1", value);
  values_[axis] = int32_t(value);
}

int64_t Dims::product() const {
  int64_t count = 1;
  for (const int64_t size : *this) {
    if (__builtin_mul_overflow(count, size, &count) || count > int64_t{1} << 48)
      fail("a shape has over 2^48 elements");
  }
  return count;
}

Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides.set(axis, stride);
    stride *= shape[axis];
  }
  return strides;
}

}  // namespace sluice::cmdq
