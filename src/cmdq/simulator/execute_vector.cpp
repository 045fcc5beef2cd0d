#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "cmdq/format/access.h"
#include "cmdq/format/vectorize.h"
#include "cmdq/simulator/execute.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A command's inputs as dense real numbers. The result replaces `in`.
template <class Real>
struct Inputs {
  Inputs(const Vector& vector, Opcode opcode, const Memory& memory)
      : shapes(shapes_of(vector, opcode)),
        length(vector.shape.back()),
        rows(vector.shape.product() / length),
        in(memory.read<Real>(vector.in, shapes.in)),
        in2(memory.read<Real>(vector.in2, shapes.in2)),
        in3(memory.read<Real>(vector.in3, shapes.in3)) {}

  std::span<Real> row(int64_t index) const { return {&in[index * length], size_t(length)}; }

  void write_result(const Vector& vector, Memory& memory) {
    const int64_t count = shapes.out.product();
    if (const Clamp clamp = vector.clamp; clamp != Clamp{})
      for (int64_t i = 0; i < count; ++i) in[i] = clamp(in[i]);
    memory.write(vector.out, shapes.out, in.get());
  }

  VectorShapes shapes;
  int64_t length, rows;
  std::unique_ptr<Real[]> in, in2, in3;
};

// Both keep a NaN, as ONNX does.
auto larger(auto a, auto b) { return a > b || std::isnan(a) ? a : b; }
auto smaller(auto a, auto b) { return a < b || std::isnan(a) ? a : b; }

template <class Real>
void map_elements(const Vector& vector, Opcode opcode, Inputs<Real>& data) {
  const Real alpha = vector.alpha, beta = vector.beta, half = 0.5;
  const auto map = [&](auto function) {
    Real* __restrict x = data.in.get();
    const Real *y = data.in2.get(), *z = data.in3.get();
    for (int64_t i = 0, count = data.rows * data.length; i < count; ++i)
      x[i] = function(x[i], y ? y[i] : beta, z ? z[i] : 0);
  };
  constexpr Real kRootHalf = std::numbers::sqrt2 / 2;
  constexpr Real kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

#define SLUICE_MAP(name, formula)                                    \
  case Opcode::name:                                                 \
    return map([=]([[maybe_unused]] Real x, [[maybe_unused]] Real y, \
                   [[maybe_unused]] Real z) -> Real { return formula; })

  switch (opcode) {
    SLUICE_MAP(kConvert, alpha * x + beta);
    SLUICE_MAP(kRelu, x < 0 ? 0 : x);
    SLUICE_MAP(kLeakyRelu, x < 0 ? alpha * x : x);
    SLUICE_MAP(kAbs, std::abs(x));
    SLUICE_MAP(kFloor, std::floor(x));
    SLUICE_MAP(kCeil, std::ceil(x));
    SLUICE_MAP(kTrunc, std::trunc(x));
    SLUICE_MAP(kRound, std::nearbyint(x));
    SLUICE_MAP(kGelu, half * x * (1 + std::erf(x * kRootHalf)));
    SLUICE_MAP(kGeluTanh,
               x / (1 + std::exp(-2 * kRootTwoOverPi * (x + Real(0.044715) * x * x * x))));
    SLUICE_MAP(kErf, std::erf(x));
    SLUICE_MAP(kSilu, x / (1 + std::exp(-x)));
    SLUICE_MAP(kHardSwish, x * std::clamp<Real>(x / 6 + half, 0, 1));
    SLUICE_MAP(kSigmoid, 1 / (1 + std::exp(-x)));
    SLUICE_MAP(kTanh, std::tanh(x));
    SLUICE_MAP(kExp, std::exp(x));
    SLUICE_MAP(kLog, std::log(x));
    SLUICE_MAP(kSin, std::sin(x));
    SLUICE_MAP(kCos, std::cos(x));
    SLUICE_MAP(kSqrt, std::sqrt(x));
    SLUICE_MAP(kRsqrt, 1 / std::sqrt(x));
    SLUICE_MAP(kReciprocal, 1 / x);
    SLUICE_MAP(kAdd, x + y);
    SLUICE_MAP(kSub, x - y);
    SLUICE_MAP(kMul, x * y);
    SLUICE_MAP(kDiv, x / y);
    SLUICE_MAP(kRem, std::fmod(x, y));
    SLUICE_MAP(kPow, std::pow(x, y));
    SLUICE_MAP(kMax, larger(x, y));
    SLUICE_MAP(kMin, smaller(x, y));
    SLUICE_MAP(kEqual, x == y);
    SLUICE_MAP(kNotEqual, x != y);
    SLUICE_MAP(kLess, x < y);
    SLUICE_MAP(kLessEqual, x <= y);
    SLUICE_MAP(kGreater, x > y);
    SLUICE_MAP(kGreaterEqual, x >= y);
    SLUICE_MAP(kMulAdd, x * y + z);
    SLUICE_MAP(kSelect, x != 0 ? y : z);
    default: fail<InternalError>("{} is not element-wise", info(opcode).name);
  }
#undef SLUICE_MAP
}

double sum_of(std::span<const float> row) { return std::accumulate(row.begin(), row.end(), 0.0); }

void normalize_rows(const Vector& vector, Opcode opcode, Inputs<float>& data) {
  for (int64_t r = 0; r < data.rows; ++r) {
    const std::span<float> row = data.row(r);
    const double mean = opcode == Opcode::kLayerNorm ? sum_of(row) / data.length : 0;
    double squares = 0;
    for (const float x : row) squares += (x - mean) * (x - mean);
    const double factor = 1 / std::sqrt(squares / data.length + vector.eps);
    for (int64_t j = 0; j < data.length; ++j)
      row[j] = float((row[j] - mean) * factor) * (data.in2 ? data.in2[j] : 1) +
               (data.in3 ? data.in3[j] : 0);
  }
}

struct SoftmaxState {
  float max = -kInfinity, sum = 0, rescale = 0;
};

// Replaces the scores by exp(score - max), and takes them into the state.
void exponentiate(std::span<float> scores, SoftmaxState& state) {
  float max = state.max;
  for (const float x : scores) max = std::max(max, x);
  const float shift = max == -kInfinity ? 0 : max;
  for (float& x : scores) x = std::exp(x - shift);
  state.rescale = std::exp(state.max - shift);
  state.sum = float(state.sum * state.rescale + sum_of(scores));
  state.max = max;
}

void softmax_rows(const Vector& vector, Inputs<float>& data, Memory& memory) {
  const int rank = vector.shape.size();
  const int64_t period = rank > 1 ? vector.shape[rank - 2] : 1;
  const auto earlier = memory.read(vector.first ? Operand() : vector.state, data.shapes.state);
  std::vector<float> states;
  for (int64_t r = 0; r < data.rows; ++r) {
    const std::span<float> row = data.row(r);
    const int64_t past =
        vector.causal_offset ? r % period + *vector.causal_offset + 1 : data.length;
    const int64_t visible = std::clamp<int64_t>(past, 0, data.length);
    const int64_t hidden =
        vector.causal_window ? std::clamp<int64_t>(past - vector.causal_window, 0, visible) : 0;
    for (int64_t j = hidden; j < visible; ++j)
      row[j] = vector.alpha * row[j] + (data.in2 ? data.in2[r * data.length + j] : 0);
    std::ranges::fill(row.first(hidden), 0);
    std::ranges::fill(row.subspan(visible), 0);

    SoftmaxState state =
        earlier ? SoftmaxState{earlier[3 * r], earlier[3 * r + 1]} : SoftmaxState{};
    exponentiate(row.subspan(hidden, visible - hidden), state);
    if (vector.state) {
      states.insert(states.end(), {state.max, state.sum, state.rescale});
    } else if (state.sum != 0) {
      for (float& x : row) x /= state.sum;
    }
  }
  if (vector.state) memory.write(vector.state, data.shapes.state, states.data());
}

void rotate_rows(const Vector& vector, Inputs<float>& data) {
  const int64_t pairs = data.length / 2;
  float* x = data.in.get();
  const float *cos = data.in2.get(), *sin = data.in3.get();
  for (int64_t r = 0; r < data.rows; ++r) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t i = r * data.length + (vector.interleaved ? 2 * pair : pair);
      const int64_t j = i + (vector.interleaved ? 1 : pairs);
      const float a = x[i], b = x[j];
      x[i] = a * cos[i] - b * sin[i];
      x[j] = b * cos[j] + a * sin[j];
    }
  }
}

void reduce_rows(const Vector& vector, Opcode opcode, Inputs<float>& data) {
  for (int64_t r = 0; r < data.rows; ++r) {
    const std::span<float> row = data.row(r);
    if (opcode == Opcode::kReduceAbsMax)
      for (float& x : row) x = std::abs(x);
    const bool largest = opcode != Opcode::kReduceMin && opcode != Opcode::kArgMin;
    float extreme = row[0];
    for (const float x : row) extreme = largest ? larger(extreme, x) : smaller(extreme, x);
    if (opcode == Opcode::kArgMax || opcode == Opcode::kArgMin) {
      const auto is_it = [&](float x) { return x == extreme || std::isnan(x); };
      extreme = float(std::ranges::find_if(row, is_it) - row.begin());
    }
    data.in[r] = float(vector.alpha * (opcode == Opcode::kReduceSum ? sum_of(row) : extreme));
  }
}

// The channels of one output of a convolution or pool.
void gather_window(const Window& window, Opcode opcode, const Inputs<float>& data, int64_t y,
                   int64_t x, float* __restrict out) {
  const int64_t channels = data.length;
  std::fill_n(out, channels, opcode == Opcode::kMaxPool ? -kInfinity : 0);
  int64_t counted = 0;
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t row = window.row(y, tap / window.kernel_w),
                  column = window.column(x, tap % window.kernel_w);
    counted += row + window.counted_top >= 0 && row - window.counted_bottom < window.in_h &&
               column + window.counted_left >= 0 && column - window.counted_right < window.in_w;
    if (!window.holds(row, column)) continue;
    const float* in = &data.in[(row * window.in_w + column) * channels];
    if (opcode == Opcode::kDepthwise) {
      for (int64_t c = 0; c < channels; ++c) out[c] += in[c] * data.in2[tap * channels + c];
    } else if (opcode == Opcode::kMaxPool) {
      for (int64_t c = 0; c < channels; ++c) out[c] = larger(out[c], in[c]);
    } else {
      for (int64_t c = 0; c < channels; ++c) out[c] += in[c];
    }
  }
  if (opcode != Opcode::kAveragePool || counted == 0) return;
  for (int64_t c = 0; c < channels; ++c) out[c] /= counted;
}

SLUICE_VECTORIZED
void slide_window(const Vector& vector, Opcode opcode, Inputs<float>& data, const float* scales) {
  const int64_t width = vector.shape[1], channels = data.length;
  auto result = std::make_unique_for_overwrite<float[]>(data.rows * channels);
  for (int64_t pixel = 0; pixel < data.rows; ++pixel) {
    float* out = &result[pixel * channels];
    gather_window(vector.window, opcode, data, pixel / width, pixel % width, out);
    for (int64_t c = 0; scales && c < channels; ++c) out[c] *= scales[c];
    for (int64_t c = 0; data.in3 && c < channels; ++c) out[c] += data.in3[c];
  }
  data.in = std::move(result);
}

}  // namespace

void execute_vector(const Vector& vector, Opcode opcode, Memory& memory) {
  const Form form = info(opcode).form;
  const bool elementwise = form == Form::kUnary || form == Form::kBinary || form == Form::kTernary;
  if (elementwise && vector.out.type == Type::kInt32) {
    Inputs<double> exact(vector, opcode, memory);
    map_elements(vector, opcode, exact);
    return exact.write_result(vector, memory);
  }

  Inputs<float> data(vector, opcode, memory);
  switch (form) {
    case Form::kNorm: normalize_rows(vector, opcode, data); break;
    case Form::kSoftmax: softmax_rows(vector, data, memory); break;
    case Form::kRotary: rotate_rows(vector, data); break;
    case Form::kReduce: reduce_rows(vector, opcode, data); break;
    case Form::kWindow:
      slide_window(vector, opcode, data, memory.read(vector.scales, {data.length}).get());
      break;
    default: map_elements(vector, opcode, data);
  }
  data.write_result(vector, memory);
}

}  // namespace sluice::cmdq
