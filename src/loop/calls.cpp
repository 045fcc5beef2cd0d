// The part of GraphLowering that leaves nodes to a library or to the host, and lays their operands
// out as runtime/library.h promises.

#include <algorithm>

#include "loop/lowering.h"

namespace sluice::loop {
namespace {

Shape dense_strides(const Shape& sizes, const AxisOrder& order) {
  return FixedLayout::dense({}, sizes, order).strides;
}

bool lies_as(const TensorBox& x, const AxisOrder& order) {
  const std::optional<BufferView> view = x.as_view();
  return view && view->layout.has_strides(dense_strides(x.sizes(), order));
}

std::optional<Activation> activation_of(Op op) {
  switch (op) {
    case Op::kRelu: return Activation::kRelu;
    case Op::kGelu: return Activation::kGelu;
    case Op::kGeluTanh: return Activation::kGeluTanh;
    default: return {};
  }
}

bool is_blas_matrix(const FixedLayout& layout) {
  const size_t column = layout.sizes.size() - 1;
  const size_t row = column - 1;
  const auto runs_along = [&](size_t unit, size_t other) {
    return layout.strides[unit] == 1 && known_at_most(layout.sizes[unit], layout.strides[other]);
  };
  return runs_along(column, row) || runs_along(row, column);
}

// Whether the batch and the rows can be taken as the rows of one matrix.
bool rows_are_evenly_spaced(const FixedLayout& layout) {
  std::optional<Size> next;
  for (int axis = std::ssize(layout.sizes) - 2; axis >= 0; --axis) {
    if (layout.sizes[axis] == 1) continue;
    if (next && layout.strides[axis] != *next) return false;
    next = layout.strides[axis] * layout.sizes[axis];
  }
  return true;
}

}  // namespace

bool is_library_op(Op op) {
  return op == Op::kMatMul || op == Op::kConv || op == Op::kConvTranspose || op == Op::kAttention;
}

AxisOrder channels_last_order(int rank) {
  AxisOrder order = row_major_order(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// Each image that leaves the graph must be transposed back, as a training step's saved ones would.
bool GraphLowering::prefers_channels_last() const {
  const auto convolutions = std::ranges::count_if(
      graph_.nodes(), [](graph::Value value) { return value->op == Op::kConv; });
  const auto images = std::ranges::count_if(
      graph_.outputs(), [](const graph::Output& output) { return output.value.rank() >= 4; });
  return options_.channels_last && convolutions > 2 * images;
}

bool GraphLowering::must_be_channels_last(const graph::Node& node) const {
  const bool convolves = node.op == Op::kConv || node.op == Op::kConvTranspose;
  return convolves && options_.channels_last && options_.library &&
         options_.library->needs_channels_last(node);
}

void GraphLowering::plan_epilogues() {
  const std::vector<int> uses = count_uses(graph_);
  const std::vector<std::vector<graph::Value>> users = find_users(graph_);
  // The value's only user, unless another call has claimed that.
  const auto sole_user = [&](graph::Value value) {
    const std::vector<graph::Value>& all = users[value->id];
    if (uses[value->id] != 1 || all.empty()) return graph::Value();
    return absorbed_[all[0]->id] || pending_calls_[all[0]->id].head ? graph::Value() : all[0];
  };

  for (const graph::Value head : graph_.nodes()) {
    if (!is_library_op(head->op)) continue;
    PendingCall call{&*head};
    graph::Value last = head;
    const auto absorb = [&](graph::Value user, Epilogue epilogue) {
      if (!options_.library->adds_bias(*head) || !options_.library->fuses(*head, epilogue)) return;
      call.epilogue = epilogue;
      absorbed_[last->id] = true;
      last = user;
    };
    if (const graph::Value user = sole_user(last); user && user->op == Op::kAdd) {
      call.residual = user->operands[user->operands[0] == last ? 1 : 0];
      const Op source = call.residual->op;
      if (source != Op::kBroadcast && source != Op::kFull) absorb(user, {.has_residual = true});
    }
    if (const graph::Value user = sole_user(last); user && activation_of(user->op)) {
      absorb(user, {call.epilogue.has_residual, *activation_of(user->op)});
    }
    pending_calls_[last->id] = call;
  }
}

void GraphLowering::declare_host_calls() {
  for (const graph::Value value : graph_.nodes()) {
    if (value->op == Op::kCall) {
      host_calls_[value->id] =
          &program_->calls.emplace_back(ExternCall{value->op, value->attributes});
    } else if (value->op == Op::kResult) {
      const auto& [index, strides] = value->get<graph::Placement>();
      std::vector<const Buffer*>& results = host_calls_[value->operands[0]->id]->results;
      results.resize(std::max<size_t>(results.size(), index + 1));
      if (results[index]) continue;
      results[index] = &program_->add_buffer({value.dtype(), value.shape(), strides});
    }
  }
}

BufferView GraphLowering::as_matrices(TensorBox& x, bool fold_batch) {
  const std::optional<BufferView> view = x.as_view();
  if (view && is_blas_matrix(view->layout) &&
      (!fold_batch || rows_are_evenly_spaced(view->layout))) {
    return *view;
  }
  // A matrix that has to be computed may as well be stored transposed, if its loads are.
  AxisOrder order = row_major_order(x.sizes().size());
  const bool may_transpose = !fold_batch || order.size() == 2;
  if (may_transpose && program_->order_of(x.sizes(), x.element()).back() == order.end()[-2]) {
    std::swap(order.end()[-2], order.back());
  }
  return x.realize(*program_, dense_strides(x.sizes(), order));
}

Shape GraphLowering::add_convolution_operands(const graph::Node& node, ExternCall& call) {
  TensorBox& x = box(node.operands[0]);
  TensorBox& weight = box(node.operands[1]);
  const int rank = node.operands[0].rank();
  const AxisOrder last = channels_last_order(rank);
  const AxisOrder first = row_major_order(rank);
  const auto is_channels_last = [&](const TensorBox& t) {
    return program_->order_of(t.sizes(), t.element()).back() == 1 && !lies_as(t, first);
  };
  const bool use_last =
      must_be_channels_last(node) || (rank == 4 && (channels_last_ || is_channels_last(x)));
  const AxisOrder& order = use_last ? last : first;
  const bool stays = lies_as(weight, first) && (weight.as_view()->buffer->constant ||
                                                options_.library->reads_row_major_weights());
  call.operands = {x.realize(*program_, dense_strides(x.sizes(), order)),
                   weight.realize(*program_, dense_strides(weight.sizes(), stays ? first : order))};
  return dense_strides(node.type.shape, order);
}

Shape GraphLowering::add_attention_operands(const graph::Node& node, ExternCall& call) {
  for (const graph::Value operand : node.operands) {
    TensorBox& x = box(operand);
    const std::optional<BufferView> view = x.as_view();
    AxisOrder order = program_->order_of(x.sizes(), x.element());
    std::ranges::stable_partition(order, [](int axis) { return axis != 3; });
    call.operands.push_back(view && view->layout.strides.back() == 1
                                ? *view
                                : x.realize(*program_, dense_strides(x.sizes(), order)));
  }
  const FixedLayout& query = call.operands[0].layout;
  return dense_strides(node.type.shape, program_->order_of(query.sizes, query.strides));
}

TensorBox GraphLowering::lower_library_call(const PendingCall& pending) {
  const graph::Node& node = *pending.head;
  ExternCall& call =
      program_->calls.emplace_back(ExternCall{node.op, node.attributes, pending.epilogue});
  Shape strides = contiguous_strides(node.type.shape);
  if (node.op == Op::kMatMul) {
    call.operands = {as_matrices(box(node.operands[0]), node.operands[1].rank() == 2),
                     as_matrices(box(node.operands[1]), false)};
  } else {
    strides = node.op == Op::kAttention ? add_attention_operands(node, call)
                                        : add_convolution_operands(node, call);
  }
  const bool has_bias = node.op != Op::kAttention && node.operands.size() == 3;
  const bool adds_bias = options_.library->adds_bias(node);
  if (has_bias && adds_bias) call.operands.push_back(box(node.operands[2]).realize(*program_, {1}));
  if (pending.epilogue.has_residual) {
    call.operands.push_back(box(pending.residual).realize(*program_, strides));
  }
  const Buffer& buffer = program_->add_buffer({node.type.dtype, node.type.shape, strides});
  call.results = {&buffer};
  program_->operations.emplace_back(&call);

  TensorBox result(buffer);
  if (!has_bias || adds_bias) return result;
  return Pointwise::create(node.type.shape, [&](const Indices& indices) {
    const Index& channel = node.op == Op::kMatMul ? indices.back() : indices[1];
    return ops::apply(Op::kAdd, {result.element(), box(node.operands[2]).load({channel})});
  });
}

}  // namespace sluice::loop
