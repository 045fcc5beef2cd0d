#pragma once

#include "graph/graph.h"

// The interpreter's kernels, on dense tensors with concrete sizes.
namespace sluice::graph::eval {

// Arithmetic happens in four types, which keeps the kernels few: float, double, int64 and uint64.
DType working_dtype(DType dtype);

template <class F>
Tensor with_working_type(DType dtype, F&& f) {
  switch (working_dtype(dtype)) {
    case DType::kFloat32: return f(float{});
    case DType::kFloat64: return f(double{});
    case DType::kUInt64: return f(uint64_t{});
    default: return f(int64_t{});
  }
}

// A primitive of the form kMap or kCompare.
Tensor map(Op op, std::span<const Tensor> operands);
Tensor select(const Tensor& condition, const Tensor& then, const Tensor& otherwise);

// Where elements lie in a flat buffer.
struct Strided {
  int64_t offset = 0;
  Ints strides;
};

Ints row_major_strides(const Ints& shape);
void copy_strided(const Ints& shape, const Tensor& from, const Strided& source, Tensor& to,
                  const Strided& target);
// A dense copy of a strided view of x.
Tensor strided(const Tensor& x, const Ints& shape, const Strided& view);
Tensor permuted(const Tensor& x, const std::vector<int>& axes);
Tensor concatenated(std::span<const Tensor> parts, int axis, const Ints& shape);
Tensor padded(const Tensor& x, const Ints& before, Tensor background);
Tensor gathered(const Tensor& x, std::span<const Tensor> indices, const Indexing& indexing,
                const Ints& shape);
Tensor taken(const Tensor& x, const Tensor& indices, int axis, const Ints& shape);
Tensor scattered(const Tensor& x, const Tensor& updates, std::span<const Tensor> indices,
                 const Indexing& indexing);

Tensor reduced(const Tensor& x, const Reducing& reducing, const Ints& shape);
Tensor scanned(const Tensor& x, const Reducing& reducing);
// x, with each update joined to the element at its offset.
Tensor combined(const Tensor& x, const Tensor& updates, const Ints& offsets, Reducer reducer);

// A MatMul. `bias` may be null.
Tensor multiplied(const Tensor& a, const Tensor& b, const Tensor* bias, const Ints& shape);

}  // namespace sluice::graph::eval
