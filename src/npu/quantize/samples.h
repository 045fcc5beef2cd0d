#pragma once

#include <map>
#include <string>

#include "npu/quantize/calibration.h"

// Calibration data as users give it: a tensor for each input, whose first axis counts samples.
namespace sluice::npu {

using Samples = std::map<std::string, Tensor>;

// Entries `first` to `first + count` along the first axis, starting over at its end.
Tensor take_samples(const Tensor& samples, int64_t first, int64_t count, const Ints& shape);

// An InputError if there are none, or they hold what an input of type `wanted` can't.
void check_samples(const std::string& name, const Tensor& samples, DType wanted);

// The input's value for one run, starting over at the end of its samples.
Tensor sample_for(graph::Value input, const Samples& samples, int64_t run);

// Runs the graph on every sample. With none, the result is empty.
Calibration calibrate(const graph::Graph& graph, const Samples& samples);

}  // namespace sluice::npu
