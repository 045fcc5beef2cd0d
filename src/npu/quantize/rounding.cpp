#include "npu/quantize/rounding.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cmdq/format/vectorize.h"
#include "support/rounding.h"

namespace sluice::npu {
namespace {

constexpr int64_t kLargestBlock = 768;
// Samples are few, and must not rule. This much of the mean square input is added to each, and this
// much of its own where there are as many samples as inputs.
constexpr double kDamping = 0.02, kOwnDamping = 0.35;

SLUICE_VECTORIZED
void add_multiple(float* __restrict to, const float* __restrict from, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

// Turns the lower triangle of H into U of H = U D U', where U is upper and has a unit diagonal.
// Gives U without that diagonal.
std::vector<float> factored(std::vector<double> h, int64_t size) {
  std::vector<float> upper(size * size);
  for (int64_t j = size - 1; j > 0; --j) {
    const double* pivot_row = &h[j * size];
    if (!(pivot_row[j] > 0)) continue;
    for (int64_t i = 0; i < j; ++i) {
      const double share = pivot_row[i] / pivot_row[j];
      upper[i * size + j] = static_cast<float>(share);
      double* __restrict row = &h[i * size];
      for (int64_t k = 0; k <= i; ++k) row[k] -= share * pivot_row[k];
    }
  }
  return upper;
}

}  // namespace

std::vector<Range> InputMoments::blocks() const {
  return split({0, width()}, ceil_div(width(), ceil_div(width(), kLargestBlock)));
}

void InputMoments::add(std::span<const float> rows, int64_t width) {
  sums_.resize(width);
  const int64_t count = std::ssize(rows) / width;
  count_ += count;
  for (int64_t at = 0; at < count * width; at += width)
    for (int64_t i = 0; i < width; ++i) sums_[i] += rows[at + i];
  const std::vector<Range> all = blocks();
  products_.resize(all.size());
  for (size_t index = 0; index < all.size(); ++index) {
    const int64_t size = all[index].size();
    products_[index].resize(size * size);
    for (const Range some : split({0, count}, 64)) {  // They stay in the cache.
      for (int64_t i = 0; i < size; ++i) {
        for (int64_t row = some.begin; row < some.end; ++row) {
          const float* x = &rows[row * width + all[index].begin + i];
          if (*x != 0) add_multiple(&products_[index][i * size + i], x, *x, size - i);
        }
      }
    }
  }
}

ErrorFeedback::ErrorFeedback(const InputMoments& moments, std::span<const float> centers,
                             std::span<const float> factors)
    : importance_(moments.width()) {
  const std::vector<Range> ranges = moments.blocks();
  for (size_t index = 0; index < ranges.size(); ++index) {
    const int64_t first = ranges[index].begin, size = ranges[index].size();
    const auto moment = [&](int64_t i, int64_t j) {
      double sum =
          moments.products_[index][(std::min(i, j) - first) * size + std::max(i, j) - first];
      if (!centers.empty()) {
        sum += double{centers[i]} * centers[j] * moments.count_ - centers[i] * moments.sums_[j] -
               centers[j] * moments.sums_[i];
      }
      if (!factors.empty())
        sum /= double{factors[i % factors.size()]} * factors[j % factors.size()];
      return std::isfinite(sum) ? sum / moments.count_ : 0;
    };
    Block& block = blocks_.emplace_back(Block{Ints(size)});
    std::iota(block.order.begin(), block.order.end(), first);
    double mean = 0;
    for (const int64_t i : block.order)
      mean += (importance_[i] = std::max<float>(moment(i, i), 0)) / size;
    const double own = std::min(1., kOwnDamping * size / moments.count_);
    for (const int64_t i : block.order)
      importance_[i] += static_cast<float>(kDamping * mean + own * importance_[i]);
    std::ranges::stable_sort(block.order, std::greater(),
                             [&](int64_t i) { return importance_[i]; });

    std::vector<double> h(size * size);
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t j = 0; j < i; ++j) h[i * size + j] = moment(block.order[i], block.order[j]);
      h[i * size + i] = importance_[block.order[i]];
    }
    block.spill = factored(std::move(h), size);
  }
}

void ErrorFeedback::round(std::span<float> weights, std::span<const float> scales,
                          std::span<const float> zero_points, float lowest, float highest) const {
  const int64_t width = std::ssize(importance_), rows = std::ssize(weights) / width;
  for (const auto& [order, spill] : blocks_) {
    const int64_t size = std::ssize(order);
    std::vector<float> owed(rows * size);
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t row = 0; row < rows; ++row) {
        float& weight = weights[row * width + order[i]];
        const float scale = scales[row * width + order[i]];
        const float zero_point = zero_points[row * width + order[i]];
        const float level = std::nearbyint(
            std::clamp((weight + owed[row * size + i]) / scale + zero_point, lowest, highest));
        add_multiple(owed.data() + row * size + i + 1, spill.data() + i * size + i + 1,
                     weight - (level - zero_point) * scale, size - i - 1);
        weight = level;
      }
    }
  }
}

}  // namespace sluice::npu
