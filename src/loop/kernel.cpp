#include <algorithm>
#include <map>

#include "loop/schedule.h"

namespace sluice::loop {

std::vector<Expr> Kernel::expressions() const {
  std::vector<Expr> roots;
  for (const Store& store : stores) std::ranges::copy(store.inputs(), std::back_inserter(roots));
  return post_order(roots);
}

std::vector<const Buffer*> Kernel::storages() const {
  std::vector<const Buffer*> found;
  const auto add = [&](const Buffer* buffer) {
    if (buffer && std::ranges::count(found, buffer->storage) == 0) found.push_back(buffer->storage);
  };
  for (const Expr expr : expressions()) add(expr->buffer);
  for (const Store& store : stores) add(store.buffer);
  return found;
}

void Kernel::substitute(std::unordered_map<int, Index> replacements) {
  Rewriter rewrite(std::move(replacements));
  for (Store& store : stores) {
    store.index = rewrite(store.index);
    store.value = rewrite(store.value);
    store.guard = rewrite(store.guard);
  }
}

int Kernel::passes() const {
  int passes = 0;
  for (const Store& store : stores) {
    passes = std::max(passes, store.value->phase + ((store.index.vars() & kInnerVars) != 0));
  }
  return passes;
}

const ComputedBuffer* Kernel::contraction() const {
  const auto found =
      std::ranges::find(nodes, ComputedBuffer::Kind::kContraction, &ComputedBuffer::kind);
  return found == nodes.end() ? nullptr : *found;
}

SymbolicWork work_of(const Kernel& kernel) {
  const std::vector<Expr> exprs = kernel.expressions();
  Size depth = 0;
  for (const Expr expr : exprs) {
    if (expr->kind == ExprNode::Kind::kDot) depth = max(depth, expr->index.offset());
  }
  const auto iterations = [&](VarSet vars) {
    Size count = vars & var_bit(kDepthVar) ? depth : 1;
    for (const auto& [extents, first] :
         {std::pair(&kernel.outer, 0), {&kernel.inner, kFirstInnerVar}}) {
      for (int i = 0; i < std::ssize(*extents); ++i) {
        if (vars & var_bit(first + i)) count = count * (*extents)[i];
      }
    }
    return count;
  };

  std::map<const Buffer*, Size> loads;
  std::map<VarSet, int64_t> ops;
  for (const Expr expr : exprs) {
    if (expr->buffer) loads[expr->buffer] = loads[expr->buffer] + iterations(expr->vars);
    if (expr->operands.empty() || expr->op == Op::kCast) continue;
    const bool multiplies_and_adds = expr->kind >= ExprNode::Kind::kDot;
    ops[expr->vars | expr->operands.back()->vars] += multiplies_and_adds ? 2 : 1;
  }
  SymbolicWork work;
  for (const auto& [vars, count] : ops) work.flops = work.flops + iterations(vars) * count;
  // An element that is read again is taken to come from a cache.
  for (const auto& [buffer, count] : loads) {
    const Size elements = min(count, graph::product(buffer->layout.sizes));
    work.bytes = work.bytes + elements * size_of(buffer->layout.dtype);
  }
  for (const Store& store : kernel.stores)
    work.bytes = work.bytes + iterations(store.index.vars()) * size_of(store.value->dtype);
  return work;
}

bool fits_32_bits(const Kernel& kernel, std::span<const int64_t> symbols) {
  // The margin is for counters that run past the end in a last, partial block.
  constexpr double kLimit = 0x1p31 - 0x1p24;
  const auto fits = [&](const auto& item) { return item.index.magnitude(symbols) < kLimit; };
  return graph::product(kernel.outer).evaluate(symbols) < kLimit &&
         graph::product(kernel.inner).evaluate(symbols) < kLimit &&
         std::ranges::all_of(kernel.stores, fits) &&
         std::ranges::all_of(kernel.expressions(), [&](Expr expr) { return fits(*expr); });
}

}  // namespace sluice::loop
