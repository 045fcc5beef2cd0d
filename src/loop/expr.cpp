#include "loop/expr.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "graph/hash.h"
#include "loop/program.h"
#include "support/error.h"

namespace sluice::loop {
namespace {

using graph::hash_of;
using ExprKind = ExprNode::Kind;

thread_local ExprPool* current_pool = nullptr;

struct ByStructure {
  size_t operator()(const Atom& atom) const {
    return hash_of(atom.var, atom.base.hash(), atom.divisor.hash(), atom.value,
                   atom.extent ? atom.extent->hash() : 0);
  }
  bool operator()(const Atom& a, const Atom& b) const {
    const auto key = [](const Atom& x) {
      return std::tie(x.kind, x.var, x.value, x.base, x.divisor, x.extent);
    };
    return key(a) == key(b);
  }

  size_t operator()(const ExprNode& node) const {
    const double* real = node.constant.real();
    size_t hash = hash_of(node.op, node.dtype, node.index.hash(), node.buffer, node.guard,
                          real ? std::bit_cast<size_t>(*real) : node.constant.integer()->hash());
    for (const Expr operand : node.operands) hash = hash_of(hash, operand);
    return hash;
  }
  bool operator()(const ExprNode& a, const ExprNode& b) const {
    const auto key = [](const ExprNode& x) {
      return std::tie(x.kind, x.dtype, x.op, x.operands, x.index, x.buffer, x.constant, x.guard);
    };
    return key(a) == key(b);
  }
};

std::optional<bool> known_truth(Expr expr) {
  if (expr->kind != ExprKind::kConstant || expr->dtype != DType::kBool) return {};
  return *expr->constant.integer() != 0;
}

// Interns a node, unless one of a few identities gives a simpler one.
Expr make(ExprNode node) {
  if (node.guard && known_truth(node.guard)) {
    if (!*known_truth(node.guard)) return ops::constant(0, node.dtype);
    node.guard = nullptr;
  }
  if (node.kind == ExprKind::kNotNegative) {
    const auto lowest = node.index.lowest();
    const auto highest = node.index.highest();
    if (lowest && lowest->known_nonnegative()) return ops::constant(1, DType::kBool);
    if (highest && known_at_most(*highest, -1)) return ops::constant(0, DType::kBool);
    node.index = with_same_sign(node.index);
  }
  if (node.kind == ExprKind::kApply) {
    const std::vector<Expr>& x = node.operands;
    if (node.op == Op::kWhere && known_truth(x[0])) return *known_truth(x[0]) ? x[1] : x[2];
    if (node.op == Op::kAnd && known_truth(x[0])) return *known_truth(x[0]) ? x[1] : x[0];
    if (node.op == Op::kAnd && known_truth(x[1])) return *known_truth(x[1]) ? x[0] : x[1];
    if (node.op == Op::kOr && known_truth(x[0])) return *known_truth(x[0]) ? x[0] : x[1];
    if (node.op == Op::kOr && known_truth(x[1])) return *known_truth(x[1]) ? x[1] : x[0];
    if (node.op == Op::kNot && known_truth(x[0]))
      return ops::constant(int{!*known_truth(x[0])}, DType::kBool);
  }
  return ExprPool::current().intern(std::move(node));
}

}  // namespace

struct ExprPool::Tables {
  std::unordered_set<Atom, ByStructure, ByStructure> atoms;
  std::unordered_set<ExprNode, ByStructure, ByStructure> nodes;
};

ExprPool::Scope::Scope(ExprPool& pool) : previous_(std::exchange(current_pool, &pool)) {}
ExprPool::Scope::~Scope() { current_pool = previous_; }

ExprPool::ExprPool() : tables_(std::make_unique<Tables>()) {}
ExprPool::~ExprPool() = default;

ExprPool& ExprPool::current() {
  if (!current_pool) fail("loop IR can be built only while a graph is being lowered");
  return *current_pool;
}

const Atom* ExprPool::intern(Atom atom) {
  atom.serial = std::ssize(tables_->atoms);
  atom.vars = atom.value ? atom.value->vars : atom.var >= 0 ? var_bit(atom.var) : atom.base.vars();
  return &*tables_->atoms.insert(std::move(atom)).first;
}

Expr ExprPool::intern(ExprNode node) {
  if (const auto found = tables_->nodes.find(node); found != tables_->nodes.end()) return &*found;
  node.inputs = node.operands;
  if (node.guard) node.inputs.push_back(node.guard);
  node.index.for_each_atom([&](const Atom& atom) {
    if (atom.value) node.inputs.push_back(atom.value);
  });
  node.vars = node.index.vars();
  node.phase = 0;
  for (const Expr input : node.inputs) {
    node.vars |= input->vars;
    node.phase = std::max(node.phase, input->phase);
  }
  if (node.kind == ExprKind::kReduce) {
    node.vars = (node.vars & ~kInnerVars) | var_bit(kOuterLaneVar);
    ++node.phase;
  }
  if (node.kind == ExprKind::kDot) node.vars &= ~var_bit(kDepthVar);
  if (node.kind == ExprKind::kAttend) node.vars &= ~kInnerVars;
  return &*tables_->nodes.insert(std::move(node)).first;
}

namespace ops {

Expr constant(const Scalar& value, DType dtype) {
  const Size* integer = value.integer();
  if (integer && !integer->is_constant()) return cast(index_value(*integer), dtype);
  const Tensor element = (integer ? Tensor::of<int64_t>({}, {integer->value()})
                                  : Tensor::of<double>({}, {*value.real()}))
                             .cast(dtype);
  const Scalar exact = is_floating(dtype) ? Scalar(element.to_vector<double>()[0])
                                          : Scalar(element.to_vector<int64_t>()[0]);
  return make({.kind = ExprKind::kConstant, .dtype = dtype, .constant = exact});
}

Expr index_value(const Index& index) {
  return make({.kind = ExprKind::kIndex, .dtype = DType::kInt64, .index = index});
}

Expr in_range(const Index& index, const Size& extent) {
  const auto not_negative = [](const Index& value) {
    return make({.kind = ExprKind::kNotNegative, .dtype = DType::kBool, .index = value});
  };
  return apply(Op::kAnd, {not_negative(index), not_negative(Index(extent - 1) - index)});
}

Expr load(const Buffer& buffer, const Index& index, Expr guard) {
  return make({.kind = ExprKind::kLoad,
               .dtype = buffer.layout.dtype,
               .index = index,
               .buffer = &buffer,
               .guard = guard});
}

Expr apply(Op op, std::vector<Expr> operands) {
  const graph::OpInfo& row = info(op);
  if (row.form < graph::Form::kMap || row.form > graph::Form::kSelect) {
    fail("{}: not an element-wise primitive", op);
  }
  if (std::ssize(operands) != row.min_operands) {
    fail("{}: takes {} operands, got {}", op, row.min_operands, operands.size());
  }
  const DType dtype = operands.back()->dtype;
  for (size_t i = 0; i < operands.size(); ++i) {
    const DType wanted = op == Op::kWhere && i == 0 ? DType::kBool : dtype;
    if (operands[i]->dtype != wanted) {
      fail("{}: operand {} must be {}, got {}", op, i, wanted, operands[i]->dtype);
    }
  }
  if (!in_domain(dtype, row.domain)) fail("{}: not defined on {}", op, dtype);
  const DType result = row.form == graph::Form::kCompare ? DType::kBool : dtype;
  return make({.kind = ExprKind::kApply, .dtype = result, .op = op, .operands = operands});
}

Expr cast(Expr value, DType dtype) {
  if (value->dtype == dtype) return value;
  return make({.kind = ExprKind::kApply, .dtype = dtype, .op = Op::kCast, .operands = {value}});
}

Expr bitcast(Expr value, DType dtype) {
  if (size_of(value->dtype) != size_of(dtype)) {
    fail("bitcast: {} and {} differ in width", value->dtype, dtype);
  }
  return make({.kind = ExprKind::kApply, .dtype = dtype, .op = Op::kBitcast, .operands = {value}});
}

Expr where(Expr condition, Expr then, Expr otherwise) {
  return apply(Op::kWhere, {condition, then, otherwise});
}

Expr guarded(Expr condition, Expr value) {
  Rewriter guard_accesses(Indices{}, [&](Expr expr) {
    if (expr->kind != ExprKind::kLoad && expr->kind != ExprKind::kChecked) return expr;
    ExprNode node = *expr;
    node.guard = node.guard ? apply(Op::kAnd, {condition, node.guard}) : condition;
    return make(std::move(node));
  });
  return guard_accesses(value);
}

Expr masked(Expr condition, Expr value, Expr otherwise) {
  return where(condition, guarded(condition, value), otherwise);
}

Index indirect(Expr value, const Size& extent) {
  if (!is_integer(value->dtype)) fail("an index must be an integer, got {}", value->dtype);
  if (value->kind == ExprKind::kIndex && known_truth(in_range(value->index, extent)) == true) {
    return value->index;
  }
  const Expr checked = make({.kind = ExprKind::kChecked,
                             .dtype = DType::kInt64,
                             .operands = {cast(value, DType::kInt64)},
                             .index = extent});
  return Index::indirect(checked, extent);
}

Expr fold(ExprKind kind, Op op, Expr value) {
  return make({.kind = kind, .dtype = value->dtype, .op = op, .operands = {value}});
}

Expr dot(Expr left, Expr right, const Size& depth) {
  return make({.kind = ExprKind::kDot,
               .dtype = DType::kFloat32,
               .operands = {left, right},
               .index = depth});
}

Expr attend(Op op, std::vector<Expr> operands, const Size& columns, DType dtype) {
  return make({.kind = ExprKind::kAttend,
               .dtype = dtype,
               .op = op,
               .operands = std::move(operands),
               .index = columns});
}

Expr given(const Index& number) {
  return make({.kind = ExprKind::kGiven, .dtype = DType::kFloat32, .index = number});
}

Expr identity(Op op, DType dtype) {
  if (op == Op::kAdd || op == Op::kMul) return constant(op == Op::kMul ? 1 : 0, dtype);
  const auto reducer = op == Op::kMaximum ? graph::Reducer::kMax : graph::Reducer::kMin;
  return constant(identity_of(reducer, dtype), dtype);
}

}  // namespace ops

std::vector<Expr> post_order(std::span<const Expr> roots) {
  std::vector<Expr> order;
  std::unordered_set<Expr> seen;
  const auto visit = [&](const auto& self, Expr expr) -> void {
    if (!seen.insert(expr).second) return;
    for (const Expr input : expr->inputs) self(self, input);
    order.push_back(expr);
  };
  for (const Expr root : roots) visit(visit, root);
  return order;
}

Rewriter::Rewriter(const Indices& replacements, Rule rule) : rule_(std::move(rule)) {
  for (int var = 0; var < std::ssize(replacements); ++var) replacements_[var] = replacements[var];
}

Expr Rewriter::operator()(Expr expr) {
  if (!expr) return nullptr;
  if (const auto found = done_.find(expr); found != done_.end()) return found->second;
  ExprNode node = *expr;
  for (Expr& operand : node.operands) operand = (*this)(operand);
  node.guard = (*this)(node.guard);
  node.index = (*this)(node.index);
  const Expr rebuilt = make(std::move(node));
  return done_[expr] = rule_ ? rule_(rebuilt) : rebuilt;
}

Index Rewriter::operator()(const Index& index) {
  return index.map([&](const Atom& atom) {
    if (atom.value) return Index::indirect((*this)(atom.value), *atom.extent);
    const auto found = replacements_.find(atom.var);
    return found == replacements_.end() ? Index(&atom) : found->second;
  });
}

}  // namespace sluice::loop
