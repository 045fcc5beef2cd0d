#include "loop/split.h"

#include <algorithm>

#include "support/rounding.h"

namespace sluice::loop {
namespace {

// Pieces start on a multiple of this, so that wide loads stay aligned.
constexpr int64_t kPieceAlignment = 16;
constexpr int64_t kMostBlockElements = 1 << 18;

int64_t wanted_pieces(const Program& program, const Kernel& kernel, const Target& target) {
  // How many columns one block or task reduces, and how much work makes one worth starting.
  const int64_t columns = kernel.by_column ? 256 : 1;
  const int64_t least_elements = target.is_gpu ? 1 << 14 : 1 << 16;
  const int64_t wanted_tasks = target.is_gpu ? 8 * target.workers : 4 * (target.workers - 1);
  const int64_t rows = std::max<int64_t>(program.hint(kernel.outer[0]), 1);
  const int64_t length = program.hint(kernel.inner[0]);
  const int64_t tasks = ceil_div(rows, columns);
  const int64_t elements = length * std::min(rows, columns);
  // A GPU's blocks must be short too, or the kernel couldn't run in slices.
  const int64_t for_slices = target.is_gpu && kernel.by_column ? elements / kMostBlockElements : 0;
  const int64_t pieces =
      std::min(std::max(wanted_tasks / tasks, for_slices), elements / least_elements);
  // A few pieces don't pay for the second kernel, unless each is long.
  return pieces < 2 || (pieces < 4 && length < 2048) ? 1 : pieces;
}

// Equal pieces need no bounds test, so a nearby divisor is better.
int64_t nearby_divisor(const Size& length, int64_t pieces, const Size& unit) {
  for (int64_t candidate = pieces; 2 * candidate > pieces && candidate > 1; --candidate) {
    if (exact_quotient(length, unit * candidate)) return candidate;
  }
  return pieces;
}

Shape loops_of(const Kernel& kernel, int var, const Size& extent) {
  const Index whole = Index::variable(var, extent);
  // The places, ascending, where digits cut the variable. Each divides the next, and `extent`.
  Shape cuts = {1, extent};
  const auto add = [&](const Size& cut) {
    if (cuts.size() > 8 || std::ranges::count(cuts, cut) != 0) return;
    for (auto next = cuts.begin() + 1; next != cuts.end(); ++next) {
      if (!exact_quotient(cut, next[-1]) || !exact_quotient(*next, cut)) continue;
      cuts.insert(next, cut);
      return;
    }
  };
  const auto visit = [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::kDigit || atom.base != whole) return;
    add(atom.divisor);
    if (atom.extent) add(atom.divisor * *atom.extent);
  };
  for (const Store& store : kernel.stores) store.index.for_each_atom(visit);
  for (const Expr expr : kernel.expressions()) expr->index.for_each_atom(visit);
  Shape loops;
  for (size_t i = cuts.size() - 1; i > 0; --i)
    loops.push_back(*exact_quotient(cuts[i], cuts[i - 1]));
  return loops;
}

}  // namespace

bool needs_one_pass(const Program& program, const Kernel& kernel, const Target& target) {
  const int64_t longest_unsplit = kernel.by_column ? 1 << 10 : 1 << 18;
  return program.hint(kernel.inner[0]) > longest_unsplit &&
         wanted_pieces(program, kernel, target) > 1;
}

std::vector<Kernel> split_reduction(Program& program, Kernel kernel, const Target& target) {
  if (kernel.inner.empty() || kernel.is_scan() || kernel.passes() > 1) return {kernel};
  const Size rows = kernel.outer[0];
  const Size length = kernel.inner[0];
  int64_t pieces = wanted_pieces(program, kernel, target);
  if (pieces == 1) return {kernel};

  // On a CPU, a piece of whole inner loops needs no division for each element, and so vectorises.
  const Size innermost = loops_of(kernel, kFirstInnerVar, length).back();
  const bool keeps_loops = !target.is_gpu && innermost.is_constant() &&
                           program.hint(length) >= 4 * pieces * innermost.value();
  const Size unit = keeps_loops ? innermost : kPieceAlignment;
  pieces = nearby_divisor(length, pieces, unit);
  const Size piece_length = ceil_div(length, unit * pieces) * unit;
  Kernel first{{rows * pieces}, {piece_length}, kernel.by_column, {}, kernel.nodes};
  Kernel second{{rows}, {pieces}, rows != 1, {}, kernel.nodes};
  const Index task = variables(first.outer)[0];
  const Indices piece_and_row = unflatten(task, {pieces, rows});
  const Index column = piece_and_row[0] * piece_length + variables(first.inner, kFirstInnerVar)[0];
  const Expr inside = ops::in_range(column, length);
  Rewriter into_first({{0, piece_and_row[1]}, {kFirstInnerVar, column}});

  const Index partial_index =
      variables(second.inner, kFirstInnerVar)[0] * rows + variables(second.outer)[0];
  Rewriter into_second(Indices{}, [&](Expr expr) {
    if (expr->kind != ExprNode::Kind::kReduce) return expr;
    Buffer& partial = program.add_buffer({expr->dtype, first.outer, {1}});
    const Expr term =
        ops::masked(inside, into_first(expr->operands[0]), ops::identity(expr->op, expr->dtype));
    first.stores.push_back({&partial, task, ops::fold(expr->kind, expr->op, term)});
    return ops::fold(expr->kind, expr->op, ops::load(partial, partial_index));
  });

  for (Store& store : kernel.stores) {
    if (store.index.vars() & kInnerVars) {
      const Expr zero = ops::constant(0, store.value->dtype);
      first.stores.push_back({store.buffer, into_first(store.index),
                              ops::masked(inside, into_first(store.value), zero),
                              inside->kind == ExprNode::Kind::kConstant ? nullptr : inside});
    } else {
      store.value = into_second(store.value);
      second.stores.push_back(store);
    }
  }
  return {first, second};
}

void nest_loops(Kernel& kernel) {
  std::unordered_map<int, Index> replacements;
  for (const auto& [loops, var] : {std::pair(&kernel.outer, 0), {&kernel.inner, kFirstInnerVar}}) {
    if (loops->empty()) continue;
    const ComputedBuffer* contraction = kernel.contraction();
    *loops = contraction ? contraction->ranges : loops_of(kernel, var, loops->front());
    replacements[var] = flatten(variables(*loops, var), *loops);
  }
  kernel.substitute(std::move(replacements));
}

}  // namespace sluice::loop
