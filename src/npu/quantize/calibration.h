#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "npu/ir.h"

namespace sluice::npu {

// The format whose integers just cover [low, high] and zero.
Format format_covering(cmdq::Type type, float low, float high);

// The values that a tensor has taken. Bins grow with their magnitude, so one pass needs no range.
class Histogram {
 public:
  void add(std::span<const float> values);

  float low() const { return low_; }
  float high() const { return high_; }
  float reach() const { return std::max(high_, -low_); }
  // The format with the least squared error, which may clip rare large values.
  Format best_format(cmdq::Type type) const;
  // The root-mean-square error of a format, over that of the values.
  double relative_error(const Format& format) const;

 private:
  static constexpr int kDroppedBits = 20;  // A bin is a sign, an exponent and 3 bits of mantissa.
  std::vector<std::pair<float, double>> bins() const;

  std::vector<int64_t> counts_;
  float low_ = 0, high_ = 0;
};

struct Statistics {
  Histogram values;
  std::vector<float> channel_low, channel_high;  // Along the last axis.
  std::vector<double> channel_sum;
  int64_t rows = 0;
  std::vector<Histogram> heads;  // Of the keys or values of attention.
  std::vector<float> input_low,
      input_high;  // Of a product or convolution, by channel of its input.
};

// Evens out the channels of a product's input: x becomes (x - center) / factor, and the weights and
// the bias make up for it. Empty for none.
struct Smoothing {
  std::vector<float> centers, factors;  // Without centers, zero stays zero.
  float low = -1, high = 1;             // Of the result.

  explicit operator bool() const { return !factors.empty(); }
  auto operator<=>(const Smoothing&) const = default;
};

// With no statistics, one that changes nothing.
Smoothing smoothing_for(const Statistics* statistics, size_t channels);

// For an input that is joined from unlike parts: each channel grows until it all but fills the
// range. `reader` are the statistics of the product or convolution.
Smoothing equalizing_for(const Statistics& reader);

// What the tensors of a model hold on sample inputs, by the keys of `statistic_keys`.
class Calibration {
 public:
  struct Run {
    std::vector<Tensor> inputs, outputs;
  };

  void observe(const graph::Graph& graph, std::span<const Tensor> inputs);

  bool empty() const { return statistics_.empty(); }
  const Statistics* find(const std::string& key) const;
  // The first few, to check a compiled model against.
  const std::vector<Run>& runs() const { return runs_; }

 private:
  std::vector<Run> runs_;
  std::unordered_map<std::string, Statistics> statistics_;
};

}  // namespace sluice::npu
