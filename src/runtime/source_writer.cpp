#include "runtime/source_writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/kernel_cache.h"
#include "support/error.h"

namespace sluice::runtime {
namespace {

using loop::Expr;
using loop::Op;
using Kind = loop::ExprNode::Kind;

std::string literal(Expr constant) {
  const std::string_view type = value_type(constant->dtype);
  if (const graph::Size* integer = constant->constant.integer()) {
    const int64_t value = integer->value();
    return value == INT64_MIN ? fmt::format("{}(1ULL << 63)", type)
                              : fmt::format("{}({})", type, value);
  }
  const double value = *constant->constant.real();
  if (std::isfinite(value)) return fmt::format("{}({:#})", type, value);
  return fmt::format("{}(bit_cast<f32>({:#x}u))", type, std::bit_cast<uint32_t>(float(value)));
}

// Whether an op on 16-bit floats can give an f32 that is not one of them.
bool needs_rounding(Expr expr) {
  if (expr->kind != Kind::kApply || !is_half(expr->dtype)) return false;
  constexpr Op kExact[] = {Op::kNeg,     Op::kAbs,   Op::kMaximum, Op::kMinimum, Op::kWhere,
                           Op::kBitcast, Op::kFloor, Op::kCeil,    Op::kTrunc,   Op::kRound};
  return std::ranges::count(kExact, expr->op) == 0;
}

// Whether a compiler does much better for knowing this second operand.
bool simplifies(Op op, Expr operand) {
  if (operand->kind != Kind::kConstant || !operand->constant.real()) return false;
  int exponent = 0;
  return op == Op::kPow ||
         (op == Op::kDiv && std::frexp(*operand->constant.real(), &exponent) == 0.5);
}

// For people who read a profile: the kind of kernel and its most telling ops.
std::string name_stem(const loop::Kernel& kernel) {
  std::string stem = kernel.is_attention()  ? "attention"
                     : kernel.contraction() ? "matmul"
                     : kernel.is_scan()     ? "scan"
                     : kernel.inner.empty() ? "pointwise"
                                            : "reduce";
  std::vector<Op> shown;
  for (const Expr expr : kernel.expressions()) {
    if (expr->kind != Kind::kApply || expr->op == Op::kCast) continue;
    if (shown.size() == 4 || std::ranges::count(shown, expr->op) != 0) continue;
    shown.push_back(expr->op);
    stem += fmt::format("_{}", expr->op);
  }
  return "sluice_" + stem;
}

bool is_inner(const loop::Store& store) { return (store.index.vars() & loop::kInnerVars) != 0; }

}  // namespace

std::string_view types_prelude() {
  return
#include "types.hpp.inc"
      ;
}

std::string_view ops_prelude() {
  return
#include "ops.hpp.inc"
      ;
}

std::string_view storage_type(DType dtype) {
  constexpr std::string_view kNames[] = {"b8",  "i8",  "i16", "i32",  "i64", "u8", "u16",
                                         "u32", "u64", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

std::string_view value_type(DType dtype) {
  return dtype == DType::kBool ? "bool" : is_half(dtype) ? "f32" : storage_type(dtype);
}

std::vector<Expr> Pass::roots() const {
  std::vector<Expr> roots;
  roots.reserve(reductions.size() + stores.size());
  for (const Expr reduction : reductions) roots.push_back(reduction->operands[0]);
  for (const loop::Store* store : stores) {
    if (store->value->kind == Kind::kScan) continue;
    std::ranges::copy(store->inputs(), std::back_inserter(roots));
  }
  return roots;
}

std::vector<Pass> plan_passes(const loop::Kernel& kernel,
                              const std::function<bool(Expr)>& worth_saving) {
  std::vector<Pass> passes(kernel.passes());
  for (const Expr expr : kernel.expressions()) {
    if (expr->kind == Kind::kReduce) passes[expr->phase - 1].reductions.push_back(expr);
    if (expr->kind == Kind::kScan) passes[0].reductions.push_back(expr);
  }
  for (const loop::Store& store : kernel.stores) {
    if (is_inner(store)) passes[store.value->phase].stores.push_back(&store);
  }

  std::unordered_map<Expr, Pass*> first_computed;
  for (Pass& pass : passes) {
    std::unordered_set<Expr> seen;
    const auto visit = [&](const auto& self, Expr expr) -> void {
      if (!(expr->vars & loop::kInnerVars) || !seen.insert(expr).second) return;
      Pass* first = first_computed.emplace(expr, &pass).first->second;
      if (first != &pass && worth_saving(expr)) {
        if (std::ranges::count(first->saved, expr) == 0) first->saved.push_back(expr);
        pass.restored.push_back(expr);
        return;
      }
      for (const Expr input : expr->inputs) self(self, input);
    };
    for (const Expr root : pass.roots()) visit(visit, root);
  }
  return passes;
}

std::vector<const loop::Store*> outer_stores(const loop::Kernel& kernel) {
  std::vector<const loop::Store*> stores;
  for (const loop::Store& store : kernel.stores) {
    if (!is_inner(store)) stores.push_back(&store);
  }
  return stores;
}

SourceWriter::SourceWriter(const loop::Kernel& kernel)
    : kernel_(kernel), buffers_(kernel.storages()) {}

void SourceWriter::append(int depth, std::string_view line) {
  blocks_[depth].text += fmt::format("{:{}}{}\n", "", 2 * depth + 2, line);
}

void SourceWriter::open(std::string header) { blocks_.push_back({std::move(header)}); }

void SourceWriter::close(std::string_view after) {
  const Block block = std::move(blocks_.back());
  blocks_.pop_back();
  for (const Expr expr : block.named) values_.erase(expr);
  std::string_view header = block.header;
  for (size_t end = 0; (end = header.find('\n')) != header.npos; header.remove_prefix(end + 1)) {
    append(depth(), header.substr(0, end));
  }
  line("{}{}{{", header, header.empty() ? "" : " ");
  blocks_.back().text += block.text;
  line("}}{}", after);
}

void SourceWriter::name_variable(int var, std::string name) {
  variables_[var] = {std::move(name), depth()};
}

void SourceWriter::define_variable(int var, const std::string& name, const std::string& formula) {
  line("const Index {} = {};", name, formula);
  name_variable(var, name);
}

void SourceWriter::name_value(Expr expr, std::string name) {
  values_[expr] = {std::move(name), depth()};
  blocks_.back().named.push_back(expr);
}

void SourceWriter::name_given(std::span<const Expr> roots,
                              const std::function<std::string(int64_t)>& name) {
  for (const Expr expr : loop::post_order(roots)) {
    if (expr->kind == Kind::kGiven) name_value(expr, name(expr->index.offset().value()));
  }
}

std::string SourceWriter::value(Expr expr) { return emit(expr).text; }

std::string SourceWriter::unrounded_value(Expr expr) {
  const Name& name = emit(expr);
  return name.unrounded.empty() ? name.text : name.unrounded;
}

const SourceWriter::Name& SourceWriter::emit(Expr expr) {
  if (const auto found = values_.find(expr); found != values_.end()) return found->second;
  if (expr->kind == Kind::kConstant) return values_[expr] = {constant(expr)};
  SLUICE_ASSERT(expr->kind <= Kind::kApply);  // The generator names the others.

  Name name;
  for (const Expr input : expr->inputs) name.depth = std::max(name.depth, emit(input).depth);
  expr->index.for_each_atom([&](const loop::Atom& atom) {
    if (atom.var >= 0) name.depth = std::max(name.depth, variables_[atom.var].depth);
  });
  const auto define = [&](const std::string& formula) {
    name.text = fresh_name("v");
    append(name.depth,
           fmt::format("const {} {} = {};", value_type(expr->dtype), name.text, formula));
  };
  define(formula(expr));
  if (needs_rounding(expr)) {
    name.unrounded = name.text;
    define(fmt::format("round_to<{}>({})", storage_type(expr->dtype), name.unrounded));
  }
  if (expr->kind == Kind::kChecked) {
    checks_indices_ = true;
    append(name.depth, fmt::format("failed |= {}is_outside({}, {});",
                                   expr->guard ? value(expr->guard) + " & " : "",
                                   value(expr->operands[0]), index(expr->index)));
  }
  blocks_[name.depth].named.push_back(expr);
  return values_[expr] = std::move(name);
}

std::string SourceWriter::constant(Expr expr) {
  const double* real = expr->constant.real();
  if (!passes_scalars_ || !real || value_type(expr->dtype) != "f32" || !std::isfinite(*real) ||
      *real == 0 || std::abs(*real) == 1)
    return literal(expr);
  const std::string name = fresh_name("c");
  const int64_t bits = std::bit_cast<uint32_t>(static_cast<float>(*real));
  append(0, fmt::format("const f32 {} = bit_cast<f32>(u32({}));", name, argument(bits)));
  return name;
}

std::string SourceWriter::formula(Expr expr) {
  switch (expr->kind) {
    case Kind::kIndex: return index(expr->index);
    case Kind::kNotNegative: return index(expr->index) + " >= 0";
    case Kind::kChecked:
      return fmt::format("position({}, {})", value(expr->operands[0]), index(expr->index));
    case Kind::kLoad: {
      const std::string load = fmt::format("load({})", address(*expr->buffer, expr->index));
      return expr->guard ? fmt::format("{} ? {} : 0", value(expr->guard), load) : load;
    }
    default: return application(expr);
  }
}

std::string SourceWriter::application(Expr expr) {
  std::vector<std::string> operands;
  operands.reserve(expr->operands.size());
  for (const Expr operand : expr->operands) {
    const bool is_spelled = !operands.empty() && simplifies(expr->op, operand);
    operands.push_back(is_spelled ? literal(operand) : value(operand));
  }
  if (expr->op == Op::kCast) {
    return fmt::format("op_cast<{}>({})", value_type(expr->dtype), operands[0]);
  }
  if (expr->op == Op::kBitcast) {
    const DType from = expr->operands[0]->dtype;
    if (is_half(from)) operands[0] = fmt::format("narrow<{}>({})", storage_type(from), operands[0]);
    const std::string bits =
        fmt::format("bit_cast<{}>({})", storage_type(expr->dtype), operands[0]);
    return is_half(expr->dtype) ? fmt::format("widen({})", bits) : bits;
  }
  return fmt::format("{}_{}({})", approximated_.contains(expr) ? "fast" : "op", expr->op,
                     fmt::join(operands, ", "));
}

std::string SourceWriter::index(const loop::Index& index) {
  std::vector<std::string> terms;
  for (const auto& [coefficient, atom] : index.terms()) {
    std::string term;
    if (atom->kind == loop::Atom::Kind::kVariable) {
      term = variables_[atom->var].text;
    } else if (atom->kind == loop::Atom::Kind::kIndirect) {
      term = fmt::format("Index({})", value(atom->value));
    } else {
      // A size of zero means that nothing is read, but the index is still computed.
      term = this->index(atom->base);
      if (atom->divisor != 1) {
        term = fmt::format("quot<Index>({}, {})", term, size(max(atom->divisor, 1)));
      }
      if (atom->extent) term = fmt::format("rem<Index>({}, {})", term, size(max(*atom->extent, 1)));
    }
    terms.push_back(coefficient == 1 ? term : size(coefficient) + " * " + term);
  }
  if (terms.empty() || index.offset() != 0) terms.push_back(size(index.offset()));
  return fmt::to_string(fmt::join(terms, " + "));
}

std::string SourceWriter::size(const graph::Size& size) {
  return size.is_constant() ? std::to_string(size.value()) : argument(size);
}

std::string SourceWriter::argument(const graph::Size& size) {
  const size_t number = std::ranges::find(sizes_, size) - sizes_.begin();
  if (number == sizes_.size()) sizes_.push_back(size);
  return fmt::format("s{}", number);
}

std::string SourceWriter::address(const loop::Buffer& buffer, const loop::Index& at) {
  const size_t number = std::ranges::find(buffers_, buffer.storage) - buffers_.begin();
  const bool is_part = passes_scalars_ && buffer.overwrites && at.offset() != 0 &&
                       kernel_.stores[0].buffer == &buffer;
  if (is_part)
    return fmt::format("p{} + {} + ({})", number, argument(at.offset()), index(at - at.offset()));
  return fmt::format("p{} + ({})", number, index(at));
}

std::string SourceWriter::pointer_type(size_t i) const {
  const bool written = std::ranges::any_of(kernel_.stores, [&](const loop::Store& store) {
    return store.buffer->storage == buffers_[i];
  });
  return fmt::format("{}{}*", written ? "" : "const ", storage_type(buffers_[i]->layout.dtype));
}

KernelCode SourceWriter::finish(std::string_view head, std::string_view parameters,
                                std::string_view prologue) {
  SLUICE_ASSERT(depth() == 0);
  const std::string rest = fmt::format("({}) {{\n{}{}}}\n", parameters, prologue, blocks_[0].text);
  const std::string name =
      fmt::format("{}_{}", name_stem(kernel_), digest(std::string(head) + rest));
  return {name, fmt::format("{} {}{}", head, name, rest), buffers_, sizes_};
}

}  // namespace sluice::runtime
