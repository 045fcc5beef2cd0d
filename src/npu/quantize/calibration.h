#pragma once

#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "npu/ir.h"
#include "npu/quantize/rounding.h"

namespace sluice::npu {

// The format whose integers just cover [low, high] and zero.
Format format_covering(cmdq::Type type, float low, float high);

// Where a range ends: for the least squared error, at the extremes, or with one value in 10,000
// beyond it on each side.
enum class RangeMethod : uint8_t { kMse, kMinMax, kPercentile };
RangeMethod parse_range_method(std::string_view name);

// The values that a tensor has taken. Bins grow with their magnitude, so one pass needs no range.
class Histogram {
 public:
  void add(std::span<const float> values);

  float low() const { return low_; }
  float high() const { return high_; }
  float reach() const { return std::max(high_, -low_); }
  Format best_format(cmdq::Type type, RangeMethod method = RangeMethod::kMse) const;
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
  std::vector<double> channel_sum, channel_squares;
  int64_t rows = 0;
  std::vector<Statistics> heads;  // Of the keys or values of attention.
};

// What a product or convolution reads. Those that read one tensor alike share it.
struct InputStatistics {
  std::vector<float> low, high;  // By channel.
  std::vector<float> some_rows;  // Of a product.
  InputMoments moments;          // If they are asked for.
};

// Evens out the channels of a product's input: x becomes (x - center) / factor, and the weights and
// the bias make up for it. Empty for none.
struct Smoothing {
  std::vector<float> centers, factors;  // Without centers, zero stays zero.
  float low = -1, high = 1;             // Of the result.

  explicit operator bool() const { return !factors.empty(); }
  auto operator<=>(const Smoothing&) const = default;
};

// With no statistics, one that changes nothing. Narrow weights give their root mean square by
// input.
Smoothing smoothing_for(const Statistics* statistics, size_t channels,
                        std::span<const float> weight_sizes = {});

// For one head's keys in a narrow cache. No factor is over 1, and the queries make up for them.
Smoothing evening_for_keys(const Statistics* head, size_t channels);

// For an input that is joined from unlike parts: each channel grows until it all but fills the
// range.
Smoothing equalizing_for(const InputStatistics& input);

// How much of the smoothed range a typical row uses, from 0 to 1.
float share_of_usual_row(const InputStatistics& input, const Smoothing& smoothing);

// What the tensors of a model hold on sample inputs, by the keys of `statistic_keys`.
class Calibration {
 public:
  struct Run {
    std::vector<Tensor> inputs, outputs;
  };

  // Moments take time and memory, and only weights under 8 bits gain from them.
  struct Options {
    RangeMethod method = RangeMethod::kMse;
    bool keeps_moments = false;
  };

  Calibration() = default;
  explicit Calibration(Options options) : options_(options) {}

  void observe(const graph::Graph& graph, std::span<const Tensor> inputs);

  bool empty() const { return statistics_.empty(); }
  const Statistics* find(const std::string& key) const;
  const InputStatistics* input_of(const std::string& key) const;
  RangeMethod method() const { return options_.method; }
  // The first few, to check a compiled model against.
  const std::vector<Run>& runs() const { return runs_; }

 private:
  void observe_input(const Tensor& input, std::span<const graph::Value> users,
                     const graph::Node& node, const std::vector<std::string>& keys);

  Options options_;
  std::vector<Run> runs_;
  std::unordered_map<std::string, std::shared_ptr<InputStatistics>>
      inputs_;  // By the reader's key.
  std::unordered_map<std::string, Statistics> statistics_;
};

}  // namespace sluice::npu
