#pragma once

#include <map>
#include <string>

#include "npu/quantize/calibration.h"

// Calibration data as users give it: a tensor for each input, whose first axis counts samples.
namespace sluice::npu {

using Samples = std::map<std::string, Tensor>;

// Entries `first` to `first + count` along the first axis, starting over at its end.
Tensor take_samples(const Tensor& samples, int64_t first, int64_t count, const Ints& shape);

inline constexpr std::string_view kCalibrationData = "calibration data";

// An InputError if there are none, or they hold what an input of type `wanted` can't. It calls them
// `what`.
void check_samples(const std::string& name, const Tensor& samples, DType wanted,
                   std::string_view what = kCalibrationData);

// The input's value for one run, starting over at the end of its samples.
Tensor sample_for(graph::Value input, const Samples& samples, int64_t run);

// How many runs of the graph the samples make. An InputError if they don't fit it.
int64_t count_runs(const graph::Graph& graph, const Samples& samples,
                   std::string_view what = kCalibrationData);

// Runs the graph on every sample. With none, the result is empty.
Calibration calibrate(const graph::Graph& graph, const Samples& samples,
                      Calibration::Options options = {});

}  // namespace sluice::npu
