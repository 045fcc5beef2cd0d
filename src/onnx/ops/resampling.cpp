// Resize works one axis at a time: each output is a weighted sum of a few taps along that axis.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kMaxResizeTaps = int64_t{1} << 24;  // Of one axis, in all.
constexpr int64_t kMostSpelledTaps = 4;

struct Stretch {
  int axis;
  int64_t from, to;
  double scale;  // Near to / from, but it is what the coordinates follow.
  double crop_start = 0, crop_end = 1;
};

std::string_view coordinate_mode(const Call& call) {
  if (call.opset() < 11) return "asymmetric";
  return call.choice("coordinate_transformation_mode",
                     {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                      "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
}

// Where output `i` lies in the input.
double source_coordinate(std::string_view mode, const Stretch& s, double i) {
  const double exact_length = s.scale * s.from;
  const double last = s.from - 1;
  const double centred = (i + 0.5) / s.scale - 0.5;
  if (mode == "asymmetric") return i / s.scale;
  if (mode == "tf_half_pixel_for_nn") return centred + 0.5;
  if (mode == "pytorch_half_pixel") return s.to > 1 ? centred : 0;
  if (mode == "half_pixel_symmetric") return centred + s.from / 2.0 * (1 - s.to / exact_length);
  if (mode == "align_corners") return s.to > 1 ? i * last / (s.to - 1) : 0;
  if (mode == "half_pixel") return centred;
  if (s.to == 1) return (s.crop_start + s.crop_end) / 2 * last;
  return s.crop_start * last + i * (s.crop_end - s.crop_start) * last / (s.to - 1);
}

std::string_view nearest_mode(const Call& call) {
  if (call.opset() < 11) return "floor";
  return call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
}

double nearest_source(const Call& call, const Stretch& stretch, double at) {
  if (call.opset() < 11) return stretch.scale < 1 ? std::ceil(at) : std::floor(at);
  const auto mode = nearest_mode(call);
  if (mode == "floor") return std::floor(at);
  if (mode == "ceil") return std::ceil(at);
  return mode == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
}

int64_t clamped_source(const Stretch& stretch, double at) {
  return at > 0 ? std::min<double>(at, stretch.from - 1) : 0;
}

// Keys' cubic convolution kernel.
double cubic_weight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * a : 0;
}

Value interpolate(const Call& call, Value x, const Stretch& stretch,
                  std::span<const double> sources, bool is_cubic) {
  const double sharpness = call.flag("antialias") ? std::min(stretch.scale, 1.0) : 1;
  const double reach = std::ceil((is_cubic ? 2 : 1) / sharpness);
  if (2 * reach * stretch.to > kMaxResizeTaps) fail("it needs over {} taps", kMaxResizeTaps);
  const auto taps = static_cast<int64_t>(2 * reach);
  const double a = call.real("cubic_coeff_a", -0.75);
  const bool excludes_outside = call.flag("exclude_outside");

  Ints indices;
  std::vector<double> weights;
  for (const double source : sources) {
    double total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double at = std::floor(source) - reach + 1 + tap;
      const double distance = std::abs(at - source) * sharpness;
      const double weight = is_cubic ? cubic_weight(distance, a) : std::max(1 - distance, 0.0);
      indices.push_back(clamped_source(stretch, at));
      weights.push_back(excludes_outside && at != indices.back() ? 0 : weight);
      total += weights.back();
    }
    for (double& weight : std::span(weights).last(taps)) weight /= total;
  }

  if (taps <= kMostSpelledTaps) {  // Each then has the layout of the result.
    Value y;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const auto column = [&](const auto& table) {
        std::decay_t<decltype(table)> values;
        for (int64_t i = 0; i < stretch.to; ++i) values.push_back(table[i * taps + tap]);
        return Tensor::of({stretch.to}, values);
      };
      const Value part = take(x, constant(call.graph(), column(indices)), stretch.axis);
      const Value factors = constant(call.graph(), column(weights).cast(x.dtype()));
      const Value term = part * broadcast_along(factors, part.shape(), stretch.axis);
      y = y ? y + term : term;
    }
    return y;
  }
  const Value picked =
      take(x, constant(call.graph(), Tensor::of({stretch.to, taps}, indices)), stretch.axis);
  Ints shape(picked.rank() - stretch.axis, 1);
  shape[0] = stretch.to;
  shape[1] = taps;
  const Value factors = constant(call.graph(), Tensor::of(shape, weights).cast(x.dtype()));
  return sum(picked * factors, {stretch.axis + 1}, false);
}

std::vector<double> source_coordinates(const Call& call, const Stretch& stretch) {
  const auto mode = coordinate_mode(call);
  std::vector<double> sources(stretch.to);
  for (int64_t i = 0; i < stretch.to; ++i) sources[i] = source_coordinate(mode, stretch, i);
  return sources;
}

Value resample(const Call& call, Value x, const Stretch& stretch, std::string_view mode) {
  const std::vector<double> sources = source_coordinates(call, stretch);
  if (mode != "nearest") return interpolate(call, x, stretch, sources, mode == "cubic");
  Ints indices;
  for (const double at : sources)
    indices.push_back(clamped_source(stretch, nearest_source(call, stretch, at)));
  return take(x, constant(call.graph(), Tensor::of({stretch.to}, indices)), stretch.axis);
}

// A crop may reach outside the input.
Value extrapolate(const Call& call, Value y, const Stretch& stretch) {
  std::vector<uint8_t> inside;
  for (const double at : source_coordinates(call, stretch))
    inside.push_back(at >= 0 && at <= stretch.from - 1);
  const Value mask = constant(call.graph(), Tensor::of({stretch.to}, inside).cast(DType::kBool));
  return where(broadcast_along(mask, y.shape(), stretch.axis), y,
               full_like(y, call.real("extrapolation_value", 0)));
}

int64_t stretched_length(double length) {
  if (!(length >= 0 && length <= kMaxResizeTaps)) fail("it can't resize an axis to {}", length);
  return static_cast<int64_t>(length);
}

void keep_aspect_ratio(const Call& call, std::vector<Stretch>& stretches) {
  const auto policy =
      call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy == "stretch" || stretches.empty()) return;
  const auto [least, most] = std::ranges::minmax(stretches, {}, &Stretch::scale);
  for (Stretch& stretch : stretches) {
    stretch.scale = policy == "not_larger" ? least.scale : most.scale;
    stretch.to = stretched_length(stretch.scale * stretch.from + 0.5);
  }
}

// floor(from * scale) in float32, where that is a simple function of a symbol.
std::optional<Size> scaled_length(const Call& call, const Size& from, double scale) {
  constexpr int64_t kDenominator = 1 << 10, kExactBelow = 1 << 23;
  if (!(scale > 0 && scale < kExactBelow)) return {};
  if (const double numerator = scale * kDenominator; numerator == std::floor(numerator))
    return floor_div(from * static_cast<int64_t>(numerator), kDenominator);
  const double divisor = std::round(1 / scale);
  const bool divides = divisor < kExactBelow && float(scale) == float(1 / divisor) &&
                       scale * divisor >= 1 - 0x1p-25 && call.known().less(from, kExactBelow);
  return divides ? std::optional(floor_div(from, static_cast<int64_t>(divisor))) : std::nullopt;
}

// Along an axis whose lengths are symbols, the taps are computed rather than listed.
Value resample_open_axis(const Call& call, Value x, int axis, const Size& to,
                         std::optional<double> given_scale, std::string_view mode) {
  const std::string_view coordinates = coordinate_mode(call);
  if (mode == "cubic" || call.flag("antialias") || call.has("keep_aspect_ratio_policy") ||
      coordinates.starts_with("tf_") || coordinates == "half_pixel_symmetric" ||
      (call.opset() < 11 && given_scale < 1))
    fail("with these attributes it needs fixed sizes");
  const Size from = x.size(axis);
  if (call.known().less(from, 1)) fail("it can't resize the empty {}", x.type());
  const Value i = cast(iota(call.graph(), {to}, 0), DType::kFloat64);
  const Value scale = given_scale ? full_like(i, *given_scale) : full_like(i, to) / from;
  Value at = coordinates == "asymmetric" ? i / scale : (i + 0.5) / scale - 0.5;
  if (coordinates == "align_corners") at = i * (from - 1) / max(to - 1, 1);
  if (coordinates == "pytorch_half_pixel") at = at * minimum(full_like(i, to - 1), 1);
  const auto tap = [&](Value position) {
    return take(x, minimum(maximum(as_index(position), 0), from - 1), axis);
  };

  const Value below = map(Op::kFloor, at);
  if (mode != "nearest") {
    const Value first = tap(below);
    const Value weight = broadcast_along(cast(at - below, x.dtype()), first.shape(), axis);
    return first * (1 - weight) + tap(below + 1) * weight;
  }
  const std::string_view rounding = nearest_mode(call);
  if (rounding == "floor") return tap(below);
  if (rounding == "round_prefer_ceil") return tap(map(Op::kFloor, at + 0.5));
  return tap(map(Op::kCeil, rounding == "ceil" ? at : at - 0.5));
}

// Resamples the open axes of y at once, and gives what remains to be done.
std::vector<Stretch> plan_stretches(const Call& call, Value& y, std::string_view mode) {
  const Value x = call[0];
  std::vector<int> axes = normalize_axes(to_shape(call.integers("axes")), x.rank());
  if (axes.empty()) axes = axis_range(0, x.rank());
  const bool by_size = call.optional(3) && product(call[3].shape()) != 0;
  const Shape sizes = by_size ? call.sizes(3) : Shape();
  std::vector<double> scales = call.reals("scales");
  if (!by_size && scales.empty()) scales = call.doubles(call.opset() < 11 ? 1 : 2);
  const bool crops = coordinate_mode(call) == "tf_crop_and_resize";
  const std::vector<double> roi = crops ? call.doubles(1) : std::vector<double>();
  if ((by_size ? sizes.size() : scales.size()) != axes.size())
    fail("it needs {} scales or sizes", axes.size());
  if (!roi.empty() && roi.size() != 2 * axes.size()) fail("its roi has the wrong length");

  std::vector<Stretch> stretches;
  for (size_t i = 0; i < axes.size(); ++i) {
    const bool stays = by_size ? sizes[i] == x.size(axes[i]) : scales[i] == 1;
    if (stays && !crops && !call.has("keep_aspect_ratio_policy")) continue;
    if (!x.size(axes[i]).is_constant() || (by_size && !sizes[i].is_constant())) {
      const auto to = by_size ? sizes[i] : scaled_length(call, x.size(axes[i]), scales[i]);
      if (!to) fail("a scale of {} needs a fixed size", scales[i]);
      const auto scale = by_size ? std::nullopt : std::optional(scales[i]);
      y = resample_open_axis(call, y, axes[i], *to, scale, mode);
      continue;
    }
    const int64_t from = x.size(axes[i]).value();
    if (from == 0) fail("it can't resize the empty {}", x.type());
    const int64_t to = stretched_length(by_size ? sizes[i].value() : float(from * scales[i]));
    stretches.push_back({axes[i], from, to, by_size ? double(to) / from : scales[i],
                         roi.empty() ? 0 : roi[i], roi.empty() ? 1 : roi[axes.size() + i]});
  }
  if (by_size) keep_aspect_ratio(call, stretches);
  return stretches;
}

Value convert_resize(Call& call) {
  const auto mode = call.choice("mode", {"nearest", "linear", "bilinear", "cubic"});
  const DType dtype = call[0].dtype();
  const bool rounds = mode != "nearest" && !is_floating(dtype);
  Value y = rounds ? cast(call[0], DType::kFloat32) : mode == "nearest" ? call[0] : widen(call[0]);
  const std::vector<Stretch> stretches = plan_stretches(call, y, mode);
  for (const Stretch& stretch : stretches) {
    y = stretch.to ? resample(call, y, stretch, mode) : slice(y, stretch.axis, 0, 0);
  }
  if (coordinate_mode(call) == "tf_crop_and_resize") {
    for (const Stretch& stretch : stretches) y = extrapolate(call, y, stretch);
  }
  return rounds ? round_into(y, dtype) : cast(y, dtype);
}

}  // namespace

OpFamily resampling_ops() {
  return {"Resampling",
          {
              {"GridSample", convert_grid_sample, "Up to three spatial axes."},
              {"Resize", convert_resize},
              {"Upsample", convert_resize},
          }};
}

}  // namespace sluice::onnx
