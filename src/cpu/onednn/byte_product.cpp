// Matmuls and convolutions of bytes on an x86 processor without VNNI. There oneDNN adds each pair
// of products in 16 bits, which saturates. This multiplies pairs of 16-bit factors, which is exact.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/onednn/primitive.h"
#include "cpu/threads.h"
#include "runtime/library_layouts.h"
#include "support/rounding.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace sluice::cpu::onednn {
namespace {

// A tile's sums stay in registers. A task is a block of rows by the columns of one tile.
constexpr int kByteTileRows = 6, kByteTileColumns = 16;
constexpr int64_t kByteBlockRows = 16 * kByteTileRows;

struct ByteTile {
  const int16_t* x;
  const int64_t* rows;             // Where each one's window starts in x.
  std::span<const int64_t> pairs;  // Where each pair of terms lies in a window.
  const int8_t* weights;           // As [pair, column, 2].
  int32_t (*sums)[kByteTileColumns];
};

// bytes = saturate(round((sums + bias) * gain) + zero), for one row of a tile.
struct Requantizing {
  float bias[kByteTileColumns], gain[kByteTileColumns];
  int32_t zero;
  float lowest, highest;  // Before the zero point is added.
};

template <int kRows>
void multiply_bytes_plainly(const ByteTile& tile) {
  for (int row = 0; row < kRows; ++row) {
    std::ranges::fill(tile.sums[row], 0);
    const int8_t* weight = tile.weights;
    for (const int64_t pair : tile.pairs) {
      const int16_t* x = tile.x + tile.rows[row] + pair;
      for (int32_t& sum : tile.sums[row]) sum += x[0] * weight[0] + x[1] * weight[1], weight += 2;
    }
  }
}

#ifdef __x86_64__
template <int kRows>
[[gnu::target("avx2")]] void multiply_bytes_with_avx2(const ByteTile& tile) {
  __m256i sums[kRows][2] = {};
  const int16_t* rows[kRows];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    rows[i] = tile.x + tile.rows[i];
    asm("" : "+r"(rows[i]));  // Or the loop adds x again for each pair.
  }
  const auto* weights = reinterpret_cast<const __m128i*>(tile.weights);
  for (const int64_t pair : tile.pairs) {
    const __m256i left = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights++));
    const __m256i right = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights++));
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      int32_t both = 0;
      std::memcpy(&both, rows[i] + pair, sizeof both);
      const __m256i x = _mm256_set1_epi32(both);
      sums[i][0] = _mm256_add_epi32(sums[i][0], _mm256_madd_epi16(x, left));
      sums[i][1] = _mm256_add_epi32(sums[i][1], _mm256_madd_epi16(x, right));
      asm("" : "+x"(sums[i][0]), "+x"(sums[i][1]));  // Or GCC copies them, and spills.
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(tile.sums[i]), sums[i][0]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(tile.sums[i]) + 1, sums[i][1]);
  }
}
#endif

template <int... kLess>
void multiply_bytes(const ByteTile& tile, int64_t rows, std::integer_sequence<int, kLess...>) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2"))
    return std::array{multiply_bytes_with_avx2<kLess + 1>...}[rows - 1](tile);
#endif
  std::array{multiply_bytes_plainly<kLess + 1>...}[rows - 1](tile);
}

void requantize(const Requantizing& how, const int32_t* sums, uint8_t* bytes) {
  constexpr float kRounder = 0x1.8p23;  // Adding it leaves no bits for a fraction.
#pragma omp simd
  for (int i = 0; i < kByteTileColumns; ++i) {
    float x = (static_cast<float>(sums[i]) + how.bias[i]) * how.gain[i];
    x = x > how.lowest ? x : how.lowest;
    x = x < how.highest ? x : how.highest;
    bytes[i] = static_cast<uint8_t>(static_cast<int32_t>(x + kRounder - kRounder) + how.zero);
  }
}

// A matmul is a convolution of one tap along its rows. Strides are in elements.
struct ByteShape {
  struct Axis {
    int64_t size = 1, result_size = 1, taps = 1, step = 1, dilation = 1, padding = 0;
    int64_t x_stride = 0, tap_stride = 0;

    int64_t padded_size() const { return (result_size - 1) * step + (taps - 1) * dilation + 1; }
  };
  std::array<Axis, 3> axes;
  int64_t images = 1, groups = 1;
  int64_t channels = 0, columns = 0;  // Of one group.
  int64_t x_image_stride = 0, x_channel_stride = 0;
  int64_t weight_column_stride = 0, weight_channel_stride = 0;
  bool result_is_channels_last = true;
  std::vector<runtime::MatmulLayout::Offsets> starts = {{}};  // Of the matmuls of a batch.
};

ByteShape byte_matmul_shape(const runtime::Call& call) {
  const runtime::MatmulLayout layout(call);
  const auto [a, b] = std::pair(layout.a, layout.b);
  ByteShape shape{.channels = layout.k,
                  .columns = layout.n,
                  .x_channel_stride = a.is_row_major ? 1 : a.pitch,
                  .weight_column_stride = b.is_row_major ? 1 : b.pitch,
                  .weight_channel_stride = b.is_row_major ? b.pitch : 1,
                  .starts = layout.starts()};
  shape.axes[2] = {
      .size = layout.m, .result_size = layout.m, .x_stride = a.is_row_major ? a.pitch : 1};
  return shape;
}

ByteShape byte_convolution_shape(const runtime::Call& call) {
  const runtime::TensorSpec &x = call.operands[0], &weight = call.operands[1];
  const runtime::Ints& result = call.results[0].sizes;
  const graph::Window window = window_of(call);
  ByteShape shape{.images = x.sizes[0],
                  .groups = window.groups,
                  .channels = weight.sizes[1],
                  .columns = weight.sizes[0] / window.groups,
                  .x_image_stride = x.strides[0],
                  .x_channel_stride = x.strides[1],
                  .weight_column_stride = weight.strides[0],
                  .weight_channel_stride = weight.strides[1],
                  .result_is_channels_last = is_channels_last(call)};
  for (size_t i = 0, count = window.strides.size(); i < count; ++i) {
    shape.axes[3 - count + i] = {x.sizes[i + 2],    result[i + 2],        weight.sizes[i + 2],
                                 window.strides[i], window.dilations[i],  window.pad_before[i],
                                 x.strides[i + 2],  weight.strides[i + 2]};
  }
  return shape;
}

// Calls visit(i, j, k) for each place in a box, in row-major order.
void for_each_place(const ByteShape& shape, auto extent_of, const auto& visit) {
  const auto extent = [&](int axis) { return std::invoke(extent_of, shape.axes[axis]); };
  for (int64_t i = 0, planes = extent(0); i < planes; ++i) {
    for (int64_t j = 0, lines = extent(1); j < lines; ++j) {
      for (int64_t k = 0, places = extent(2); k < places; ++k) visit(i, j, k);
    }
  }
}

// Tiles read a copy of x that is 16 bits wide, padded, channels-last, and even in each group.
class ByteProduct {
 public:
  ByteProduct(ByteShape shape, const runtime::Call& call, std::shared_ptr<PackedWeights> cache)
      : shape_(std::move(shape)),
        weight_(call.operands[1]),
        result_type_(call.results[0].dtype),
        zero_(result_type_ == DType::kInt32 ? 0 : static_cast<int32_t>(call.sizes[0])),
        even_channels_(round_up(shape_.channels, 2)),
        strips_(ceil_div(shape_.columns, kByteTileColumns)) {
    const auto& [plane, line, place] = shape_.axes;
    pitches_[2] = shape_.groups * even_channels_;
    pitches_[1] = pitches_[2] * place.padded_size();
    pitches_[0] = pitches_[1] * line.padded_size();
    image_pitch_ = pitches_[0] * plane.padded_size();
    pixels_ = plane.result_size * line.result_size * place.result_size;
    for_each_place(shape_, &ByteShape::Axis::taps, [&](int64_t i, int64_t j, int64_t k) {
      const auto& axes = shape_.axes;
      for (int64_t channel = 0; channel < even_channels_; channel += 2) {
        pairs_.push_back(offset(i * axes[0].dilation, j * axes[1].dilation, k * axes[2].dilation) +
                         channel);
      }
    });
    if (std::ranges::all_of(shape_.starts, [](auto start) { return start.b == 0; }))
      cache_ = std::move(cache);
  }

  void run(std::span<const runtime::Memory> operands, const runtime::Memory& result) {
    thread_local std::vector<int16_t> widened;
    thread_local std::vector<int8_t> packed;
    widened.resize(std::max<size_t>(widened.size(), shape_.images * image_pitch_));
    if (!cache_) packed.resize(std::max(packed.size(), packed_bytes()));
    const int64_t rows = shape_.images * pixels_;
    const int threads = threads_for(rows * shape_.groups * strips_ * std::ssize(pairs_) * 4);
    const int64_t blocks = ceil_div(rows, kByteBlockRows), strips = shape_.groups * strips_;

    for (const runtime::MatmulLayout::Offsets& start : shape_.starts) {
      auto* weights = static_cast<int8_t*>(operands[1].data) + start.b;
      if (!cache_) pack(weights, packed.data());
      const Operands given{widened.data(), cache_ ? packed_once(weights) : packed.data(), operands,
                           static_cast<char*>(result.data) + start.result * size_of(result_type_)};
      widen(static_cast<const uint8_t*>(operands[0].data) + start.a, widened.data(), threads);
      share_out(blocks * strips, threads, [&](int64_t begin, int64_t end) {
        int64_t windows[kByteBlockRows];
        for (int64_t task = begin; task < end; ++task) {
          const int64_t first = rows * (task / strips) / blocks;
          const std::span own(windows, rows * (task / strips + 1) / blocks - first);
          if (task == begin || task % strips == 0) find_windows(first, own);
          run_block(given, first, own, task % strips);
        }
      });
    }
  }

 private:
  struct Operands {
    const int16_t* x;
    const int8_t* weights;
    std::span<const runtime::Memory> all;
    char* result;
  };

  int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * pitches_[0] + j * pitches_[1] + k * pitches_[2];
  }
  size_t strip_bytes() const { return pairs_.size() * kByteTileColumns * 2; }
  size_t packed_bytes() const { return shape_.groups * strips_ * strip_bytes(); }

  void pack(const int8_t* weights, int8_t* packed) const {
    std::fill_n(packed, packed_bytes(), 0);
    for (int64_t strip = 0; strip < shape_.groups * strips_; ++strip) {
      const auto [first, width] = columns_of(strip);
      const auto pack_tap = [&, first = first, width = width](int64_t i, int64_t j, int64_t k) {
        const auto& [plane, line, place] = shape_.axes;
        const int8_t* tap = weights + first * shape_.weight_column_stride + i * plane.tap_stride +
                            j * line.tap_stride + k * place.tap_stride;
        const int64_t across = shape_.weight_column_stride;
        for (int64_t channel = 0; channel < shape_.channels; ++channel) {
          const int8_t* from = tap + channel * shape_.weight_channel_stride;
          int8_t* to = packed + channel / 2 * 2 * kByteTileColumns + channel % 2;
          for (int64_t column = 0; column < width; ++column) to[2 * column] = from[column * across];
        }
        packed += even_channels_ * kByteTileColumns;
      };
      for_each_place(shape_, &ByteShape::Axis::taps, pack_tap);
    }
  }

  const int8_t* packed_once(int8_t* weights) {
    std::call_once(packs_, [&] {
      const auto bytes = dnnl::memory::data_type::s8;
      const Layout wanted({shape_.groups, int64_t(strips_ * strip_bytes())}, bytes, Tag::ab);
      runtime::Ints strides = weight_.strides;
      for (int64_t& stride : strides) stride = std::max<int64_t>(stride, 1);
      packed_ = cache_->pack(weights, {weight_.sizes, bytes, strides}, wanted,
                             [&](void* packed) { pack(weights, static_cast<int8_t*>(packed)); });
    });
    return static_cast<const int8_t*>(packed_->get_data_handle());
  }

  void widen(const uint8_t* x, int16_t* widened, int threads) const {
    const int64_t pixels = shape_.images * image_pitch_ / pitches_[2];
    share_out(pixels, threads, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel)
        widen_pixel(x, pixel, widened + pixel * pitches_[2]);
    });
  }

  void widen_pixel(const uint8_t* x, int64_t pixel, int16_t* to) const {
    for (int axis = 2; axis >= 0; --axis) {
      const ByteShape::Axis& along = shape_.axes[axis];
      const int64_t position = pixel % along.padded_size() - along.padding;
      if (position < 0 || position >= along.size) return void(std::fill_n(to, pitches_[2], 0));
      x += position * along.x_stride;
      pixel /= along.padded_size();
    }
    x += pixel * shape_.x_image_stride;
    // What follows an odd number of channels meets weights of 0.
    const int64_t channels = shape_.channels, stride = shape_.x_channel_stride;
    for (int64_t group = 0; group < shape_.groups; ++group) {
      if (stride == 1) {
#pragma omp simd
        for (int64_t i = 0; i < channels; ++i) to[i] = x[i];
      } else {
        for (int64_t i = 0; i < channels; ++i) to[i] = x[i * stride];
      }
      x += channels * stride;
      to += even_channels_;
    }
  }

  void find_windows(int64_t first_row, std::span<int64_t> windows) const {
    for (int64_t& window : windows) {
      int64_t rest = first_row++;
      window = 0;
      for (int axis = 2; axis >= 0; --axis) {
        window += rest % shape_.axes[axis].result_size * shape_.axes[axis].step * pitches_[axis];
        rest /= shape_.axes[axis].result_size;
      }
      window += rest * image_pitch_;
    }
  }

  // The first among those of all groups, and how many.
  std::pair<int64_t, int64_t> columns_of(int64_t strip) const {
    const int64_t first = strip % strips_ * kByteTileColumns;
    return {strip / strips_ * shape_.columns + first,
            std::min<int64_t>(shape_.columns - first, kByteTileColumns)};
  }

  void run_block(const Operands& given, int64_t first_row, std::span<const int64_t> windows,
                 int64_t strip) const {
    int32_t sums[kByteBlockRows][kByteTileColumns];
    const int64_t rows = std::ssize(windows);
    for (int64_t row = 0; row < rows; row += kByteTileRows) {
      multiply_bytes({given.x + strip / strips_ * even_channels_, &windows[row], pairs_,
                      given.weights + strip * strip_bytes(), sums + row},
                     std::min<int64_t>(rows - row, kByteTileRows),
                     std::make_integer_sequence<int, kByteTileRows>());
    }

    const auto [column, width] = columns_of(strip);
    const int64_t columns = shape_.groups * shape_.columns;
    if (result_type_ != DType::kInt32) {
      const float lowest = (result_type_ == DType::kInt8 ? -128.f : 0.f) - float(zero_);
      Requantizing how{.zero = zero_, .lowest = lowest, .highest = lowest + 255};
      std::copy_n(static_cast<const float*>(given.all[2].data) + column, width, how.bias);
      std::copy_n(static_cast<const float*>(given.all[3].data) + column, width, how.gain);
      for (int64_t row = 0; row < rows; ++row) {
        uint8_t bytes[kByteTileColumns];
        requantize(how, sums[row], bytes);
        copy_row(bytes, width, given.result + (first_row + row) * columns + column);
      }
      return;
    }
    auto* result = reinterpret_cast<int32_t*>(given.result);
    for (int64_t i = 0, row = first_row; i < rows; ++i, ++row) {
      if (shape_.result_is_channels_last) {
        copy_row(sums[i], width, result + row * columns + column);
        continue;
      }
      int32_t* to = result + (row / pixels_ * columns + column) * pixels_ + row % pixels_;
      for (int64_t j = 0; j < width; ++j) to[j * pixels_] = sums[i][j];
    }
  }

  // A whole row needs no call.
  template <class T>
  static void copy_row(const T (&row)[kByteTileColumns], int64_t width, void* to) {
    width == kByteTileColumns ? std::memcpy(to, row, sizeof row)
                              : std::memcpy(to, row, width * sizeof(T));
  }

  ByteShape shape_;
  runtime::TensorSpec weight_;
  DType result_type_;
  int32_t zero_;
  int64_t even_channels_, strips_;  // Of one group.
  std::array<int64_t, 3> pitches_{};
  int64_t image_pitch_ = 0, pixels_ = 0;
  std::vector<int64_t> pairs_;
  std::shared_ptr<PackedWeights> cache_;
  std::once_flag packs_;
  std::shared_ptr<dnnl::memory> packed_;  // As [group, strip, pair, column, 2].
};

bool saturates_byte_products() {
  const auto has = [](dnnl::cpu_isa wanted) {
    const auto bits = static_cast<unsigned>(wanted);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
  };
  return has(dnnl::cpu_isa::sse41) && !has(dnnl::cpu_isa::avx512_core_vnni) &&
         !has(dnnl::cpu_isa::avx2_vnni);
}

}  // namespace

runtime::Routine prepare_byte_product(const runtime::Call& call,
                                      std::shared_ptr<PackedWeights> cache) {
  if (call.operands[0].dtype != DType::kUInt8 || !saturates_byte_products()) return {};
  if (call.results[0].span_bytes() == 0) return [](auto...) {};
  ByteShape shape =
      call.op == graph::Op::kMatMul ? byte_matmul_shape(call) : byte_convolution_shape(call);
  // oneDNN's depthwise kernels for images take one product at a time.
  if (shape.groups > 1 && shape.channels == 1 && shape.columns == 1 &&
      call.operands[0].sizes.size() <= 4 && shape.result_is_channels_last)
    return {};
  const auto product = std::make_shared<ByteProduct>(std::move(shape), call, std::move(cache));
  return [product](auto operands, auto results, auto) { product->run(operands, results[0]); };
}

}  // namespace sluice::cpu::onednn
