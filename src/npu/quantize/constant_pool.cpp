#include "npu/quantize/constant_pool.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "cmdq/format/elements.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

constexpr int64_t kRowsAtOnce = 32;
constexpr size_t kLanes = 16;  // Sums kept apart, so that the compiler may use vectors.

// Rounds half to even, for magnitudes under 2^22.
float nearest(float value) {
  constexpr float kShift = 12582912;
  return value + kShift - kShift;
}

// Folds `term(value)` over the values with `combine`, starting from 0.
float fold(std::span<const float> values, auto term, auto combine) {
  float lanes[kLanes] = {};
  size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane)
      lanes[lane] = combine(lanes[lane], term(values[i + lane]));
  }
  for (; i < values.size(); ++i) lanes[0] = combine(lanes[0], term(values[i]));
  float total = 0;
  for (const float lane : lanes) total = combine(total, lane);
  return total;
}

// Scales one channel's weights, and gives what they would have made of the centers.
float make_up_for(const Smoothing& smoothing, std::span<float> weights) {
  double lanes[kLanes] = {};
  for (size_t first = 0; first < weights.size(); first += kLanes) {
    for (size_t i = first; i < std::min(first + kLanes, weights.size()); ++i) {
      lanes[i - first] += weights[i] * smoothing.centers[i];
      weights[i] *= smoothing.factors[i];
    }
  }
  return static_cast<float>(std::accumulate(lanes, lanes + kLanes, 0.));
}

// One output channel's weights are some taps of `channels` inputs each, from input `first` on.
void scale_taps(const Smoothing& smoothing, size_t first, size_t channels,
                std::span<float> weights) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] *= smoothing.factors[first + i % channels];
}

class GroupQuantizer {
 public:
  explicit GroupQuantizer(cmdq::Type type)
      : lowest_(cmdq::lowest(type)),
        highest_(cmdq::highest(type)),
        narrow_(cmdq::bits_of(type) < 8) {}

  // With few levels it pays to give the extreme the odd negative one, and to clip it a little.
  float choose_scale(std::span<const float> values) const {
    const auto larger = [](float a, float b) { return a < b ? b : a; };
    const float high = fold(values, [](float v) { return v; }, larger);
    const float low = fold(values, [](float v) { return -v; }, larger);
    if (std::max(high, low) < 1e-30f) return 1;
    if (!narrow_) return std::max(high, low) / highest_;
    float best = 0, least = std::numeric_limits<float>::infinity();
    for (const float kept : {1.f, 0.92f, 0.84f, 0.7f}) {
      const float scale = kept * (high > low ? high : -low) / lowest_;
      const float error = squared_error(values, scale, 0);
      if (best == 0 || error < least) std::tie(best, least) = std::tie(scale, error);
    }
    return best;
  }

  // A scale and a zero point, where each weight counts by the size of its input.
  std::pair<float, float> choose_range(std::span<const float> values,
                                       const float* importance) const {
    const auto larger = [](float a, float b) { return a < b ? b : a; };
    const float high = fold(values, [](float v) { return v; }, larger);
    const float low = -fold(values, [](float v) { return -v; }, larger);
    std::pair<float, float> best{1, 0};
    if (high - low < 1e-30f) return best;
    float least = std::numeric_limits<float>::infinity();
    for (const float kept : {1.05f, 1.f, 0.95f, 0.9f, 0.84f, 0.76f}) {
      const float scale = kept * (high - low) / (highest_ - lowest_), inverse = 1 / scale;
      const float centered = std::floor((highest_ + lowest_ - (high + low) * inverse) / 2);
      for (const float zero_point : {level(centered), level(centered + 1)}) {
        const auto term = [&](const float& value) {
          const float error = value - (level(value * inverse + zero_point) - zero_point) * scale;
          return error * error * importance[&value - values.data()];
        };
        const float error = fold(values, term, std::plus());
        if (error < least) std::tie(best, least) = std::pair(std::pair(scale, zero_point), error);
      }
    }
    return best;
  }

  float squared_error(std::span<const float> values, float scale, float zero_point) const {
    const auto term = [&, inverse = 1 / scale](float value) {
      const float error = value - (level(value * inverse + zero_point) - zero_point) * scale;
      return error * error;
    };
    return fold(values, term, std::plus());
  }

  void quantize(std::span<float> values, float scale, float zero_point) const {
    const float inverse = 1 / scale;
    for (float& value : values) value = level(value * inverse + zero_point);
  }

 private:
  float level(float steps) const { return nearest(std::min(std::max(steps, lowest_), highest_)); }

  float lowest_, highest_;
  bool narrow_;
};

// The rows of a view of [N, K...], a few at a time.
class RowReader {
 public:
  RowReader(const Tensor& data, const View& view)
      : floats_(data.cast(DType::kFloat32)), offset_(view.offset), stride_(view.strides[0]) {
    View row = view.at(0, 0).coalesced();
    row.offset = 0;
    for (int64_t k = 0; k < row.numel(); ++k) columns_.push_back(row.locate(k));
  }

  int64_t width() const { return std::ssize(columns_); }
  int64_t place(int64_t row, int64_t k) const { return offset_ + row * stride_ + columns_[k]; }

  void read(Range rows, std::vector<float>& block) const {
    const float* values = floats_.values<float>().data();
    block.resize(rows.size() * width());
    // In short runs along K, so that both a matrix and its transpose are read from the cache.
    for (const Range run : split({0, width()}, 32)) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        float* into = &block[(row - rows.begin) * width()];
        for (int64_t k = run.begin; k < run.end; ++k) into[k] = values[place(row, k)];
      }
    }
  }

 private:
  const Tensor floats_;
  int64_t offset_, stride_;
  Ints columns_;
};

// The size of the groups along K that a QDQ model's scales make, if a command can apply them.
std::optional<int64_t> given_group_size(const GivenScales& given, const RowReader& reader,
                                        const WeightRequest& request) {
  const auto is_zero = [](float value) { return value == 0; };
  if (std::ranges::any_of(given.scales, is_zero)) return std::nullopt;
  if (!request.takes_zero_points && !std::ranges::all_of(given.zero_points, is_zero))
    return std::nullopt;
  const auto is_constant_over = [&](int64_t size) {
    for (const int64_t row : {int64_t{0}, request.view.shape[0] - 1}) {
      for (int64_t k = 0; k < reader.width(); ++k) {
        const int64_t first = k - k % size;
        if (given.index_of(reader.place(row, k)) != given.index_of(reader.place(row, first)))
          return false;
      }
    }
    return true;
  };
  if (is_constant_over(reader.width())) return 0;
  const int64_t block = given.block_size, innermost = request.view.shape.back();
  const bool has_groups = request.takes_zero_points && block > 0 &&
                          (innermost == reader.width() || innermost % block == 0);
  return has_groups && is_constant_over(block) ? std::optional(block) : std::nullopt;
}

}  // namespace

std::vector<float> sizes_by_input(const IrTensor& weights, const View& view) {
  const RowReader reader(weights.data, view);
  std::vector<float> sizes(reader.width()), block;
  for (const Range rows : split({0, view.shape[0]}, kRowsAtOnce)) {
    reader.read(rows, block);
    for (size_t first = 0; first < block.size(); first += sizes.size())
      for (size_t k = 0; k < sizes.size(); ++k) sizes[k] += block[first + k] * block[first + k];
  }
  for (float& size : sizes) size = std::sqrt(size / float(view.shape[0]));
  return sizes;
}

int64_t ConstantPool::grow(int64_t bytes) {
  const int64_t address = round_up(size(), alignment_);
  image_.resize(address + bytes);
  return address;
}

int64_t ConstantPool::append(std::span<const std::byte> bytes) {
  const int64_t address = grow(std::ssize(bytes));
  std::ranges::copy(bytes, image_.begin() + address);
  return address;
}

int64_t ConstantPool::add(const Tensor& data, cmdq::Type type) {
  if (plain_.contains(data.data()) && data.numel() > 1) return plain_.at(data.data());
  sources_.push_back(data);
  if (cmdq::is_float(type)) {
    const DType dtype = type == cmdq::Type::kFloat16 ? DType::kFloat16 : DType::kFloat32;
    return plain_[data.data()] = append(data.cast(dtype).bytes());
  }
  std::vector<int32_t> narrowed;
  for (const int64_t value : data.to_vector<int64_t>()) {
    narrowed.push_back(std::clamp(value, cmdq::lowest(type), cmdq::highest(type)));
  }
  return plain_[data.data()] = append(std::as_bytes(std::span(narrowed)));
}

PackedWeights ConstantPool::pack(const IrTensor& weights, const WeightRequest& request,
                                 const InputMoments* moments) {
  const std::pair key(weights.data.data(), request);
  if (!packed_.contains(key)) {
    sources_.push_back(weights.data);
    packed_.emplace(key, pack_anew(weights, request, moments));
  }
  return packed_.at(key);
}

PackedWeights ConstantPool::pack_anew(const IrTensor& weights, const WeightRequest& request,
                                      const InputMoments* moments) {
  const RowReader reader(weights.data, request.view);
  const int64_t n = request.view.shape[0], k = reader.width();
  const std::optional<GivenScales>& given = weights.given_scales;
  PackedWeights packed{request.type, request.group_size};
  if (given) {
    const std::optional<int64_t> size = given_group_size(*given, reader, request);
    packed = {size ? given->type : cmdq::Type::kFloat32, size.value_or(0)};
  }
  const bool quantizes = !cmdq::is_float(packed.type);
  if (!quantizes || packed.group_size >= k) packed.group_size = 0;
  const std::vector<Range> groups = split({0, k}, packed.group_size ? packed.group_size : k);
  packed.groups = std::ssize(groups);
  packed.address = grow(cmdq::bytes_of(packed.type, n * k));

  const GroupQuantizer quantizer(quantizes ? packed.type : cmdq::Type::kInt16);
  std::vector<float> scales(packed.groups * n), zero_points(scales.size()), block, each_scale,
      each_zero_point;
  std::optional<ErrorFeedback> feedback;
  if (!given && cmdq::bits_of(packed.type) < 8 && moments && moments->width() == k)
    feedback.emplace(*moments, request.smoothing.centers, request.smoothing.factors);
  double error = 0, energy = 0;
  for (const Range rows : split({0, n}, kRowsAtOnce)) {
    reader.read(rows, block);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const std::span<float> values = std::span(block).subspan((row - rows.begin) * k, k);
      if (const Smoothing& smoothing = request.smoothing; !smoothing.centers.empty()) {
        packed.offsets.push_back(make_up_for(smoothing, values));
      } else if (smoothing) {
        const int64_t channels = request.view.shape.back();
        const int64_t convolution_groups = std::ssize(smoothing.factors) / channels;
        scale_taps(smoothing, row / (n / convolution_groups) * channels, channels, values);
      }
      for (int64_t group = 0; quantizes && group < packed.groups; ++group) {
        const std::span<float> part = values.subspan(groups[group].begin, groups[group].size());
        const int64_t index = given ? given->index_of(reader.place(row, groups[group].begin)) : 0;
        const auto [scale, zero_point] =
            given      ? std::pair(given->scales[index], given->zero_points[index])
            : feedback ? quantizer.choose_range(part, &feedback->importance()[groups[group].begin])
                       : std::pair(quantizer.choose_scale(part), 0.f);
        energy += fold(part, [](float value) { return value * value; }, std::plus());
        error += quantizer.squared_error(part, scale, zero_point);
        if (feedback) {
          each_scale.insert(each_scale.end(), part.size(), scale);
          each_zero_point.insert(each_zero_point.end(), part.size(), zero_point);
        } else {
          quantizer.quantize(part, scale, zero_point);
        }
        scales[group * n + row] = scale;
        zero_points[group * n + row] = zero_point;
      }
    }
    if (feedback)
      feedback->round(block, std::exchange(each_scale, {}), std::exchange(each_zero_point, {}),
                      cmdq::lowest(packed.type), cmdq::highest(packed.type));
    cmdq::Operand into{.bank = cmdq::kDram, .offset = packed.address, .type = packed.type};
    if (request.channels_last) into.strides = {1, n};
    into = into.advanced(rows.begin * (request.channels_last ? 1 : k));
    cmdq::write_reals(image_.data(), into, {rows.size(), k}, block.data());
  }
  if (!quantizes) return packed;

  if (std::isnan(error))
    fail("the weights '{}' are not all finite, so they have no scale", weights.name);
  packed.relative_error = energy > 0 ? std::sqrt(error / energy) : 0;
  packed.scales = append(std::as_bytes(std::span(scales)));
  if (std::ranges::any_of(zero_points, [](float value) { return value != 0; })) {
    if (feedback) packed.zero_point_type = cmdq::Type::kInt8;
    const Tensor table = Tensor::of({std::ssize(zero_points)}, zero_points);
    packed.zero_points = append(table.cast(feedback ? DType::kInt8 : DType::kFloat32).bytes());
  }
  return packed;
}

}  // namespace sluice::npu
