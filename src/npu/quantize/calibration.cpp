#include "npu/quantize/calibration.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "graph/interpreter.h"
#include "npu/import/decoder.h"
#include "npu/import/nodes.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice::npu {
namespace {

// In a transformer the rare large values are the ones that matter, and samples miss the largest.
constexpr float kHeadroom = 1.5;
constexpr int64_t kFewestRowsForMeans = 16;
constexpr int64_t kMostKeptRuns = 16, kMostKeptElements = 1 << 22;

double squared_error(std::span<const std::pair<float, double>> bins, const Format& format) {
  const double low = (cmdq::lowest(format.type) - format.zero_point) * double{format.scale};
  const double high = (cmdq::highest(format.type) - format.zero_point) * double{format.scale};
  const double rounding = double{format.scale} * format.scale / 12;
  double total = 0;
  for (const auto& [value, count] : bins) {
    const double clipped = value - std::clamp<double>(value, low, high);
    total += count * (clipped * clipped + std::min(rounding, double{value} * value));
  }
  return total;
}

std::pair<float, float> without_tails(std::vector<std::pair<float, double>> bins, float low,
                                      float high) {
  constexpr double kTail = 1e-4;
  constexpr float kHalfBin = 1 + 1.f / 16;
  std::ranges::sort(bins);
  double total = 0, seen = 0;
  for (const auto& [value, count] : bins) total += count;
  float first = low, last = high;
  for (const auto& [value, count] : bins) {
    if (seen <= kTail * total) first = std::max(low, value * kHalfBin);
    if (seen < (1 - kTail) * total) last = std::min(high, value * kHalfBin);
    seen += count;
  }
  return {first, last};
}

// Visits all of `count` places, in an order that keeps to no column of an image or token of a
// batch.
int64_t scattered(int64_t index, int64_t count) {
  int64_t step = std::llround(count / std::numbers::phi);
  while (std::gcd(step, count) != 1) ++step;
  return index * step % count;
}

// Some of a convolution's patches, as rows that run over kernel rows, kernel columns and channels.
std::vector<float> some_patches(const Tensor& image, const graph::Node& conv) {
  constexpr int64_t kMostPatches = 256;
  const Ints &in = image.shape(), out = graph::evaluate(conv.type.shape);
  const graph::Window& w = conv.get<graph::Window>();
  const int64_t pixels = out[0] * out[2] * out[3], count = std::min(pixels, kMostPatches);
  const float* values = image.values<float>().data();
  std::vector<float> rows;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t pixel = scattered(index, pixels), batch = pixel / out[3] / out[2];
    for (int64_t tap = 0; tap < w.kernel[0] * w.kernel[1]; ++tap) {
      const int64_t y = pixel / out[3] % out[2] * w.strides[0] +
                        tap / w.kernel[1] * w.dilations[0] - w.pad_before[0];
      const int64_t x =
          pixel % out[3] * w.strides[1] + tap % w.kernel[1] * w.dilations[1] - w.pad_before[1];
      const bool inside = y >= 0 && y < in[2] && x >= 0 && x < in[3];
      for (int64_t c = 0; c < in[1]; ++c)
        rows.push_back(inside ? values[((batch * in[1] + c) * in[2] + y) * in[3] + x] : 0);
    }
  }
  return rows;
}

void add_channels(std::span<const float> values, size_t channels, Statistics& statistics) {
  statistics.channel_low.resize(channels, INFINITY);
  statistics.channel_high.resize(channels, -INFINITY);
  statistics.channel_sum.resize(channels);
  statistics.channel_squares.resize(channels);
  statistics.rows += static_cast<int64_t>(values.size() / channels);
  for (size_t row = 0; row < values.size(); row += channels) {
    for (size_t i = 0; i < channels; ++i) {
      statistics.channel_sum[i] += values[row + i];
      statistics.channel_squares[i] += double{values[row + i]} * values[row + i];
      statistics.channel_low[i] = std::min(statistics.channel_low[i], values[row + i]);
      statistics.channel_high[i] = std::max(statistics.channel_high[i], values[row + i]);
    }
  }
}

void add_input_channels(const Tensor& input, int axis, InputStatistics& reader) {
  const Tensor floats = input.cast(DType::kFloat32);
  const int64_t channels = input.shape()[axis];
  const int64_t inner = product(std::span(input.shape()).subspan(axis + 1));
  reader.low.resize(channels);
  reader.high.resize(channels);
  for (const float *at = floats.values<float>().data(), *end = at + input.numel(); at != end;) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      float low = reader.low[channel], high = reader.high[channel];
      for (const float* stop = at + inner; at != stop; ++at) {
        low = std::min(low, *at);
        high = std::max(high, *at);
      }
      reader.low[channel] = low;
      reader.high[channel] = high;
    }
  }
}

// As a decoder picks its last token. Any other row might have been the one, so all count as
// samples.
bool picks_rows(const graph::Node& node, const std::vector<std::string>& keys) {
  return node.op == graph::Op::kTake && node.type.shape.size() == 3 &&
         node.get<graph::Axis>().axis == 1 && node.operands[0].rank() == 3 &&
         node.operands[1]->op == graph::Op::kInput && !keys[node.operands[0]->id].empty() &&
         node.operands[1]->name == kLastIndexPort;
}

// From [B, H, L, E] to [B, L, H, E], as the NPU stores what attention gives.
std::vector<float> heads_side_by_side(std::span<const float> values, const Ints& shape) {
  const View stored = View::dense(shape).permuted(std::array{0, 2, 1, 3});
  std::vector<float> rows(values.size());
  for (int64_t at = 0; at < std::ssize(rows); at += shape[3]) {
    std::copy_n(&values[stored.locate(at)], shape[3], &rows[at]);
  }
  return rows;
}

void add_heads(std::span<const float> values, const Ints& shape, Statistics& statistics) {
  statistics.heads.resize(shape[1]);
  const int64_t size = shape[2] * shape[3];
  for (int64_t head = 0; head < shape[0] * shape[1]; ++head) {
    Statistics& own = statistics.heads[head % shape[1]];
    own.values.add(values.subspan(head * size, size));
    add_channels(values.subspan(head * size, size), shape[3], own);
  }
}

float median_of(std::vector<float> values) {
  std::ranges::nth_element(values, values.begin() + std::ssize(values) / 2);
  return values[values.size() / 2];
}

// A few inputs with large weights set the scale of every group that they are in. If there are such,
// each channel's weights and activations get the same size, which makes the error least.
std::vector<float> balancing_slopes(const Statistics& statistics, std::span<const float> means,
                                    std::span<const float> weight_sizes) {
  constexpr float kUneven = 4, kSteepest = 16;
  if (weight_sizes.size() != means.size() ||
      !(std::ranges::max(weight_sizes) >
        kUneven * median_of({weight_sizes.begin(), weight_sizes.end()})))
    return {};
  std::vector<float> slopes(means.size());
  for (size_t i = 0; i < slopes.size(); ++i) {
    const double variance = statistics.channel_squares[i] / statistics.rows - means[i] * means[i];
    slopes[i] = float(std::sqrt((weight_sizes[i] + 1e-20) / std::sqrt(std::max(variance, 1e-40))));
  }
  const float usual = median_of(slopes);
  for (float& slope : slopes) slope = std::clamp(slope / usual, 1 / kSteepest, kSteepest);
  return slopes;
}

}  // namespace

Format format_covering(cmdq::Type type, float low, float high) {
  const double first = std::min(low, 0.f), last = std::max(high, 0.f);
  const double steps = cmdq::highest(type) - cmdq::lowest(type);
  const double scale = last - first > 1e-30 ? (last - first) / steps : 1;
  return {type, static_cast<float>(scale),
          static_cast<int32_t>(cmdq::lowest(type) - std::lround(first / scale))};
}

// Only the channels that stand out shrink, by the square root of how far they do: that leaves half
// of the unevenness to the activations and hands half to the weights. Taking out the mean keeps it
// from magnifying the weights' rounding errors.
Smoothing smoothing_for(const Statistics* statistics, size_t channels,
                        std::span<const float> weight_sizes) {
  Smoothing smoothing{std::vector<float>(channels, 0), std::vector<float>(channels, 1)};
  if (!statistics) return smoothing;
  const Format plain = statistics->values.best_format(cmdq::Type::kInt16);
  smoothing.low = (cmdq::lowest(plain.type) - plain.zero_point) * plain.scale;
  smoothing.high = (cmdq::highest(plain.type) - plain.zero_point) * plain.scale;
  if (statistics->channel_sum.size() != channels ||
      !std::isfinite(statistics->values.high() - statistics->values.low())) {
    return smoothing;
  }

  std::vector<float> means, reaches;
  for (size_t i = 0; i < channels; ++i) {
    const double mean = statistics->channel_sum[i] / statistics->rows;
    means.push_back(statistics->rows >= kFewestRowsForMeans && std::isfinite(mean) ? mean : 0);
    reaches.push_back(std::max(
        {statistics->channel_high[i] - means[i], means[i] - statistics->channel_low[i], 1e-20f}));
  }
  std::vector<float> sorted = reaches;
  std::ranges::sort(sorted);
  const float usual = std::max(sorted[channels * 9 / 10], sorted.back() / 4096);

  std::vector<float> slopes = balancing_slopes(*statistics, means, weight_sizes);
  for (size_t i = slopes.size(); i < channels; ++i)
    slopes.push_back(std::sqrt(usual / std::max(reaches[i], usual)));

  smoothing.low = smoothing.high = 0;
  for (size_t i = 0; i < channels; ++i) {
    // The VE applies these two as float16, so the weights make up for the rounded numbers.
    const float slope = Half(slopes[i]);
    const float shift = Half(std::clamp(means[i] * slope, -6e4f, 6e4f));
    smoothing.factors[i] = 1 / slope;
    smoothing.centers[i] = shift / slope;
    smoothing.low =
        std::min(smoothing.low, kHeadroom * (statistics->channel_low[i] * slope - shift));
    smoothing.high =
        std::max(smoothing.high, kHeadroom * (statistics->channel_high[i] * slope - shift));
  }
  return smoothing;
}

Smoothing equalizing_for(const InputStatistics& input) {
  constexpr float kSteepestSlope = 32768;  // The VE applies it as float16.
  const float whole = std::max(std::ranges::max(input.high), -std::ranges::min(input.low));
  if (!std::isfinite(whole)) return {};
  Smoothing smoothing{.low = 0, .high = 0};
  for (size_t i = 0; i < input.low.size(); ++i) {
    const float reach = kHeadroom * std::max(input.high[i], -input.low[i]);
    const float slope = Half(reach > 0 ? std::clamp(whole / reach, 1.f, kSteepestSlope) : 1.f);
    smoothing.factors.push_back(1 / slope);
    smoothing.low = std::min(smoothing.low, kHeadroom * input.low[i] * slope);
    smoothing.high = std::max(smoothing.high, kHeadroom * input.high[i] * slope);
  }
  return smoothing;
}

// Only by the root of their sizes, and not centred: later positions rotate channels into each
// other.
Smoothing evening_for_keys(const Statistics* head, size_t channels) {
  constexpr float kLeastFactor = 1. / 16;
  Smoothing smoothing{.factors = std::vector<float>(channels, 1)};
  if (!head || !std::isnormal(head->values.reach())) return smoothing;
  const double largest = std::ranges::max(head->channel_squares);
  smoothing.high = 0;
  for (size_t i = 0; i < channels; ++i) {
    smoothing.factors[i] =
        Half(std::max<float>(std::pow(head->channel_squares[i] / largest, 0.25), kLeastFactor));
    const float reach = std::max(head->channel_high[i], -head->channel_low[i]);
    smoothing.high = std::max(smoothing.high, kHeadroom * reach / smoothing.factors[i]);
  }
  smoothing.low = -smoothing.high;
  return smoothing;
}

float share_of_usual_row(const InputStatistics& input, const Smoothing& smoothing) {
  const size_t channels = smoothing.centers.size();
  if (channels != input.low.size() || input.some_rows.empty()) return 1;
  std::vector<float> peaks(input.some_rows.size() / channels);
  for (size_t at = 0; at < input.some_rows.size(); ++at) {
    const float x =
        (input.some_rows[at] - smoothing.centers[at % channels]) / smoothing.factors[at % channels];
    peaks[at / channels] = std::max(peaks[at / channels], std::abs(x));
  }
  return smoothing.high > smoothing.low ? 2 * median_of(peaks) / (smoothing.high - smoothing.low)
                                        : 1;
}

RangeMethod parse_range_method(std::string_view name) {
  constexpr std::string_view kNames[] = {"mse", "minmax", "percentile"};
  const auto found = std::ranges::find(kNames, lowercase(name));
  if (found == std::end(kNames))
    fail("the calibration method is mse, minmax or percentile, not '{}'", name);
  return RangeMethod(found - kNames);
}

void Histogram::add(std::span<const float> values) {
  counts_.resize(size_t{1} << (32 - kDroppedBits));
  for (const float value : values) {
    ++counts_[std::bit_cast<uint32_t>(value) >> kDroppedBits];
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }
}

// The middle and the count of each bin of finite values that is not empty.
std::vector<std::pair<float, double>> Histogram::bins() const {
  std::vector<std::pair<float, double>> filled;
  for (uint32_t bin = 0; bin < counts_.size(); ++bin) {
    const auto middle = std::bit_cast<float>(bin << kDroppedBits | 1U << (kDroppedBits - 1));
    if (counts_[bin] > 0 && std::isfinite(middle)) {
      filled.emplace_back(std::clamp(middle, low_, high_), counts_[bin]);
    }
  }
  return filled;
}

Format Histogram::best_format(cmdq::Type type, RangeMethod method) const {
  const auto filled = bins();
  float low = low_, high = high_;
  for (float* bound : {&low, &high}) {
    if (std::isfinite(*bound)) continue;
    *bound = 0;
    for (const auto& bin : filled)
      *bound = bound == &low ? std::min(low, bin.first) : std::max(high, bin.first);
  }
  if (method == RangeMethod::kPercentile) std::tie(low, high) = without_tails(filled, low, high);
  if (method != RangeMethod::kMse) return format_covering(type, low, high);
  double least = squared_error(filled, format_covering(type, low, high));
  for (float* bound : {&high, &low}) {
    float best = *bound;
    for (int step = 0; step < 32; ++step) {
      *bound *= 0.92f;
      const double error = squared_error(filled, format_covering(type, low, high));
      if (error < least) std::tie(best, least) = std::tuple(*bound, error);
    }
    *bound = best;
  }
  return format_covering(type, low, high);
}

double Histogram::relative_error(const Format& format) const {
  const auto filled = bins();
  double energy = 0;
  for (const auto& [value, count] : filled) energy += count * value * value;
  return energy > 0 ? std::sqrt(squared_error(filled, format) / energy) : 0;
}

void Calibration::observe(const graph::Graph& graph, std::span<const Tensor> inputs) {
  const std::vector<std::string> keys = statistic_keys(graph);
  std::vector<bool> has_heads(keys.size());
  for (const graph::Value node : graph.nodes()) {
    if (node->op != graph::Op::kAttention) continue;
    has_heads[node->operands[1]->id] = has_heads[node->operands[2]->id] = true;
  }
  const std::vector<std::vector<graph::Value>> users = graph::find_users(graph);
  const auto record = [&](const graph::Node& node, const Tensor& result) {
    const std::string& key = keys[node.id];
    if (!key.empty() && result.numel() > 0 && !picks_rows(node, keys)) {
      observe_input(result, users[node.id], node, keys);
      for (const graph::Value user : users[node.id])
        if (picks_rows(*user, keys) && user->operands[0]->id == node.id)
          observe_input(result, users[user->id], *user, keys);
    }
    const bool borrowed = !node.operands.empty() && key == keys[node.operands[0]->id];
    if (key.empty() || borrowed || result.numel() == 0) return;
    const Tensor floats = result.cast(DType::kFloat32);
    const std::span<const float> values = floats.values<float>();
    Statistics& statistics = statistics_[key];
    statistics.values.add(values);
    if (node.op == graph::Op::kAttention) {
      add_channels(heads_side_by_side(values, result.shape()),
                   result.shape()[1] * result.shape()[3], statistics);
    } else if (result.rank() > 0) {
      add_channels(values, result.shape().back(), statistics);
    }
    if (has_heads[node.id]) add_heads(values, result.shape(), statistics);
  };
  Run run{{inputs.begin(), inputs.end()}, graph::interpret(graph, inputs, record)};
  int64_t elements = 0;
  for (const Tensor& output : run.outputs) elements += output.numel();
  if (std::ssize(runs_) < kMostKeptRuns && std::ssize(runs_) * elements < kMostKeptElements)
    runs_.push_back(std::move(run));
}

void Calibration::observe_input(const Tensor& input, std::span<const graph::Value> users,
                                const graph::Node& node, const std::vector<std::string>& keys) {
  constexpr int64_t kRowsOfEachRun = 32, kMostRows = 64;
  std::shared_ptr<InputStatistics> of_products;
  for (const graph::Value user : users) {
    const bool convolves = user->op == graph::Op::kConv;
    if ((!convolves && user->op != graph::Op::kMatMul) || user->operands[0]->id != node.id)
      continue;
    std::shared_ptr<InputStatistics>& seen = inputs_[keys[user->id]];
    if (!convolves && of_products) {
      seen = of_products;
      continue;
    }
    if (!seen) seen = std::make_shared<InputStatistics>();
    const Tensor floats = input.cast(DType::kFloat32);
    add_input_channels(floats, convolves ? 1 : input.rank() - 1, *seen);
    if (convolves) {
      if (options_.keeps_moments && user->get<graph::Window>().groups == 1) {
        const Ints weights = graph::evaluate(user->operands[1].shape());
        seen->moments.add(some_patches(floats, *user), product(weights) / weights[0]);
      }
      continue;
    }
    of_products = seen;
    const std::span<const float> values = floats.values<float>();
    const int64_t width = input.shape().back(), rows = input.numel() / width;
    for (int64_t i = 0;
         i < std::min(rows, kRowsOfEachRun) && std::ssize(seen->some_rows) < kMostRows * width;
         ++i) {
      const std::span<const float> row = values.subspan(scattered(i, rows) * width, width);
      seen->some_rows.insert(seen->some_rows.end(), row.begin(), row.end());
    }
    if (options_.keeps_moments) seen->moments.add(values, width);
  }
}

const InputStatistics* Calibration::input_of(const std::string& key) const {
  const auto found = inputs_.find(key);
  return found == inputs_.end() ? nullptr : found->second.get();
}

const Statistics* Calibration::find(const std::string& key) const {
  const auto found = statistics_.find(key);
  return found == statistics_.end() ? nullptr : &found->second;
}

}  // namespace sluice::npu
