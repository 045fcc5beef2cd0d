#include "onnx/host_ops.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <map>
#include <numbers>
#include <numeric>

#include "support/error.h"

namespace sluice::onnx {
namespace {

using graph::Ints;
using Complex = std::complex<double>;

Tensor int_vector(const Ints& values) { return Tensor::of({std::ssize(values)}, values); }

// A total order, in which NaN is the largest.
template <class T>
bool sorts_below(T a, T b) {
  return a < b || (!std::isnan(static_cast<double>(a)) && std::isnan(static_cast<double>(b)));
}

HostResults host_sizes(const HostArguments& in) {
  return {{}, in.operands[0].to_vector<int64_t>()};
}

HostResults host_nonzero(const HostArguments& in) {
  const std::span<const bool> flags = in.operands[0].values<bool>();
  Ints positions;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i]) positions.push_back(i);
  }
  return {{int_vector(positions)}, {std::ssize(positions)}};
}

HostResults host_top_k(const HostArguments& in) {
  const Tensor& x = in.operands[0];
  const int64_t length = x.shape().back(), k = in.numbers[0];
  const bool largest = in.numbers[1] != 0;
  Ints shape = x.shape();
  shape.back() = k;
  Tensor best(DType::kInt64, shape);
  Ints order(length);
  visit_dtype(x.dtype(), [&]<class T>(T) {
    for (int64_t row = 0; row * k < best.numel(); ++row) {
      const T* values = x.values<T>().data() + row * length;
      const auto beats = [&](int64_t i, int64_t j) {
        if (sorts_below(values[i], values[j])) return !largest;
        return sorts_below(values[j], values[i]) ? largest : i < j;
      };
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.data(), order.data() + k, order.data() + length, beats);
      std::copy_n(order.begin(), k, best.values<int64_t>().begin() + row * k);
    }
  });
  return {{best}};
}

struct Box {
  float low[2], high[2];

  Box(const float* numbers, bool is_centered) {
    for (const int i : {0, 1}) {
      const float a = numbers[i], b = numbers[i + 2];
      low[i] = is_centered ? a - b / 2 : std::min(a, b);
      high[i] = is_centered ? a + b / 2 : std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
};

// Stored by coordinate, so that a box is compared with several of them at once.
class KeptBoxes {
 public:
  int64_t size() const { return size_; }

  void add(const Box& box) {
    if (size_ % kGroup == 0) groups_.emplace_back();
    Group& group = groups_.back();
    const int64_t at = size_++ % kGroup;
    for (const int i : {0, 1}) group.low[i][at] = box.low[i], group.high[i][at] = box.high[i];
    group.area[at] = box.area();
  }

  // Whether its intersection over its union with any of them is more than `overlap`.
  bool hide(const Box& box, float overlap) const {
    if (overlap < 0) return size_ > 0;
    const float area = box.area();
    return std::ranges::any_of(groups_, [&](const Group& group) {
      int hidden = 0;
      for (int at = 0; at < kGroup; ++at) {
        const auto side = [&](int i) {
          const float low = group.low[i][at], high = group.high[i][at];
          return (box.high[i] < high ? box.high[i] : high) - (box.low[i] > low ? box.low[i] : low);
        };
        const float height = side(0), width = side(1), shared = height * width;
        hidden |= int{height > 0} & int{width > 0} &
                  int{shared / (group.area[at] + area - shared) > overlap};
      }
      return hidden != 0;
    });
  }

 private:
  static constexpr int kGroup = 16;
  struct Group {  // Unused places hold empty boxes, which hide nothing.
    float low[2][kGroup], high[2][kGroup], area[kGroup];
  };

  std::vector<Group> groups_;
  int64_t size_ = 0;
};

HostResults host_suppress(const HostArguments& in) {
  const std::span<const float> corners = in.operands[0].values<float>();
  const Tensor& scores = in.operands[1];
  const int64_t most = in.operands[2].values<int64_t>()[0];
  const float overlap = in.operands[3].values<float>()[0];
  const float least = in.operands[4].values<float>()[0];
  const int64_t classes = scores.shape()[1], count = scores.shape()[2];

  Ints selected;
  for (int64_t row = 0; row * count < scores.numel(); ++row) {
    const float* score = scores.values<float>().data() + row * count;
    Ints candidates;
    for (int64_t index = 0; index < count; ++index) {
      if (score[index] > least) candidates.push_back(index);
    }
    std::ranges::stable_sort(candidates, std::greater(), [&](int64_t i) { return score[i]; });
    KeptBoxes kept;
    for (const int64_t index : candidates) {
      if (kept.size() >= most) break;
      const Box box(&corners[(row / classes * count + index) * 4], in.numbers[0] != 0);
      if (kept.hide(box, overlap)) continue;
      kept.add(box);
      selected.insert(selected.end(), {row / classes, row % classes, index});
    }
  }
  const int64_t found = std::ssize(selected) / 3;
  return {{Tensor::of({found, 3}, selected)}, {found}};
}

// The positions of equal rows, ascending, for each distinct row in order.
std::vector<Ints> equal_rows(const Tensor& rows) {
  const int64_t width = rows.shape()[1];
  Ints order(rows.shape()[0]);
  std::iota(order.begin(), order.end(), 0);
  std::vector<Ints> groups;
  visit_dtype(rows.dtype(), [&]<class T>(T) {
    const auto row = [&](int64_t i) { return rows.values<T>().subspan(i * width, width); };
    const auto precedes = [&](int64_t i, int64_t j) {
      return std::ranges::lexicographical_compare(row(i), row(j), sorts_below<T>);
    };
    std::ranges::stable_sort(order, precedes);
    for (const int64_t i : order) {
      if (groups.empty() || precedes(groups.back().front(), i)) groups.emplace_back();
      groups.back().push_back(i);
    }
  });
  return groups;
}

HostResults host_unique(const HostArguments& in) {
  std::vector<Ints> groups = equal_rows(in.operands[0]);
  if (in.numbers[0] == 0) std::ranges::sort(groups);
  Ints firsts, inverse(in.operands[0].shape()[0]), counts;
  for (const Ints& group : groups) {
    for (const int64_t i : group) inverse[i] = std::ssize(firsts);
    firsts.push_back(group.front());
    counts.push_back(std::ssize(group));
  }
  return {{int_vector(firsts), int_vector(inverse), int_vector(counts)}, {std::ssize(groups)}};
}

// By elimination with partial pivoting, which spoils the matrix.
double eliminate(double* matrix, int64_t n) {
  const auto row = [&](int64_t i) { return matrix + i * n; };
  double determinant = 1;
  for (int64_t k = 0; k < n; ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < n; ++i) {
      if (std::abs(row(i)[k]) > std::abs(row(pivot)[k])) pivot = i;
    }
    if (pivot != k) std::swap_ranges(row(k), row(k + 1), row(pivot));
    determinant *= pivot == k ? row(k)[k] : -row(k)[k];
    if (row(k)[k] == 0) break;
    for (int64_t i = k + 1; i < n; ++i) {
      const double factor = row(i)[k] / row(k)[k];
      for (int64_t j = k; j < n; ++j) row(i)[j] -= factor * row(k)[j];
    }
  }
  return determinant;
}

HostResults host_determinant(const HostArguments& in) {
  Tensor matrices = in.operands[0].clone();
  const int64_t n = matrices.shape().back();
  Tensor results(DType::kFloat64, {matrices.shape().begin(), matrices.shape().end() - 2});
  for (int64_t i = 0; i < results.numel(); ++i)
    results.values<double>()[i] = eliminate(matrices.values<double>().data() + i * n * n, n);
  return {{results}};
}

// Of any length. One that is no power of two becomes a convolution, as Bluestein showed.
class FourierTransform {
 public:
  explicit FourierTransform(size_t length)
      : padded_(std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1)) {
    for (size_t i = 0; i < padded_ / 2; ++i)
      roots_.push_back(std::polar(1.0, -2 * std::numbers::pi * i / padded_));
    if (padded_ == length) return;
    filter_.resize(padded_);
    for (size_t i = 0; i < length; ++i) {
      chirp_.push_back(std::polar(1.0, -std::numbers::pi * (i * i % (2 * length)) / length));
      filter_[i] = filter_[(padded_ - i) % padded_] = conj(chirp_[i]);
    }
    radix_two(filter_);
  }

  void operator()(std::span<Complex> x) const {
    if (chirp_.empty()) return radix_two(x);
    std::vector<Complex> work(padded_);
    for (size_t i = 0; i < x.size(); ++i) work[i] = x[i] * chirp_[i];
    radix_two(work);
    for (size_t i = 0; i < padded_; ++i) work[i] = conj(work[i] * filter_[i]);
    radix_two(work);
    for (size_t i = 0; i < x.size(); ++i) x[i] = conj(work[i]) * chirp_[i] / double(padded_);
  }

 private:
  void radix_two(std::span<Complex> x) const {
    for (size_t i = 1, reversed = 0; i < padded_; ++i) {
      size_t bit = padded_ / 2;
      for (; reversed & bit; bit /= 2) reversed ^= bit;
      reversed ^= bit;
      if (i < reversed) std::swap(x[i], x[reversed]);
    }
    for (size_t half = 1; half < padded_; half *= 2) {
      const size_t stride = padded_ / (2 * half);
      for (size_t start = 0; start < padded_; start += 2 * half) {
        for (size_t i = 0; i < half; ++i) {
          const Complex odd = x[start + half + i] * roots_[i * stride];
          x[start + half + i] = x[start + i] - odd;
          x[start + i] += odd;
        }
      }
    }
  }

  size_t padded_;
  std::vector<Complex> roots_, chirp_, filter_;
};

HostResults host_fourier(const HostArguments& in) {
  Tensor signals = in.operands[0].clone();
  if (signals.numel() == 0) return {{signals}};
  const size_t length = signals.shape().end()[-2];
  const FourierTransform transform(length);
  const std::span all(reinterpret_cast<Complex*>(signals.data()), signals.numel() / 2);
  for (size_t start = 0; start < all.size(); start += length) transform(all.subspan(start, length));
  return {{signals}};
}

template <class Distribution>
HostResults host_draw(const HostArguments& in) {
  Tensor drawn(DType::kFloat32, {in.numbers.begin() + 1, in.numbers.end()});
  Distribution distribution;
  for (float& value : drawn.values<float>()) value = distribution(*in.random);
  return {{drawn}};
}

}  // namespace

HostResults run_host_op(std::string_view name, const HostArguments& arguments) {
  static const std::map<std::string_view, HostResults (*)(const HostArguments&)> kOps = {
      {"determinant", host_determinant},
      {"fourier", host_fourier},
      {"nonzero", host_nonzero},
      {"normal", host_draw<std::normal_distribution<float>>},
      {"sizes", host_sizes},
      {"suppress", host_suppress},
      {"top_k", host_top_k},
      {"uniform", host_draw<std::uniform_real_distribution<float>>},
      {"unique", host_unique},
  };
  const auto op = kOps.find(name);
  if (op == kOps.end()) fail<UnsupportedError>("there is no host op '{}'", name);
  return op->second(arguments);
}

}  // namespace sluice::onnx
