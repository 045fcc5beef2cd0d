#pragma once

#include <functional>
#include <optional>

#include "loop/program.h"

namespace sluice::loop {

// A tensor during lowering: a function from indices to an expression. Nothing is computed or stored
// until realize(), so views only change indices, and element-wise ops inline into their users.
class TensorBox {
 public:
  TensorBox() = default;
  // Variable i of `element` runs over sizes[i].
  TensorBox(Shape sizes, Expr element);
  explicit TensorBox(const BufferView& view);
  explicit TensorBox(const Buffer& buffer) : TensorBox(BufferView{&buffer, buffer.layout}) {}

  DType dtype() const { return element_->dtype; }
  const Shape& sizes() const { return sizes_; }
  Expr element() const { return element_; }
  Expr load(const Indices& indices) const;

  // Where its elements lie, if it is a strided view of one buffer.
  std::optional<BufferView> as_view() const;

  // Unless it is a view already, makes it a ComputedBuffer with the layout that its loads suggest.
  BufferView realize(Program& program);
  // The same, with these strides.
  BufferView realize(Program& program, const Shape& strides);
  // A new buffer with its elements, even if it is a view.
  ComputedBuffer& copy(Program& program, const Shape& strides,
                       const Buffer* overwrites = nullptr) const;

 private:
  Shape sizes_;
  Expr element_ = nullptr;
};

struct Pointwise {
  using InnerFn = std::function<Expr(const Indices&)>;
  static TensorBox create(Shape sizes, const InnerFn& inner_fn);
};

struct Reduction {
  // The axes stay, with size 1. Arg reductions give a row-major position along `axes`.
  static TensorBox create(Program& program, graph::Reducer reducer, const TensorBox& x,
                          const std::vector<int>& axes, bool unroll = false);
};

struct Scan {
  static TensorBox create(Program& program, graph::Reducer reducer, const TensorBox& x, int axis);
};

// Add, Mul, Maximum or Minimum.
Op fold_op(graph::Reducer reducer, DType dtype);
// float32 for the 16-bit floats, else the type itself.
DType accumulator_type(DType dtype);

TensorBox cast(const TensorBox& x, DType dtype);
TensorBox reshape(const TensorBox& x, Shape sizes);
// Adds leading axes if need be.
TensorBox broadcast_to(const TensorBox& x, Shape sizes);

}  // namespace sluice::loop
