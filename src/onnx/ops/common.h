#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "onnx/call.h"
#include "onnx/op_table.h"
#include "support/error.h"

// What the converters share. Only the files of this folder include it.
namespace sluice::onnx {

using namespace graph;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline Value map(Op op, Value x) { return elementwise(op, {x}); }
inline Value as_index(Value x) { return cast(x, DType::kInt64); }
// Formulas of several steps widen the 16-bit floats first, and round once at the end.
inline Value widen(Value x) { return is_half(x.dtype()) ? cast(x, DType::kFloat32) : x; }
inline Value sum(Value x, std::vector<int> axes, bool keep_axes = true) {
  return reduce(Reducer::kSum, x, std::move(axes), keep_axes);
}

// Each in [0, rank), in the order given. An InputError if one repeats.
std::vector<int> normalize_axes(const Shape& axes, int rank);
// shape[first, end).
Shape sub_shape(const Shape& shape, int first, int end);
Shape joined(Shape front, const Shape& back);
// The matrix whose columns run over the axes from `axis` on.
Value flatten(Value x, int axis);
// An int64 vector.
Value size_vector(Graph& graph, const Shape& sizes);
// Element `index` along `axis`, without that axis.
Value pick(Value x, int axis, Size index);
Value stack(std::vector<Value> parts, int axis);
// Moves one axis, and keeps the order of the others.
Value move_axis(Value x, int from, int to);
// A vector that broadcasts along axis 1 of a tensor of this rank.
Value per_channel(Value vector, int rank);
// x times a factor that is often 1.
Value scaled(Value x, double factor);
// x plus a term that may be absent.
inline Value plus(Value x, Value term) { return term ? x + term : x; }
// The nearest integers that `dtype` can hold.
Value round_into(Value real, DType dtype);

// x as uint8 over its own range, then the scale and the zero point.
std::array<Value, 3> dynamically_quantized(Value x);
// The attributes that convolutions share. `weight` gives the kernel's size.
Window convolution_window(const Call& call, Value x, Value weight);
// A resampling op with a file of its own.
Value convert_grid_sample(Call& call);

}  // namespace sluice::onnx
