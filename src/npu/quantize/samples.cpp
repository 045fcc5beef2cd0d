#include "npu/quantize/samples.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

// How many entries of the first axis make one run: a sample is a whole input, or one of its batch.
int64_t samples_per_run(graph::Value input, const Tensor& samples, std::string_view what) {
  const Ints shape = graph::evaluate(input.shape());
  const Ints sample(samples.shape().begin() + 1, samples.shape().end());
  if (sample == shape) return 1;
  if (!shape.empty() && std::ranges::equal(sample, std::span(shape).subspan(1))) return shape[0];
  fail("the {} for '{}' has shape {}, but the input has {} and the first axis counts samples", what,
       input->name, samples.shape(), shape);
}

const Tensor& samples_of(graph::Value input, const Samples& samples) {
  if (!samples.contains(input->name)) {
    fail(
        "input '{0}' has no calibration data: give --calibrate {0}=samples.npy, or fix it with "
        "--const",
        input->name);
  }
  return samples.at(input->name);
}

}  // namespace

Tensor take_samples(const Tensor& samples, int64_t first, int64_t count, const Ints& shape) {
  Tensor batch(samples.dtype(), shape);
  const size_t bytes = samples.nbytes() / samples.shape()[0];
  for (int64_t i = 0; i < count; ++i) {
    const auto one = samples.bytes().subspan((first + i) % samples.shape()[0] * bytes, bytes);
    std::ranges::copy(one, batch.data() + i * bytes);
  }
  return batch;
}

void check_samples(const std::string& name, const Tensor& samples, DType wanted,
                   std::string_view what) {
  if (samples.rank() == 0 || samples.numel() == 0)
    fail("the {} for '{}' has no samples", what, name);
  if (!is_floating(samples.dtype())) return;
  const Tensor floats = samples.cast(DType::kFloat32);
  const std::span<const float> values = floats.values<float>();
  if (std::ranges::any_of(values, [](float value) { return std::isnan(value); })) {
    fail("the {} for '{}' holds NaN", what, name);
  }
  if (!is_floating(wanted) &&
      std::ranges::any_of(values, [](float v) { return v != std::floor(v); })) {
    fail("the {} for '{}' holds fractions, but the input is {}", what, name, wanted);
  }
}

Tensor sample_for(graph::Value input, const Samples& samples, int64_t run) {
  const Tensor& given = samples_of(input, samples);
  const int64_t count = samples_per_run(input, given, kCalibrationData);
  return take_samples(given, run * count, count, graph::evaluate(input.shape()))
      .cast(input.dtype());
}

int64_t count_runs(const graph::Graph& graph, const Samples& samples, std::string_view what) {
  int64_t runs = 0;
  for (const graph::Value input : graph.inputs()) {
    const Tensor& given = samples_of(input, samples);
    check_samples(input->name, given, input.dtype(), what);
    const int64_t own_runs = ceil_div(given.shape()[0], samples_per_run(input, given, what));
    if (runs > 0 && own_runs != runs) {
      fail("the {} for '{}' makes {} runs, but that for '{}' makes {}", what, input->name, own_runs,
           graph.inputs()[0]->name, runs);
    }
    runs = own_runs;
  }
  return runs;
}

Calibration calibrate(const graph::Graph& graph, const Samples& samples,
                      Calibration::Options options) {
  Calibration calibration(options);
  if (samples.empty()) return calibration;
  const int64_t runs = count_runs(graph, samples);
  Progress progress("calibrating", runs);
  for (int64_t run = 0; run < runs; ++run) {
    std::vector<Tensor> inputs;
    for (const graph::Value input : graph.inputs())
      inputs.push_back(sample_for(input, samples, run));
    calibration.observe(graph, inputs);
    progress.advance();
  }
  return calibration;
}

}  // namespace sluice::npu
