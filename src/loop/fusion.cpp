#include "loop/fusion.h"

#include <algorithm>

#include "loop/attention.h"
#include "loop/contraction.h"
#include "loop/split.h"
#include "support/error.h"

namespace sluice::loop {
namespace {

using NodeKind = ComputedBuffer::Kind;

// Compilers slow down, and registers run out, on kernels much larger than this.
constexpr size_t kMaxKernelOps = 640;
constexpr size_t kMaxKernelAccesses = 96;
// On a CPU, the values of a shorter row wait on the stack for the next pass.
constexpr int64_t kLongestRecomputedRow = 1 << 13;

AxisOrder axes_where(const ComputedBuffer& node, bool folded) {
  AxisOrder axes = node.order;
  std::erase_if(
      axes, [&](int axis) { return (std::ranges::count(node.folded_axes, axis) != 0) != folded; });
  return axes;
}

Size count_of(const ComputedBuffer& node, bool folded) {
  return graph::product(permuted(node.ranges, axes_where(node, folded)));
}

// The node's indices, when `outer` and `inner` count through its two kinds of axes.
Indices indices_at(const ComputedBuffer& node, const Index& outer, const Index& inner = 0) {
  Indices indices(node.ranges.size());
  for (const bool folded : {false, true}) {
    const AxisOrder axes = axes_where(node, folded);
    const Indices digits = unflatten(folded ? inner : outer, permuted(node.ranges, axes));
    for (size_t i = 0; i < axes.size(); ++i) indices[axes[i]] = digits[i];
  }
  return indices;
}

std::string describe_loops(const Size& outer, std::span<const Size> inner) {
  return inner.empty() ? fmt::format("{} elements", outer)
                       : fmt::format("{} rows of {}", outer, inner[0]);
}

std::string show(const Index& index) {
  return index.str([](Expr) { return std::string("?"); });
}

}  // namespace

FusedGroup::FusedGroup(const Program& program, const Target& target, const ComputedBuffer& anchor)
    : program_(&program), target_(target) {
  kernel_.outer = {count_of(anchor, false)};
  position_ = variables(kernel_.outer)[0];
  if (anchor.folded_axes.empty()) return;

  kernel_.inner = {count_of(anchor, true)};
  const Indices indices =
      indices_at(anchor, position_, variables(kernel_.inner, kFirstInnerVar)[0]);
  Indices in_order;
  for (const int axis : anchor.order) {
    in_order.push_back(indices[axis]);
    if (anchor.ranges[axis] != 1) kernel_.by_column = !(indices[axis].vars() & kInnerVars);
  }
  position_ = flatten(in_order, permuted(anchor.ranges, anchor.order));
}

std::vector<Indices> FusedGroup::placements(const ComputedBuffer& node) const {
  const Size& rows = kernel_.outer[0];
  const Index row = variables(kernel_.outer)[0];
  const Size count = count_of(node, false);
  std::vector<Indices> found;
  if (!node.folded_axes.empty()) {
    if (count == rows && kernel_.inner == Shape{count_of(node, true)}) {
      found.push_back(indices_at(node, row, variables(kernel_.inner, kFirstInnerVar)[0]));
    }
  } else if (count == rows) {
    found.push_back(indices_at(node, row));
  } else if (count == rows * graph::product(kernel_.inner)) {
    found.push_back(indices_at(node, position_));
  }
  if (found.empty() || node.kind == NodeKind::kContraction) return found;

  // A member of the same shape shows another way, for a node that is laid out differently.
  for (size_t i = 0; i < kernel_.nodes.size(); ++i) {
    const ComputedBuffer& member = *kernel_.nodes[i];
    const bool alike = member.ranges == node.ranges &&
                       (node.folded_axes.empty() || node.folded_axes == member.folded_axes);
    if (alike && std::ranges::count(found, member_indices_[i]) == 0) {
      found.push_back(member_indices_[i]);
    }
  }
  return found;
}

std::optional<std::string> FusedGroup::add(const ComputedBuffer& node, bool must_share) {
  if (!kernel_.nodes.empty() && (kernel_.is_scan() || node.kind == NodeKind::kScan))
    return "a scan has a kernel to itself";
  if (node.kind == NodeKind::kAttention || (!kernel_.nodes.empty() && kernel_.is_attention()))
    return add_attention(node);
  if (auto reason = check_scatters(node)) return reason;
  if (auto reason = check_contraction(node)) return reason;
  std::optional<std::string> first_reason;
  for (const Indices& indices : placements(node)) {
    std::optional<std::string> reason = add_at(node, indices, must_share);
    if (!reason) return {};
    if (!first_reason) first_reason = std::move(reason);
  }
  if (first_reason) return first_reason;
  const Shape inner = node.folded_axes.empty() ? Shape{} : Shape{count_of(node, true)};
  return fmt::format("their loops differ: {} and {}",
                     describe_loops(kernel_.outer[0], kernel_.inner),
                     describe_loops(count_of(node, false), inner));
}

std::optional<std::string> FusedGroup::add_at(const ComputedBuffer& node, const Indices& indices,
                                              bool must_share) {
  std::optional<std::string> conflict;
  bool shares = false;
  Rewriter rewrite(indices, [&](Expr expr) {
    if (!expr->buffer) return expr;
    shares |= expr->vars != 0 && expressions_.contains(expr);
    const auto written = std::ranges::find(kernel_.stores, expr->buffer, &Store::buffer);
    if (written == kernel_.stores.end()) return expr;
    shares = true;
    if (written->index == expr->index) return written->value;
    conflict = fmt::format("{} is written at [{}] but read at [{}]", expr->buffer->name(),
                           show(written->index), show(expr->index));
    return expr;
  });
  Store store = node.store;
  store.index = rewrite(store.index);
  store.value = rewrite(store.value);
  store.guard = rewrite(store.guard);
  if (conflict) return conflict;
  if (must_share && !shares) return "they read no element in common";
  if (!node.folded_axes.empty()) {
    const bool scans = node.kind == NodeKind::kScan;
    store.value =
        ops::fold(scans ? ExprNode::Kind::kScan : ExprNode::Kind::kReduce, node.fold, store.value);
  }

  std::vector<Expr> added = post_order(store.inputs());
  std::erase_if(added, [&](Expr expr) { return expressions_.contains(expr); });
  if (auto reason = check_limits(store, added)) return reason;
  if (auto reason = check_overwrite(store, added)) return reason;

  expressions_.insert(added.begin(), added.end());
  std::ranges::copy_if(added, std::back_inserter(loads_), &ExprNode::buffer);
  kernel_.stores.push_back(std::move(store));
  kernel_.nodes.push_back(&node);
  member_indices_.push_back(indices);
  return {};
}

// Sums over the same scores share a kernel, in which they keep their own variables.
std::optional<std::string> FusedGroup::add_attention(const ComputedBuffer& node) {
  if (!kernel_.nodes.empty()) {
    const auto is_member = [&](const Buffer* read) {
      return std::ranges::count(kernel_.stores, read, &Store::buffer) != 0;
    };
    if (node.kind != kernel_.nodes[0]->kind || std::ranges::any_of(reads_of(&node), is_member))
      return "attention has a kernel to itself";
    if (!Attention::may_join(kernel_, node)) return "they attend by different scores";
  }
  const Size width = kernel_.nodes.empty() ? 0 : kernel_.outer[Attention::kFeature];
  kernel_.outer = node.ranges;
  kernel_.outer[Attention::kFeature] = max(width, node.ranges[Attention::kFeature]);
  kernel_.inner = {node.store.value->index.offset()};
  kernel_.stores.push_back(node.store);
  kernel_.nodes.push_back(&node);
  return {};
}

// A scatter is a store like any other, as long as nothing else in the kernel touches its tensor.
std::optional<std::string> FusedGroup::check_scatters(const ComputedBuffer& node) const {
  for (const ComputedBuffer* member : kernel_.nodes) {
    if (member->kind != NodeKind::kScatter && node.kind != NodeKind::kScatter) continue;
    if (member->store.may_collide || node.store.may_collide || has_reduction() ||
        !node.folded_axes.empty())
      return "a scatter shares no kernel with a reduction, and none at all if its places may "
             "repeat";
    const bool needs_all = member->kind == NodeKind::kScatter
                               ? std::ranges::count(reads_of(&node), member) != 0
                               : node.overwrites == member;
    if (needs_all) return fmt::format("all of {} must be written first", member->name());
  }
  return {};
}

std::optional<std::string> FusedGroup::check_contraction(const ComputedBuffer& node) const {
  const bool contracts = node.kind == NodeKind::kContraction;
  if ((contracts || kernel_.contraction()) && (has_reduction() || !node.folded_axes.empty()))
    return "a contraction's blocks hold tiles, and a reduction needs whole rows";
  if (contracts && kernel_.contraction() && !Contraction::may_join(kernel_, node))
    return "they are different contractions";
  return {};
}

std::optional<std::string> FusedGroup::check_limits(const Store& store,
                                                    std::span<const Expr> added) const {
  if (kernel_.nodes.empty()) return {};
  const size_t accesses =
      loads_.size() + kernel_.stores.size() + std::ranges::count_if(added, &ExprNode::buffer);
  if (expressions_.size() + added.size() > kMaxKernelOps || accesses > kMaxKernelAccesses) {
    return "the kernel would be too large";
  }
  const int passes = store.value->phase + ((store.index.vars() & kInnerVars) != 0);
  if (passes > 1 && needs_one_pass(*program_, kernel_, target_)) {
    return "the reduction is split between workers, so its result is known only when they end";
  }
  const auto is_slow = [](Expr expr) { return expr->op >= Op::kExp && expr->op <= Op::kAtan2; };
  if (passes > kernel_.passes() && has_reduction() && !target_.is_gpu && kernel_.outer[0] == 1 &&
      program_->hint(kernel_.inner[0]) > kLongestRecomputedRow &&
      std::ranges::any_of(expressions_, is_slow)) {
    return "another pass over the whole tensor would compute its slow ops again";
  }
  return {};
}

std::optional<std::string> FusedGroup::check_overwrite(const Store& store,
                                                       std::span<const Expr> added) const {
  const Buffer* old = store.buffer->overwrites;
  if (!old || kernel_.nodes.empty()) return {};
  if (has_reduction() && ((store.index.vars() & kInnerVars) || is_read_in_inner_loops(old))) {
    return fmt::format("{} is overwritten while other parts of its row may be read", old->name());
  }
  for (const std::span<const Expr> exprs : {std::span<const Expr>(loads_), added}) {
    for (const Expr expr : exprs) {
      if (expr->buffer != old || expr->index == store.index) continue;
      return fmt::format("{} is overwritten at [{}] but read at [{}]", old->name(),
                         show(store.index), show(expr->index));
    }
  }
  return {};
}

bool FusedGroup::is_read_in_inner_loops(const Buffer* buffer) const {
  std::vector<Expr> roots;
  for (const Store& store : kernel_.stores) {
    if (store.index.vars() & kInnerVars) roots.push_back(store.value);
  }
  for (const Expr expr : expressions_) {
    if (expr->kind == ExprNode::Kind::kReduce) roots.push_back(expr);
  }
  return std::ranges::count(post_order(roots), buffer, &ExprNode::buffer) != 0;
}

}  // namespace sluice::loop
