#include "cmdq/format/elements.h"

#include <cmath>
#include <cstring>

#include "cmdq/format/runs.h"
#include "cmdq/format/vectorize.h"

namespace sluice::cmdq {
namespace {

template <Type kType>
struct Format {
  static constexpr int kBits = bits_of(kType);
  static constexpr int kPerByte = std::max(1, 8 / kBits);
  using Stored = std::conditional_t<
      is_float(kType), std::conditional_t<kBits == 16, _Float16, float>,
      std::conditional_t<kBits == 32, int32_t, std::conditional_t<kBits == 16, int16_t, int8_t>>>;

  static Stored load(const std::byte* data, size_t index) {
    Stored value;
    std::memcpy(&value, data + index / kPerByte * sizeof value, sizeof value);
    if constexpr (kBits < 8)
      return int8_t(value << (8 - kBits - index % kPerByte * kBits)) >> (8 - kBits);
    return value;
  }

  static void store(std::byte* data, size_t index, Stored value) {
    data += index / kPerByte * sizeof value;
    if constexpr (kBits < 8) {
      const int shift = index % kPerByte * kBits, mask = ((1 << kBits) - 1) << shift;
      value = (int(*data) & ~mask) | (value << shift & mask);
    }
    std::memcpy(data, &value, sizeof value);
  }

  template <class Real>
  static Real decode(Stored value, Real scale, Real zero_point) {
    if constexpr (is_float(kType)) return float(value);
    return (Real(value) - zero_point) * scale;
  }

  template <class Real>
  static Stored encode(Real value, Real scale, Real zero_point) {
    if constexpr (kType == Type::kFloat32) {
      return value;
    } else if constexpr (kType == Type::kFloat16) {
      return Stored(float(std::isinf(value) ? value : std::clamp<Real>(value, -65504, 65504)));
    } else {
      using Wide = std::conditional_t<kBits == 32, double, Real>;
      const Wide level = std::nearbyint(Wide(value / scale)) + zero_point;
      // Written so that NaN becomes the lowest level.
      return Stored(int32_t(std::min<Wide>(std::max<Wide>(lowest(kType), level), highest(kType))));
    }
  }
};

void visit_format(Type type, const auto& visit) {
  switch (type) {
    case Type::kInt2: return visit(Format<Type::kInt2>());
    case Type::kInt4: return visit(Format<Type::kInt4>());
    case Type::kInt8: return visit(Format<Type::kInt8>());
    case Type::kInt16: return visit(Format<Type::kInt16>());
    case Type::kInt32: return visit(Format<Type::kInt32>());
    case Type::kFloat16: return visit(Format<Type::kFloat16>());
    case Type::kFloat32: return visit(Format<Type::kFloat32>());
  }
}

template <class Real>
void read_view(const std::byte* memory, const Operand& view, const Dims& shape, Real* values) {
  const Runs runs(shape, view, {});
  visit_format(view.type, [&](auto format) {
    const std::byte* data = memory + view.offset;
    const Real scale = view.scale, zero_point = view.zero_point;
    const size_t length = runs.length();
    runs.for_each([=](size_t from, size_t to) {
      Real* __restrict run = values + to;
      for (size_t i = 0; i < length; ++i)
        run[i] = format.decode(format.load(data, from + i), scale, zero_point);
    });
  });
}

template <class Real>
void write_view(std::byte* memory, const Operand& view, const Dims& shape, const Real* values) {
  const Runs runs(shape, view, {});
  visit_format(view.type, [&](auto format) {
    std::byte* data = memory + view.offset;
    const Real scale = view.scale, zero_point = view.zero_point;
    const size_t length = runs.length();
    runs.for_each([=](size_t to, size_t from) {
      const Real* __restrict run = values + from;
      for (size_t i = 0; i < length; ++i)
        format.store(data, to + i, format.encode(run[i], scale, zero_point));
    });
  });
}

}  // namespace

int32_t load_integer(const std::byte* data, Type type, int64_t index) {
  int32_t value = 0;
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number here.
  visit_format(type, [&](auto format) { value = int32_t(format.load(data, index)); });
  return value;
}

void copy_elements(const std::byte* from_memory, const Operand& from, std::byte* to_memory,
                   const Operand& to, const Dims& shape) {
  const Runs runs(shape, from, to);
  const std::byte* source = from_memory + from.offset;
  std::byte* target = to_memory + to.offset;
  const int64_t bits = bits_of(from.type), length = runs.length();
  visit_format(integer_type(bits), [&](auto format) {
    runs.for_each([&](int64_t a, int64_t b) {
      int64_t done = 0;
      if (length > 1 && a * bits % 8 == 0 && b * bits % 8 == 0) {
        std::memcpy(target + b * bits / 8, source + a * bits / 8, length * bits / 8);
        done = length - length % format.kPerByte;
      }
      for (; done < length; ++done) format.store(target, b + done, format.load(source, a + done));
    });
  });
}

SLUICE_VECTORIZED
void read_reals(const std::byte* memory, const Operand& view, const Dims& shape, float* values) {
  read_view(memory, view, shape, values);
}

SLUICE_VECTORIZED
void write_reals(std::byte* memory, const Operand& view, const Dims& shape, const float* values) {
  write_view(memory, view, shape, values);
}

void read_reals(const std::byte* memory, const Operand& view, const Dims& shape, double* values) {
  read_view(memory, view, shape, values);
}

void write_reals(std::byte* memory, const Operand& view, const Dims& shape, const double* values) {
  write_view(memory, view, shape, values);
}

}  // namespace sluice::cmdq
