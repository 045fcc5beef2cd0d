// The part of GraphLowering that changes a tensor where it lies. The graph is functional, so a
// scatter or a call that mutates gives a whole new tensor, which would cost a copy of the old one.

#include <algorithm>
#include <climits>

#include "loop/lowering.h"

namespace sluice::loop {
namespace {

bool only_rearranges(graph::Value value) {
  return value->op == Op::kReshape || value->op == Op::kPermute;
}

// The node and the operand whose memory the value could take over. The node is null if none.
std::pair<graph::Value, int> earlier_state(graph::Value value) {
  if (only_rearranges(value) || value->op == Op::kScatter) return {value, 0};
  if (value->op != Op::kResult) return {};
  const graph::Value call = value->operands[0];
  const auto& mutated = call->get<graph::Callee>().mutated;
  const auto found = mutated.find(value->get<graph::Placement>().index);
  return found == mutated.end() ? std::pair(graph::Value(), 0) : std::pair(call, found->second);
}

// Where the element at `indices` of the value under the reshapes and permutes lies in `value`.
Indices rearranged(graph::Value value, const Indices& indices) {
  if (!only_rearranges(value)) return indices;
  const graph::Value operand = value->operands[0];
  const Indices below = rearranged(operand, indices);
  if (value->op == Op::kReshape) return unflatten(flatten(below, operand.shape()), value.shape());
  Indices result;
  for (const int axis : value->get<graph::Axes>().axes) result.push_back(below[axis]);
  return result;
}

Indices substituted(Indices indices, const Indices& variables) {
  Rewriter rewrite(variables);
  for (Index& index : indices) index = rewrite(index);
  return indices;
}

bool loads_from(std::span<const Expr> roots, const Buffer* buffer) {
  return std::ranges::count(post_order(roots), buffer, &ExprNode::buffer) != 0;
}

std::vector<Expr> indirect_values(const Indices& indices) {
  std::vector<Expr> values;
  for (const Index& index : indices) {
    index.for_each_atom([&](const Atom& atom) {
      if (atom.value) values.push_back(atom.value);
    });
  }
  return values;
}

// Whether every position that is checked at run time is in range. Null if none is checked.
Expr is_in_range(const Indices& place) {
  Expr all = nullptr;
  for (const Expr expr : post_order(indirect_values(place))) {
    if (expr->kind != ExprNode::Kind::kChecked || expr->guard) continue;
    const Expr position = expr->operands[0];
    const Expr inside = ops::apply(
        Op::kAnd, {ops::apply(Op::kLe, {ops::index_value(expr->index * Size(-1)), position}),
                   ops::apply(Op::kLt, {position, ops::index_value(expr->index)})});
    all = all ? ops::apply(Op::kAnd, {all, inside}) : inside;
  }
  return all;
}

// Whether each axis of the values moves some axis of the target on its own.
bool is_one_to_one(const Patch& patch) {
  VarSet apart = 0;
  for (const Index& index : patch.place) {
    if (index.terms().size() != 1) continue;
    const auto& [step, atom] = index.terms()[0];
    if (atom->kind == Atom::Kind::kVariable && step.is_constant()) apart |= atom->vars;
  }
  return std::ranges::all_of(variables(patch.values.sizes()),
                             [&](const Index& var) { return (var.vars() & ~apart) == 0; });
}

Shape strides_as_loaded(const Program& program, const TensorBox& x) {
  return FixedLayout::dense({}, x.sizes(), program.order_of(x.sizes(), x.element())).strides;
}

TensorBox snapshot(Program& program, const TensorBox& x) {
  return TensorBox(x.copy(program, strides_as_loaded(program, x)));
}

}  // namespace

void GraphLowering::plan_writes() {
  last_uses_.resize(graph_.nodes().size());
  for (const graph::Output& output : graph_.outputs()) last_uses_[output.value->id] = INT_MAX;
  for (auto user = graph_.nodes().rbegin(); user != graph_.nodes().rend(); ++user) {
    const int id = (*user)->id;
    for (const graph::Value operand : (*user)->operands) {
      int& last = last_uses_[operand->id];
      last = std::max(last, absorbed_[id] ? last_uses_[id] : id);
    }
  }
  for (const graph::Output& output : graph_.outputs()) {
    if (!output.overwrites) continue;
    std::set<std::pair<int, int>> writes;
    graph::Value state = output.value;
    for (auto step = earlier_state(state); step.first; step = earlier_state(state)) {
      writes.emplace(step.first->id, step.second);
      state = step.first->operands[step.second];
    }
    if (state == graph_.inputs()[*output.overwrites]) input_writes_.merge(writes);
  }
}

bool GraphLowering::is_input(const Buffer& buffer) const {
  return std::ranges::count(program_->inputs, buffer.storage) != 0;
}

bool GraphLowering::is_whole_temporary(const BufferView& view) const {
  const auto& [buffer, layout] = view;
  // PyTorch may have other uses for what one of its ops returned.
  const auto lends_it = [storage = buffer->storage](const ExternCall& call) {
    return call.is_fallback() && std::ranges::count(call.results, storage) != 0;
  };
  const AxisOrder order = program_->order_of(layout.sizes, layout.strides);
  return !is_input(*buffer) && !buffer->constant && layout.offset == 0 &&
         graph::product(layout.sizes) == graph::product(buffer->layout.sizes) &&
         layout.has_strides(FixedLayout::dense({}, layout.sizes, order).strides) &&
         std::ranges::none_of(program_->calls, lends_it);
}

bool GraphLowering::claim(const graph::Node& node, int operand, const BufferView& view) {
  // An input that is copied must be copied back too, so saving its readers always pays.
  const bool is_due = is_input(*view.buffer) && input_writes_.contains({node.id, operand});
  if (!is_due && !is_whole_temporary(view)) return false;

  const auto is_still_needed = [&](graph::Value value) {
    const int own_uses = value == node.operands[operand];
    return last_uses_[value->id] > node.id ||
           (node.op == Op::kCall && std::ranges::count(node.operands, value) > own_uses);
  };
  std::vector<TensorBox*> readers;
  int64_t saved_elements = 0;
  for (const graph::Value value : graph_.nodes().first(node.id)) {
    const Expr element = box(value).element();
    if (!element || !is_still_needed(value) || !loads_from({&element, 1}, view.buffer)) continue;
    readers.push_back(&box(value));
    saved_elements += program_->hint(graph::product(value.shape()));
  }
  if (!is_due && saved_elements >= program_->hint(graph::product(view.layout.sizes))) return false;
  for (TensorBox* reader : readers) *reader = snapshot(*program_, *reader);
  patched_copies_.clear();
  return true;
}

Patch GraphLowering::narrowed(const graph::Node& node, Patch patch) {
  graph::Value inner = node.operands[1];
  while (only_rearranges(inner)) inner = inner->operands[0];
  const auto found = patched_copies_.find(inner->id);
  if (found == patched_copies_.end() || patch.combine || !patch.strided_place) return patch;

  const auto& [before, inner_patch] = found->second;
  const auto outer_place = [&](const Indices& place, const Indices& inner_place) {
    return substituted(place, rearranged(node.operands[1], inner_place));
  };
  const Indices whole = outer_place(*patch.strided_place, variables(inner.shape()));
  if (box(node.operands[0]).load(whole) != before.element()) return patch;
  Patch moved = inner_patch;
  moved.place = outer_place(patch.place, moved.place);
  if (moved.strided_place) {
    moved.strided_place = outer_place(*patch.strided_place, *moved.strided_place);
  }
  return moved;
}

TensorBox GraphLowering::write(const graph::Node& node, Patch patch) {
  Program& program = *program_;
  patch = narrowed(node, std::move(patch));
  const TensorBox old = box(node.operands[0]);
  const bool may_collide = patch.combine || !is_one_to_one(patch);
  // Sums of 16-bit floats are kept in float32, unless that would copy an input.
  const bool is_wide = patch.combine && !input_writes_.contains({node.id, 0});
  const DType dtype = is_wide ? accumulator_type(old.dtype()) : old.dtype();

  std::optional<BufferView> target = cast(old, dtype).as_view();
  if (target && !loads_from(indirect_values(patch.place), target->buffer) &&
      claim(node, 0, *target)) {
    const Index address = target->layout.address(patch.place);
    const auto may_be_written_first = [&](Expr expr) {
      return expr->buffer == target->buffer && (may_collide || expr->index != address);
    };
    if (std::ranges::any_of(post_order(patch.values.element()), may_be_written_first)) {
      patch.values = snapshot(program, patch.values);
    }
  } else {
    const Buffer& copy = cast(old, dtype).copy(program, strides_as_loaded(program, old));
    target = {&copy, copy.layout};
    patched_copies_[node.id] = {old, patch};
  }

  ComputedBuffer& result =
      add_scatter(program, target->buffer->layout, target->buffer, cast(patch.values, dtype),
                  target->layout.address(patch.place));
  result.store.may_collide = may_collide;
  // A bad index is an error, but the caller's tensor outlives that.
  if (is_input(result)) result.store.guard = is_in_range(patch.place);
  if (patch.combine) result.store.combine = fold_op(*patch.combine, dtype);
  return cast(TensorBox(BufferView{&result, target->layout}), old.dtype());
}

void GraphLowering::lower_host_call(const graph::Node& node) {
  ExternCall& call = *host_calls_[node.id];
  const auto& callee = node.get<graph::Callee>();
  call.operands.resize(node.operands.size());
  for (const auto& [index, operand] : callee.mutated) {
    const TensorBox old = box(node.operands[operand]);
    const Shape& strides = callee.operand_strides[operand];
    std::optional<BufferView> target = old.as_view();
    const bool fits = target && target->layout.offset == 0 && target->layout.has_strides(strides);
    const bool is_in_place = fits && claim(node, operand, *target);
    const Buffer* before = is_in_place ? target->buffer : &old.copy(*program_, strides);
    call.operands[operand] = {before, {old.dtype(), old.sizes(), strides}};
    call.results.resize(std::max<size_t>(call.results.size(), index + 1));
    call.results[index] = &program_->add_buffer(call.operands[operand].layout, before);
  }
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (call.operands[i].buffer) continue;
    call.operands[i] = box(node.operands[i]).realize(*program_, callee.operand_strides[i]);
  }
  program_->operations.emplace_back(&call);
}

ComputedBuffer& add_scatter(Program& program, const FixedLayout& layout, const Buffer* overwrites,
                            const TensorBox& values, const Index& address) {
  auto& node = program.add_buffer<ComputedBuffer>(layout, overwrites);
  node.kind = ComputedBuffer::Kind::kScatter;
  node.ranges = values.sizes();
  node.order = program.order_of(values.sizes(), values.element());
  node.store = {&node, address, values.element()};
  program.operations.emplace_back(&node);
  return node;
}

}  // namespace sluice::loop
