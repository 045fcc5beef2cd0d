#pragma once

#include "graph/graph.h"

// Shape rules that the builder, the verifier and the decompositions share.
namespace sluice::graph {

// The result of a Conv, ConvTranspose or pool over x. `window` has all its lists.
Shape windowed_shape(Op op, const Shape& x, const Size& channels, const Window& window);
// How many input elements one window spans, along the i-th spatial axis.
Size window_span(const Window& window, size_t i);

Shape with_size(Shape shape, int axis, Size size);
// `shape`, with 1 on each of `axes`.
Shape reduced_shape(Shape shape, const std::vector<int>& axes);
// `x`, with its axis replaced by all of `indices`.
Shape taken_shape(Shape x, const Shape& indices, int axis);
// first, first + 1, ..., last - 1.
std::vector<int> axis_range(int first, int last);

}  // namespace sluice::graph
