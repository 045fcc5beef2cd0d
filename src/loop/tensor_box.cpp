#include "loop/tensor_box.h"

#include <algorithm>

#include "support/error.h"

namespace sluice::loop {
namespace {

using graph::Reducer;

Shape without_axes(Shape sizes, const std::vector<int>& axes) {
  for (const int axis : axes) sizes[axis] = 1;
  return sizes;
}

const ComputedBuffer& add_fold(Program& program, ComputedBuffer::Kind kind, Op op,
                               const TensorBox& x, const std::vector<int>& axes) {
  const Shape sizes = kind == ComputedBuffer::Kind::kScan ? x.sizes()  //
                                                          : without_axes(x.sizes(), axes);
  const AxisOrder order = program.order_of(x.sizes(), x.element());
  auto& node = program.add_buffer<ComputedBuffer>(FixedLayout::dense(x.dtype(), sizes, order));
  node.kind = kind;
  node.ranges = x.sizes();
  node.order = order;
  node.store = {&node, node.layout.address(variables(sizes)), x.element()};
  node.folded_axes = axes;
  node.fold = op;
  program.operations.emplace_back(&node);
  return node;
}

TensorBox unrolled_fold(Op op, const TensorBox& x, const std::vector<int>& axes) {
  const Shape window = permuted(x.sizes(), axes);
  return Pointwise::create(without_axes(x.sizes(), axes), [&](Indices indices) {
    Expr total = nullptr;
    for (int64_t position = 0; position < graph::product(window).value(); ++position) {
      const Indices inside = unflatten(position, window);
      for (size_t i = 0; i < axes.size(); ++i) indices[axes[i]] = inside[i];
      total = total ? ops::apply(op, {total, x.load(indices)}) : x.load(indices);
    }
    return total ? total : ops::identity(op, x.dtype());
  });
}

// Two plain reductions, which fuse into one kernel: the extreme, then the first place that has it.
TensorBox arg_reduction(Program& program, Reducer reducer, const TensorBox& x,
                        const std::vector<int>& axes, bool unroll) {
  const Reducer plain = reducer == Reducer::kArgMax ? Reducer::kMax : Reducer::kMin;
  const TensorBox extreme =
      broadcast_to(Reduction::create(program, plain, x, axes, unroll), x.sizes());
  const Shape window = permuted(x.sizes(), axes);
  const bool narrow = known_at_most(graph::product(window), INT32_MAX);
  const DType dtype = narrow ? DType::kInt32 : DType::kInt64;
  const TensorBox places = Pointwise::create(x.sizes(), [&](const Indices& indices) {
    Indices inside;
    for (const int axis : axes) inside.push_back(indices[axis]);
    const Expr value = x.element();
    Expr found = ops::apply(Op::kEq, {value, extreme.element()});
    if (is_floating(x.dtype())) {
      found = ops::apply(Op::kOr, {found, ops::apply(Op::kNe, {value, value})});
    }
    return ops::where(found, ops::cast(ops::index_value(flatten(inside, window)), dtype),
                      ops::identity(Op::kMinimum, dtype));
  });
  return cast(Reduction::create(program, Reducer::kMin, places, axes, unroll), DType::kInt64);
}

}  // namespace

TensorBox::TensorBox(Shape sizes, Expr element) : sizes_(std::move(sizes)), element_(element) {
  if (graph::product(sizes_) == 0) element_ = ops::constant(0, element->dtype);
}

TensorBox::TensorBox(const BufferView& view)
    : TensorBox(view.layout.sizes,
                ops::load(*view.buffer, view.layout.address(variables(view.layout.sizes)))) {}

Expr TensorBox::load(const Indices& indices) const {
  if (indices.size() != sizes_.size()) {
    fail("load: a tensor of rank {} was given {} indices", sizes_.size(), indices.size());
  }
  return indices == variables(sizes_) ? element_ : Rewriter(indices)(element_);
}

std::optional<BufferView> TensorBox::as_view() const {
  if (element_->kind != ExprNode::Kind::kLoad || element_->guard) return {};
  const Index& index = element_->index;
  FixedLayout layout{dtype(), sizes_, Shape(sizes_.size()), index.offset()};
  for (const auto& [stride, atom] : index.terms()) {
    if (atom->kind != Atom::Kind::kVariable || (-stride).known_nonnegative()) return {};
    layout.strides[atom->var] = stride;
  }
  // The stride of an axis of size 1 is free. Libraries expect that of a dense tensor.
  for (int axis = std::ssize(sizes_) - 1; axis >= 0; --axis) {
    if (sizes_[axis] != 1) continue;
    const bool last = axis + 1 == std::ssize(sizes_);
    layout.strides[axis] = last ? 1 : layout.strides[axis + 1] * sizes_[axis + 1];
  }
  return BufferView{element_->buffer, std::move(layout)};
}

BufferView TensorBox::realize(Program& program) {
  if (const auto view = as_view()) return *view;
  const AxisOrder order = program.order_of(sizes_, element_);
  return realize(program, FixedLayout::dense(dtype(), sizes_, order).strides);
}

BufferView TensorBox::realize(Program& program, const Shape& strides) {
  std::optional<BufferView> view = as_view();
  if (view && view->layout.has_strides(strides)) {
    view->layout.strides = strides;
    return *view;
  }
  const ComputedBuffer& buffer = copy(program, strides);
  if (!view) *this = TensorBox(buffer);
  return {&buffer, buffer.layout};
}

ComputedBuffer& TensorBox::copy(Program& program, const Shape& strides,
                                const Buffer* overwrites) const {
  auto& node = program.add_buffer<ComputedBuffer>({dtype(), sizes_, strides}, overwrites);
  // Along an axis with no stride there is one element to write.
  node.ranges = sizes_;
  for (size_t axis = 0; axis < sizes_.size(); ++axis) {
    if (strides[axis] == 0 && graph::product(sizes_) != 0) node.ranges[axis] = 1;
  }
  const Indices indices = variables(node.ranges);
  node.order = program.order_of(sizes_, strides);
  node.store = {&node, node.layout.address(indices), load(indices)};
  program.operations.emplace_back(&node);
  return node;
}

TensorBox Pointwise::create(Shape sizes, const InnerFn& inner_fn) {
  const Expr element = inner_fn(variables(sizes));
  return {std::move(sizes), element};
}

TensorBox Reduction::create(Program& program, Reducer reducer, const TensorBox& x,
                            const std::vector<int>& axes, bool unroll) {
  if (reducer == Reducer::kArgMax || reducer == Reducer::kArgMin) {
    return arg_reduction(program, reducer, x, axes, unroll);
  }
  const Op op = fold_op(reducer, x.dtype());
  const TensorBox wide = cast(x, accumulator_type(x.dtype()));
  const Size count = graph::product(permuted(x.sizes(), axes));
  if (unroll || count == 0 || count == 1) return cast(unrolled_fold(op, wide, axes), x.dtype());
  const TensorBox result(add_fold(program, ComputedBuffer::Kind::kReduction, op, wide, axes));
  return cast(result, x.dtype());
}

TensorBox Scan::create(Program& program, Reducer reducer, const TensorBox& x, int axis) {
  if (x.sizes()[axis] == 1) return x;
  const TensorBox wide = cast(x, accumulator_type(x.dtype()));
  const Op op = fold_op(reducer, x.dtype());
  const TensorBox result(add_fold(program, ComputedBuffer::Kind::kScan, op, wide, {axis}));
  return cast(result, x.dtype());
}

Op fold_op(Reducer reducer, DType dtype) {
  const bool logical = dtype == DType::kBool;
  switch (reducer) {
    case Reducer::kSum: return logical ? Op::kMaximum : Op::kAdd;
    case Reducer::kProd: return logical ? Op::kMinimum : Op::kMul;
    case Reducer::kMax: return Op::kMaximum;
    case Reducer::kMin: return Op::kMinimum;
    default: fail<UnsupportedError>("{} can only reduce", reducer);
  }
}

DType accumulator_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

TensorBox cast(const TensorBox& x, DType dtype) {
  return {x.sizes(), ops::cast(x.element(), dtype)};
}

TensorBox reshape(const TensorBox& x, Shape sizes) {
  const Index position = flatten(variables(sizes), sizes);
  return {std::move(sizes), x.load(unflatten(position, x.sizes()))};
}

TensorBox broadcast_to(const TensorBox& x, Shape sizes) {
  const int added = std::ssize(sizes) - std::ssize(x.sizes());
  SLUICE_ASSERT(added >= 0);
  return Pointwise::create(std::move(sizes), [&](const Indices& indices) {
    return x.load({indices.begin() + added, indices.end()});
  });
}

}  // namespace sluice::loop
