// x times weights of four bits, which stay packed in memory. A few rows are bound by reading the
// weights, and use them as they lie. Many rows widen one panel at a time for oneDNN.

#include <algorithm>
#include <atomic>

#include "cpu/onednn/primitive.h"
#include "cpu/threads.h"
#include "support/error.h"

namespace sluice::cpu::onednn {
namespace {

constexpr int64_t kCodesPerWord = 8;
constexpr int64_t kRowsTogether = 4, kMostDirectRows = 16;
constexpr int64_t kPanelColumns = 96;

// A word's codes lie in neighbouring lanes of eight vectors, so x is laid out likewise: as
// [row, code, word]. A ninth plane holds each word's sum, for the zero points.
constexpr int64_t kPlanes = kCodesPerWord + 1;

struct PackedProblem {
  const float* x;
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zeros;  // If null, 8.
  float* y;
  int64_t rows, columns, words, blocks;
};

std::vector<float> planes_of(const float* x, int64_t rows, int64_t words) {
  std::vector<float> planes(rows * kPlanes * words);
  for (int64_t row = 0; row < rows; ++row) {
    float* own = &planes[row * kPlanes * words];
    for (int64_t word = 0; word < words; ++word) {
      for (int64_t code = 0; code < kCodesPerWord; ++code, ++x) {
        own[code * words + word] = *x;
        own[kCodesPerWord * words + word] += *x;
      }
    }
  }
  return planes;
}

// One column of weights, with a scale and a zero point for each word.
class PackedColumn {
 public:
  explicit PackedColumn(const PackedProblem& problem)
      : problem_(problem), scales_(problem.words + kSplat), zeros_(problem.words + kSplat, 8) {}

  [[gnu::always_inline]] void select(int64_t column) {
    codes_ = problem_.codes + column * problem_.words * sizeof(uint32_t);
    spread(problem_.scales + column * problem_.blocks, scales_.data());
    if (problem_.zeros) spread(problem_.zeros + column * problem_.blocks, zeros_.data());
  }

  template <int kRows>
  [[gnu::always_inline]] void multiply(const float* planes, float* y) const {
    const int64_t words = problem_.words;
    const float *scales = scales_.data(), *zeros = zeros_.data();
    float sum0 = 0, sum1 = 0, sum2 = 0, sum3 = 0;
#pragma omp simd reduction(+ : sum0, sum1, sum2, sum3)
    for (int64_t word = 0; word < words; ++word) {
      const uint32_t bits = word_at(word);
      const auto term = [&](int64_t row) __attribute__((always_inline)) {
        const float* x = planes + row * kPlanes * words + word;
        float dot = -zeros[word] * x[kCodesPerWord * words];
#pragma GCC unroll 8
        for (int i = 0; i < kCodesPerWord; ++i) dot += code(bits, i) * x[i * words];
        return dot * scales[word];
      };
      sum0 += term(0);
      if constexpr (kRows > 1) sum1 += term(1);
      if constexpr (kRows > 2) sum2 += term(2);
      if constexpr (kRows > 3) sum3 += term(3);
    }
    const float sums[] = {sum0, sum1, sum2, sum3};
    for (int row = 0; row < kRows; ++row) y[row * problem_.columns] = sums[row];
  }

  // As [code, word].
  [[gnu::always_inline]] void widen(float* weights) const {
    const int64_t words = problem_.words;
    const float *scales = scales_.data(), *zeros = zeros_.data();
    for (int i = 0; i < kCodesPerWord; ++i) {
#pragma omp simd
      for (int64_t word = 0; word < words; ++word)
        weights[i * words + word] = (code(word_at(word), i) - zeros[word]) * scales[word];
    }
  }

 private:
  static constexpr int64_t kSplat = 4;

  [[gnu::always_inline]] static float code(uint32_t bits, int i) {
    return static_cast<float>(static_cast<int32_t>(bits >> 4 * i & 15));
  }

  [[gnu::always_inline]] uint32_t word_at(int64_t word) const {
    using Unaligned [[gnu::aligned(1), gnu::may_alias]] = uint32_t;
    return reinterpret_cast<const Unaligned*>(codes_)[word];
  }

  template <class T>
  [[gnu::always_inline]] void spread(const T* by_block, float* by_word) const {
    const int64_t blocks = problem_.blocks, each = problem_.words / blocks;
    for (int64_t block = 0; block < blocks; ++block) {
      const auto value = static_cast<float>(by_block[block]);
      for (int64_t i = 0; i < each; i += kSplat)
        std::fill_n(by_word + block * each + i, kSplat, value);
    }
  }

  const PackedProblem& problem_;
  const uint8_t* codes_ = nullptr;
  std::vector<float> scales_, zeros_;
};

// `problem.x` is in planes. False if oneDNN fails.
[[gnu::always_inline]] inline bool multiply_columns(const PackedProblem& problem, int64_t begin,
                                                    int64_t end) {
  PackedColumn column(problem);
  const int64_t depth = problem.words * kCodesPerWord, pitch = problem.words * kPlanes;
  if (problem.rows > kMostDirectRows) {
    std::vector<float> panel(kPanelColumns * depth);
    for (; begin < end; begin += kPanelColumns) {
      const int64_t count = std::min(kPanelColumns, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        column.select(begin + i);
        column.widen(&panel[i * depth]);
      }
      if (dnnl_sgemm('N', 'T', problem.rows, count, depth, 1, problem.x, pitch, panel.data(), depth,
                     0, problem.y + begin, problem.columns) != dnnl_success)
        return false;
    }
    return true;
  }
  for (int64_t i = begin; i < end; ++i) {
    column.select(i);
    for (int64_t row = 0; row < problem.rows; row += kRowsTogether) {
      const float* x = problem.x + row * pitch;
      float* y = problem.y + row * problem.columns + i;
      switch (problem.rows - row) {
        case 1: column.multiply<1>(x, y); break;
        case 2: column.multiply<2>(x, y); break;
        case 3: column.multiply<3>(x, y); break;
        default: column.multiply<kRowsTogether>(x, y);
      }
    }
  }
  return true;
}

#ifdef __x86_64__
[[gnu::target("avx512f,avx512bw,avx512vl,fma")]] bool multiply_with_avx512(
    const PackedProblem& problem, int64_t begin, int64_t end) {
  return multiply_columns(problem, begin, end);
}

[[gnu::target("avx2,fma")]] bool multiply_with_avx2(const PackedProblem& problem, int64_t begin,
                                                    int64_t end) {
  return multiply_columns(problem, begin, end);
}
#endif

bool multiply_packed(const PackedProblem& problem, int64_t begin, int64_t end) try {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return multiply_with_avx512(problem, begin, end);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return multiply_with_avx2(problem, begin, end);
#endif
  return multiply_columns(problem, begin, end);
} catch (const std::bad_alloc&) {  // It may not leave the parallel region.
  return false;
}

}  // namespace

runtime::Routine prepare_packed_matmul(const runtime::Call& call) {
  const runtime::Ints& x = call.operands[0].sizes;
  const runtime::Ints& scales = call.operands[2].sizes;
  const PackedProblem sizes{
      .rows = x[0], .columns = scales[0], .words = x[1] / kCodesPerWord, .blocks = scales[1]};
  return [sizes](auto operands, auto results, auto) {
    if (sizes.rows == 0) return;
    const std::vector<float> planes =
        planes_of(static_cast<const float*>(operands[0].data), sizes.rows, sizes.words);
    PackedProblem problem = sizes;
    problem.x = planes.data();
    problem.codes = static_cast<const uint8_t*>(operands[1].data);
    problem.scales = static_cast<const float*>(operands[2].data);
    problem.zeros = operands.size() > 3 ? static_cast<const uint8_t*>(operands[3].data) : nullptr;
    problem.y = static_cast<float*>(results[0].data);
    std::atomic<bool> failed = false;
    const int threads = threads_for(sizes.rows * sizes.columns * sizes.words * kCodesPerWord);
    share_out(sizes.columns, threads, [&](int64_t begin, int64_t end) {
      if (!multiply_packed(problem, begin, end)) failed = true;
    });
    if (failed) fail<Error>("out of memory in a matmul of packed weights");
  };
}

}  // namespace sluice::cpu::onednn
