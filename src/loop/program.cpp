#include "loop/program.h"

#include <algorithm>
#include <numeric>

namespace sluice::loop {
namespace {

AxisOrder order_by_steps(const graph::Ints& steps) {
  AxisOrder order = row_major_order(steps.size());
  AxisOrder moving = order;
  std::erase_if(moving, [&](int axis) { return steps[axis] == 0; });
  AxisOrder sorted = moving;
  std::ranges::stable_sort(sorted, std::greater(), [&](int axis) { return std::abs(steps[axis]); });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

}  // namespace

FixedLayout FixedLayout::dense(DType dtype, Shape sizes, const AxisOrder& order) {
  Shape strides(sizes.size());
  Size stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride = stride * sizes[*axis];
  }
  return {dtype, std::move(sizes), std::move(strides)};
}

bool FixedLayout::has_strides(const Shape& other) const {
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && strides[axis] != other[axis]) return graph::product(sizes) == 0;
  }
  return true;
}

std::vector<Expr> Store::inputs() const {
  std::vector<Expr> inputs = {value};
  if (guard) inputs.push_back(guard);
  index.for_each_atom([&](const Atom& atom) {
    if (atom.value) inputs.push_back(atom.value);
  });
  return inputs;
}

std::string ExternCall::name() const {
  if (op == Op::kCall) return std::get<graph::Callee>(attributes).name;
  constexpr const char* kActivations[] = {"", "+relu", "+gelu", "+gelu_tanh"};
  return std::string(info(op).name) + (epilogue.has_residual ? "+add" : "") +
         kActivations[static_cast<int>(epilogue.activation)];
}

bool ExternCall::is_fallback() const {
  const auto* callee = std::get_if<graph::Callee>(&attributes);
  return callee && callee->kind == graph::Callee::Kind::kFallback;
}

AxisOrder Program::order_of(const Shape& sizes, const Shape& strides) const {
  graph::Ints steps = graph::evaluate(strides, hints);
  for (size_t axis = 0; axis < sizes.size(); ++axis) steps[axis] *= sizes[axis] != 1;
  return order_by_steps(steps);
}

AxisOrder Program::order_of(const Shape& sizes, Expr value) const {
  graph::Ints best(sizes.size());
  double most_elements = 0;
  for (const Expr expr : post_order(value)) {
    if (expr->kind != ExprNode::Kind::kLoad) continue;
    graph::Ints steps;
    double elements = 1;
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      steps.push_back(expr->index.step(axis, hints));
      if (steps.back() != 0) elements *= hint(sizes[axis]);
    }
    if (elements <= most_elements) continue;
    most_elements = elements;
    best = std::move(steps);
  }
  return order_by_steps(best);
}

AxisOrder row_major_order(size_t rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Shape permuted(const Shape& sizes, const AxisOrder& order) {
  Shape result;
  for (const int axis : order) result.push_back(sizes[axis]);
  return result;
}

std::vector<const Buffer*> reads_of(const Operation& operation) {
  std::vector<const Buffer*> reads;
  if (const auto* call = std::get_if<const ExternCall*>(&operation)) {
    for (const BufferView& operand : (*call)->operands) reads.push_back(operand.buffer);
  } else {
    const ComputedBuffer& node = *std::get<const ComputedBuffer*>(operation);
    if (node.overwrites) reads.push_back(node.overwrites);
    for (const Expr expr : post_order(node.store.inputs())) {
      if (expr->buffer) reads.push_back(expr->buffer);
    }
  }
  std::ranges::sort(reads, {}, &Buffer::id);
  reads.erase(std::unique(reads.begin(), reads.end()), reads.end());
  return reads;
}

std::vector<const Buffer*> writes_of(const Operation& operation) {
  if (const auto* node = std::get_if<const ComputedBuffer*>(&operation)) return {*node};
  std::vector<const Buffer*> results = std::get<const ExternCall*>(operation)->results;
  std::erase(results, nullptr);
  return results;
}

}  // namespace sluice::loop
