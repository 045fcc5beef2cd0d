#include "loop/lowering.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "graph/contractions.h"
#include "loop/contraction.h"
#include "support/error.h"

namespace sluice::loop {
namespace {

// Stands in for a symbol with no hint.
constexpr int64_t kTypicalSize = 128;
// An expression is cut here, which bounds the work for each node of the graph.
constexpr int kMaxInlinedOps = 192;
// A value with several users is computed once if it takes more than this.
constexpr int kMaxRecomputedOps = 24;
constexpr int kMaxRereads = 3;
// Or, if it is too large for a cache, more than this many tensors of its own size.
constexpr int kMaxLargeRereads = 2;
constexpr int64_t kLargeElements = 1 << 22;
// Below this many elements, computing them again costs less than another kernel.
constexpr int64_t kMinElementsToSave = 32;

struct Cost {
  int ops = 0;
  int reads = 0;
  int whole_reads = 0;  // Those that differ for each element.
  bool has_slow_op = false;
  bool follows_contraction = false;  // Whose kernel can store it at no cost.
};

bool is_slow(Expr expr, const Target& target) {
  const Op op = expr->op;
  if ((op >= Op::kExp && op <= Op::kAtan2) || op == Op::kPow) return true;
  // Before AVX-512 no vector instruction turns an int64, such as an attention mask, into a float.
  const bool is_scalar = op == Op::kCast && is_floating(expr->dtype) && expr->operands[0]->buffer &&
                         expr->operands[0]->dtype == DType::kInt64;
  return !target.is_gpu && (op == Op::kSqrt || op == Op::kRsqrt || is_scalar);
}

Cost cost_of(Expr element, const Target& target) {
  Cost cost;
  for (const Expr expr : post_order(element)) {
    cost.reads += expr->kind == ExprNode::Kind::kLoad;
    cost.whole_reads += expr->kind == ExprNode::Kind::kLoad && expr->vars == element->vars;
    cost.ops += expr->kind != ExprNode::Kind::kConstant;
    cost.has_slow_op |= expr->kind == ExprNode::Kind::kApply && is_slow(expr, target);
    const auto* source = dynamic_cast<const ComputedBuffer*>(expr->buffer);
    cost.follows_contraction |= source && source->kind == ComputedBuffer::Kind::kContraction;
  }
  return cost;
}

// The strides that a view's operand needs for the view to have `strides`.
std::optional<Shape> strides_under(const graph::Node& view, const Shape& strides) {
  const Shape& operand_shape = view.operands[0].shape();
  if (view.op == Op::kPermute) {
    const std::vector<int>& axes = view.get<graph::Axes>().axes;
    Shape result(axes.size());
    for (size_t axis = 0; axis < axes.size(); ++axis) result[axes[axis]] = strides[axis];
    return result;
  }
  const FixedLayout wanted{view.type.dtype, view.type.shape, strides};
  if (view.op != Op::kReshape || !wanted.has_strides(contiguous_strides(wanted.sizes))) return {};
  return contiguous_strides(operand_shape);
}

bool covers_its_buffer(const Program& program, const BufferView& view) {
  const FixedLayout& seen = view.layout;
  const FixedLayout& whole = view.buffer->layout;
  if (seen.offset != 0 || graph::product(seen.sizes) != graph::product(whole.sizes)) return false;
  if (seen.sizes == whole.sizes && whole.has_strides(seen.strides)) return true;
  const AxisOrder order = program.order_of(seen.sizes, seen.strides);
  return seen.has_strides(FixedLayout::dense(seen.dtype, seen.sizes, order).strides);
}

}  // namespace

GraphLowering::GraphLowering(const graph::Graph& graph, LoweringOptions options)
    : graph_(graph),
      options_(std::move(options)),
      environment_(graph.nodes().size()),
      indexing_nodes_(graph.nodes().size()),
      demands_(graph.nodes().size()),
      is_score_(graph::find_scores(graph)),
      pending_calls_(graph.nodes().size()),
      absorbed_(graph.nodes().size()),
      host_calls_(graph.nodes().size()) {
  for (const graph::Symbol& symbol : graph.symbols()) {
    program_->hints.push_back(symbol.hint > 0 ? symbol.hint : kTypicalSize);
  }
  program_->inputs.resize(graph.inputs().size());
}

std::shared_ptr<Program> GraphLowering::run() {
  const ExprPool::Scope scope(program_->pool);
  channels_last_ = prefers_channels_last();
  find_demands();
  plan_epilogues();
  declare_host_calls();
  plan_writes();
  for (const graph::Value value : graph_.nodes()) {
    const int first_new = std::ssize(program_->buffers);
    std::set<std::string>& indexing = indexing_nodes_[value->id];
    if (value->op == Op::kGather || value->op == Op::kScatter) indexing.insert(value->name);
    for (const graph::Value operand : value->operands) indexing.merge(inlined_indexing(operand));
    if (!absorbed_[value->id]) lower(*value);
    for (int id = first_new; id < std::ssize(program_->buffers); ++id) {
      program_->buffers[id]->origin = info(value->op).name;
      program_->buffers[id]->indexing_nodes = indexing;
    }
  }
  std::set<std::string> indexing;
  for (const graph::Output& output : graph_.outputs())
    indexing.merge(inlined_indexing(output.value));
  const size_t first_new = program_->buffers.size();
  add_outputs();
  for (const auto& buffer : std::span(program_->buffers).subspan(first_new))
    buffer->indexing_nodes = indexing;
  return program_;
}

std::set<std::string> GraphLowering::inlined_indexing(graph::Value value) {
  const std::set<std::string>& names = indexing_nodes_[value->id];
  if (names.empty() || value->op == Op::kCall) return {};
  return absorbed_[value->id] || !box(value).as_view() ? names : std::set<std::string>();
}

void GraphLowering::find_demands() {
  for (const graph::Output& output : graph_.outputs()) {
    Demand& demand = demands_[output.value->id];
    ++demand.uses;
    demand.in_memory = true;
    demand.strides = output.strides;
  }
  for (auto user = graph_.nodes().rbegin(); user != graph_.nodes().rend(); ++user) {
    const graph::Node& node = **user;
    const Demand& own = demands_[node.id];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const graph::Value operand = node.operands[i];
      Demand& demand = demands_[operand->id];
      const bool passes_through = is_view(node.op);
      // An op that names a value twice, as x * x does, still computes it once.
      const bool named_before = i > 0 && node.operands[i - 1] == operand;
      const bool by_few_rows = node.op == Op::kContraction && i == 0 && has_few_rows(node);
      const bool is_counted = by_few_rows && std::exchange(demand.by_few_rows, true);
      demand.uses += passes_through ? own.uses : !named_before && !is_counted;
      demand.in_memory |= passes_through && own.in_memory;
      demand.in_memory |= node.op == Op::kCall || is_library_op(node.op);
      demand.repeated |= node.op == Op::kBroadcast || (passes_through && own.repeated);
      demand.repeated |= node.op == Op::kContraction && i == 0;
      demand.tiled |= is_tiled(node, i) || (passes_through && own.tiled);
      demand.windowed |= node.op == Op::kUnfold;
      demand.windowed |= (passes_through || node.op == Op::kPad) && own.windowed;
      if (demand.strides) continue;
      if (passes_through && own.strides) demand.strides = strides_under(node, *own.strides);
      if (node.op == Op::kCall) demand.strides = node.get<graph::Callee>().operand_strides[i];
      if (i == 0 && ((node.op == Op::kConv && channels_last_) || must_be_channels_last(node))) {
        const AxisOrder order = channels_last_order(operand.rank());
        demand.strides = FixedLayout::dense(operand.dtype(), operand.shape(), order).strides;
      }
    }
  }
}

// A weight is left to its kernel, which then reads it at its stored width.
bool GraphLowering::is_tiled(const graph::Node& node, size_t operand) const {
  if (node.op != Op::kContraction) return is_attention_sum(node.op) && operand == 2;
  return operand == 0 ? !has_few_rows(node) : is_score(node);
}

std::optional<Shape> GraphLowering::wanted_strides(const graph::Node& node) const {
  const std::optional<Shape>& strides = demands_[node.id].strides;
  // A user may accept strides of zero, but the other users need every element.
  return strides && std::ranges::count(*strides, Size(0)) == 0 ? strides : std::nullopt;
}

void GraphLowering::lower(const graph::Node& node) {
  TensorBox& result = environment_[node.id];
  if (node.op == Op::kCall) return lower_host_call(node);
  if (node.op == Op::kResult) {
    const int index = node.get<graph::Placement>().index;
    result = TensorBox(*host_calls_[node.operands[0]->id]->results[index]);
    return;
  }
  if (pending_calls_[node.id].head) {
    result = lower_library_call(pending_calls_[node.id]);
  } else {
    const Lowering* lowering = node.op == Op::kCustom ? &options_.custom : find_lowering(node.op);
    if (!lowering || !*lowering) fail<UnsupportedError>("{} has no lowering", node.op);
    std::vector<TensorBox> operands;
    operands.reserve(node.operands.size());
    for (const graph::Value operand : node.operands) operands.push_back(box(operand));
    result = (*lowering)(*this, node, operands);
  }

  const graph::Type type{result.dtype(), result.sizes()};
  if (type != node.type) {
    const std::string name =
        node.op == Op::kCustom ? node.get<graph::Callee>().name : std::string(info(node.op).name);
    fail("the lowering of {} gives {}, but the op gives {}", name, type, node.type);
  }
  if (result.as_view() || !should_realize(node)) return;
  if (const std::optional<Shape> strides = wanted_strides(node)) {
    result.realize(*program_, *strides);
  } else {
    result.realize(*program_);
  }
}

bool GraphLowering::should_realize(const graph::Node& node) const {
  const Demand& demand = demands_[node.id];
  const bool shared = demand.uses > 1;
  if (is_score(node)) return false;
  if (is_view(node.op)) return node.op == Op::kReshape && shared && demand.in_memory;
  if (shared && demand.in_memory) return true;

  const Cost cost = cost_of(environment_[node.id].element(), options_.target);
  if (cost.ops > kMaxInlinedOps) return true;
  const bool costly = cost.has_slow_op || cost.ops > kMaxRecomputedOps;
  if (shared && (costly || cost.reads > kMaxRereads)) return true;
  if (shared && cost.follows_contraction && cost.whole_reads > 1) return true;
  if (demand.tiled && (costly || cost.reads > 1)) return true;
  const int64_t elements = program_->hint(graph::product(node.type.shape));
  if (shared && elements >= kLargeElements && cost.whole_reads > kMaxLargeRereads) return true;
  if (demand.windowed && node.op != Op::kPad) return costly || cost.reads > 1;
  return demand.repeated && costly && elements >= kMinElementsToSave;
}

void GraphLowering::add_outputs() {
  std::unordered_set<const Buffer*> taken(program_->inputs.begin(), program_->inputs.end());
  const auto in_own_buffer = [&](const graph::Output& output) -> BufferView {
    TensorBox& value = box(output.value);
    BufferView view = value.realize(*program_, output.strides);
    if (!view.buffer->constant && covers_its_buffer(*program_, view) &&
        taken.insert(view.buffer->storage).second) {
      return view;
    }
    const Buffer& copy = value.copy(*program_, output.strides);
    return {&copy, copy.layout};
  };

  // Every new value is complete before any input changes. Fusion removes the copy where it is safe.
  std::vector<std::pair<TensorBox, const Buffer*>> updates;
  for (const graph::Output& output : graph_.outputs()) {
    if (!output.overwrites) program_->outputs.push_back(in_own_buffer(output));
  }
  std::map<const Buffer*, const Buffer*> last_states;
  for (const auto& buffer : program_->buffers) last_states[buffer->storage] = buffer.get();
  for (const graph::Output& output : graph_.outputs()) {
    if (!output.overwrites) continue;
    const Buffer* input = program_->inputs[*output.overwrites];
    const std::optional<BufferView> view = box(output.value).as_view();
    const bool is_apart = view && !is_input(*view->buffer);
    const AxisOrder order = program_->order_of(input->layout.sizes, input->layout.strides);
    const Shape strides = FixedLayout::dense({}, input->layout.sizes, order).strides;
    // An aligned stand-in for it could not be copied back without touching what lies between.
    program_->buffers[input->id]->aligned = input->layout.has_strides(strides);
    if (view && view->buffer->storage == input && view->layout.offset == 0 &&
        view->layout.has_strides(input->layout.strides)) {
      program_->updated_inputs.push_back(view->buffer);
      continue;
    }
    const TensorBox& value = box(output.value);
    updates.emplace_back(is_apart ? value : TensorBox(value.copy(*program_, strides)), input);
  }
  for (const auto& [value, input] : updates) {
    program_->updated_inputs.push_back(
        &value.copy(*program_, input->layout.strides, last_states[input]));
  }
}

}  // namespace sluice::loop
