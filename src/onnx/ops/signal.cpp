// Fourier transforms. A complex tensor has a last axis of two.

#include <numbers>

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

// Up to here a product with the transform's matrix beats an FFT on the host.
constexpr int64_t kLongestMatrixTransform = 512;

// Rows run over the input's [length, parts], and columns over the output's [bins, 2].
Tensor fourier_matrix(int64_t length, int64_t parts, int64_t bins) {
  std::vector<std::array<double, 2>> roots(length);
  for (int64_t i = 0; i < length; ++i) {
    const double angle = -2 * std::numbers::pi * i / length;
    roots[i] = {std::cos(angle), std::sin(angle)};
    if (4 * i % length == 0) roots[i] = {std::round(roots[i][0]), std::round(roots[i][1])};
  }
  std::vector<double> matrix;
  for (int64_t row = 0; row < length * parts; ++row) {
    for (int64_t bin = 0; bin < bins; ++bin) {
      const auto [real, imaginary] = roots[row / parts * bin % length];
      matrix.insert(matrix.end(),
                    {row % parts ? -imaginary : real, row % parts ? real : imaginary});
    }
  }
  return Tensor::of({length * parts, bins * 2}, matrix);
}

// The first `bins` of the forward transform of x [..., length, 1 or 2].
Value spectrum(const Call& call, Value x, const Size& bins) {
  const int axis = x.rank() - 2;
  const int64_t parts = x.size(-1).value();
  if (parts != 1 && parts != 2) fail("{} is neither real nor complex", x.type());
  if (call.known().less(x.size(axis), 1)) fail("it transforms no samples");
  const Shape outer = sub_shape(x.shape(), 0, axis);
  if (const auto length = x.size(axis).constant(); length && *length <= kLongestMatrixTransform) {
    const Tensor matrix = fourier_matrix(*length, parts, bins.value()).cast(x.dtype());
    const Value rows = reshape(x, {product(outer), *length * parts});
    return reshape(matmul(rows, constant(call.graph(), matrix)), joined(outer, {bins, 2}));
  }
  const Shape none(x.rank());
  const Value complex = pad(cast(x, DType::kFloat64), none, with_size(none, axis + 1, 2 - parts));
  const auto types = [&](const Size&) { return std::vector{complex.type()}; };
  return cast(slice(call.on_host("fourier", {complex}, {}, types)[0], axis, 0, bins), x.dtype());
}

Value conjugate(Value x) { return where(eq(iota(x.graph(), x.shape(), x.rank() - 1), 1), -x, x); }

// Cut or padded with zeros along the axis of samples.
Value with_length(Value x, const Size& length) {
  const Shape none(x.rank());
  return pad(x, none, with_size(none, x.rank() - 2, length - x.size(-2)));
}

Value convert_dft(Call& call) {
  const Value input = call.ranked(0, 2);
  const int64_t named =
      call.optional(2) ? call.size(2).value() : call.integer("axis", call.opset() < 20 ? 1 : -2);
  const int axis = normalize_axis(named, input.rank());
  if (axis == input.rank() - 1) fail("its last axis holds no samples");
  const Value x = move_axis(widen(input), axis, -2);
  const bool inverse = call.flag("inverse"), one_sided = call.flag("onesided");
  const Size natural = inverse && one_sided ? (x.size(-2) - 1) * 2 : x.size(-2);
  const Size length = call.optional(1) ? call.size(1) : natural;
  const Size half = floor_div(length, 2) + 1;

  Value y;
  if (!inverse) {
    y = spectrum(call, with_length(x, length), one_sided ? half : length);
  } else if (!one_sided) {
    y = conjugate(spectrum(call, conjugate(with_length(x, length)), length)) / length;
  } else {  // Each bin that has a mirror image counts twice in the real part.
    const Value bin = iota(call.graph(), {length, 1}, 0);
    const Value all = with_length(with_length(conjugate(x), half), length);
    const Value weighted = where(eq(bin, 0) | eq(bin * 2, length), all, all * 2);
    y = slice(spectrum(call, weighted, length), -1, 0, 1) / length;
  }
  return cast(move_axis(y, -2, axis), input.dtype());
}

Value convert_stft(Call& call) {
  Value signal = widen(call.ranked(0, 2, 3));
  if (signal.rank() == 2) signal = unsqueeze(signal, 2);
  const Value window = call.optional(2) ? widen(call.ranked(2, 1, 1)) : Value();
  const Size length = call.optional(3) ? call.size(3) : window ? window.size(0) : signal.size(1);
  Value frames = transpose(unfold(signal, 1, length, call.size(1).value()), 2, 3);
  if (window) frames = frames * unsqueeze(window, 1);
  const Size bins = call.flag("onesided", true) ? floor_div(length, 2) + 1 : length;
  return cast(spectrum(call, frames, bins), call[0].dtype());
}

// Triangles between bins that lie evenly on the mel scale.
Value convert_mel_weights(Call& call) {
  const int64_t bands = call.size(0).value(), length = call.size(1).value();
  const auto mel = [&](int index) { return std::log1p(call.number(index) / 700); };
  const Value steps = cast(iota(call.graph(), {Size(bands) + 2}, 0), DType::kFloat64);
  const Value hertz = map(Op::kExpm1, steps * ((mel(4) - mel(3)) / (bands + 2.0)) + mel(3)) * 700;
  const Value edges = map(Op::kFloor, hertz * (length + 1.0) / call.number(2));
  const Value low = slice(edges, 0, 0, bands), peak = slice(edges, 0, 1, bands);
  const Value high = slice(edges, 0, 2, bands);
  const Value bin = cast(iota(call.graph(), {length / 2 + 1, bands}, 0), DType::kFloat64);
  const Value slope = where(lt(bin, peak), (bin - low) / maximum(peak - low, 1),
                            (high - bin) / maximum(high - peak, 1));
  return cast(where(eq(bin, peak), full_like(bin, 1), maximum(slope, 0)),
              element_type(call.integer("output_datatype", 1)).dtype);
}

}  // namespace

OpFamily signal_ops() {
  return {"Signals",
          {
              {"DFT", convert_dft},
              {"MelWeightMatrix", convert_mel_weights},
              {"STFT", convert_stft},
          }};
}

}  // namespace sluice::onnx
