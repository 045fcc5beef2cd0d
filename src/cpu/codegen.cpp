#include "cpu/codegen.h"

#include <algorithm>
#include <map>

#include "runtime/source_writer.h"
#include "support/error.h"

namespace sluice::cpu {
namespace {

using graph::Size;
using loop::Expr;
using loop::Op;
using loop::Store;
using runtime::value_type;

// How much of the innermost outer loop one task takes.
constexpr int64_t kPointwiseBlock = 4096;
constexpr int64_t kColumnBlock = 256;
constexpr int64_t kTransposeBlock = 64;
// Longer rows don't stay in the first-level cache, and don't belong on the stack.
constexpr int64_t kMaxSavedRow = 1 << 13;
constexpr int kMaxSavedValues = 4;
// The set-up of a vector reduction costs more than a shorter row.
constexpr int64_t kMinVectorRow = 16;

// How a reduction is held while it runs, so that it is both accurate and vectorised.
class Accumulator {
 public:
  Accumulator(Expr fold, std::string name) : fold_(fold), name_(std::move(name)) {}

  const std::string& name() const { return name_; }

  std::string_view type() const {
    const bool wide = size_of(fold_->dtype) == 8;
    if (is_arithmetic()) return is_floating(fold_->dtype) ? "f64" : wide ? "u64" : "u32";
    if (is_floating(fold_->dtype)) return wide ? "i64" : "i32";
    return fold_->dtype == DType::kBool ? "i32" : value_type(fold_->dtype);
  }

  std::string lift(const std::string& value) const {
    if (!uses_keys()) return fmt::format("{}({})", type(), value);
    const int64_t highest = size_of(fold_->dtype) == 8 ? INT64_MAX : INT32_MAX;
    return fmt::format("order_key<{}>({}, {})", type(), value,
                       fold_->op == Op::kMaximum ? highest : -highest);
  }

  std::string update(const std::string& place, const std::string& value) const {
    if (is_arithmetic()) return fmt::format("{} {}= {};", place, symbol(), lift(value));
    return fmt::format("{0} = {1}({0}, {2});", place,
                       fold_->op == Op::kMaximum ? "larger" : "smaller", lift(value));
  }

  std::string result(const std::string& place) const {
    return fmt::format(fmt::runtime(uses_keys() ? "from_order_key<{}>({})" : "{}({})"),
                       value_type(fold_->dtype), place);
  }

  // As OpenMP's reduction clause has it.
  std::string_view symbol() const {
    if (is_arithmetic()) return fold_->op == Op::kAdd ? "+" : "*";
    return fold_->op == Op::kMaximum ? "max" : "min";
  }

 private:
  bool is_arithmetic() const { return fold_->op == Op::kAdd || fold_->op == Op::kMul; }
  bool uses_keys() const { return !is_arithmetic() && is_floating(fold_->dtype); }

  Expr fold_;
  std::string name_;
};

bool has_slow_inner_op(Expr root) {
  return std::ranges::any_of(post_order(root), [&](Expr expr) {
    return expr->op >= Op::kExp && expr->op <= Op::kAtan2 && (expr->vars & loop::kInnerVars) &&
           expr->phase == root->phase;
  });
}

// Where all lanes of a load share its guard, as at a pool's edge, it reads the buffer's first
// elements in place of none. GCC doesn't vectorise such a guard, and the value is discarded anyway.
loop::Kernel without_uniform_guards(loop::Kernel kernel) {
  if (!kernel.inner.empty()) return kernel;
  const int var = std::ssize(kernel.outer) - 1;
  const Size& lanes = kernel.outer[var];
  const auto starts_with_enough = [&](const loop::FixedLayout& layout) {
    const size_t axis = std::ranges::find(layout.strides, Size(1)) - layout.strides.begin();
    return axis < layout.sizes.size() && loop::known_at_most(lanes, layout.sizes[axis]) &&
           loop::known_at_most(1, graph::product(layout.sizes));
  };
  loop::Rewriter rewrite(loop::Indices{}, [&](Expr expr) {
    if (!expr->buffer || !expr->guard || (expr->guard->vars & loop::var_bit(var))) return expr;
    if (expr->index.stride(var) != 1 || !expr->index.is_linear_in(var)) return expr;
    if (!starts_with_enough(expr->buffer->layout)) return expr;
    const loop::Index lane = loop::Index::variable(var, lanes);
    const Expr start = loop::ops::where(expr->guard, loop::ops::index_value(expr->index - lane),
                                        loop::ops::constant(0, DType::kInt64));
    return loop::ops::load(*expr->buffer, loop::Index::indirect(start, INT64_MAX / 2) + lane);
  });
  for (Store& store : kernel.stores) store.value = rewrite(store.value);
  return kernel;
}

// A task is one row of a reduction; or else one block of the innermost outer loop, whose
// iterations are then the vector's lanes.
class Generator {
 public:
  Generator(const loop::Kernel& kernel, std::span<const int64_t> hints)
      : kernel_(kernel), hints_(hints), out_(kernel) {
    const bool short_rows = hint(graph::product(kernel.inner)) < kMinVectorRow;
    lanes_are_outer_ = kernel.inner.empty() || kernel.by_column || short_rows;
    for (const Expr expr : kernel.expressions())
      checks_ |= expr->kind == loop::ExprNode::Kind::kChecked;
    serial_ = kernel.stores[0].may_collide;
  }

  runtime::KernelCode run() {
    out_.line("int failed = 0;");
    out_.open("for (Index task = begin; task < end; ++task)");
    const Size tasks = decode_task();
    write_passes();
    across_lanes([&] { write_stores(runtime::outer_stores(kernel_)); });
    out_.close();
    out_.line("return failed;");

    std::string prologue;
    const size_t buffers = out_.buffers().size();
    for (size_t i = 0; i < buffers; ++i) {
      prologue +=
          fmt::format("  {0} __restrict__ p{1} = ({0})arguments[{1}];\n", out_.pointer_type(i), i);
    }
    for (size_t i = 0; i < out_.sizes().size(); ++i) {
      prologue += fmt::format("  const Index s{} = arguments[{}];\n", i, buffers + i);
    }
    runtime::KernelCode code =
        out_.finish("extern \"C\" int", "const i64* arguments, Index begin, Index end", prologue);
    code.tasks = tasks;
    code.serial = serial_;
    return code;
  }

 private:
  int64_t hint(const Size& size) const { return size.evaluate(hints_); }
  int lane_var() const { return std::ssize(kernel_.outer) - 1; }

  // An outer loop that some load runs along, while the lanes stride across it.
  std::optional<int> transposed_loop() const {
    for (const Expr expr : kernel_.expressions()) {
      if (!expr->buffer || hint(expr->index.stride(lane_var())) < 16) continue;
      for (int var = 0; var < lane_var(); ++var) {
        if (expr->index.stride(var) == 1) return var;
      }
    }
    return {};
  }

  // Names the outer variables, or the lanes' block, and gives the number of tasks.
  Size decode_task() {
    graph::Shape extents = kernel_.outer;
    loop::AxisOrder order = loop::row_major_order(extents.size());
    if (lanes_are_outer_) {
      block_ = kernel_.inner.empty() ? kPointwiseBlock : kColumnBlock;
      // Tasks that follow one another then share the cache lines of that load.
      if (const std::optional<int> var = transposed_loop()) {
        block_ = kTransposeBlock;
        std::rotate(order.begin() + *var, order.begin() + *var + 1, order.end());
      }
      extents.back() = ceil_div(extents.back(), block_);
    }
    const graph::Shape ordered = loop::permuted(extents, order);
    Size tasks = graph::product(extents);
    out_.name_variable(loop::kOuterLaneVar, "task");
    const auto digits = unflatten(loop::Index::variable(loop::kOuterLaneVar, tasks), ordered);
    for (size_t i = 0; i < order.size(); ++i) {
      if (lanes_are_outer_ && order[i] == lane_var()) {
        name_block(digits[i] * Size(block_));
      } else {
        out_.line("const Index i{} = {};", order[i], out_.index(digits[i]));
        out_.name_variable(order[i], fmt::format("i{}", order[i]));
      }
    }
    return tasks;
  }

  void name_block(const loop::Index& first) {
    const Size& extent = kernel_.outer.back();
    out_.line("const Index first = {};", out_.index(first));
    if (loop::known_at_most(extent, block_) || loop::exact_quotient(extent, block_)) {
      out_.line("const Index lanes = {};", out_.size(min(extent, block_)));
    } else {
      out_.line("const Index lanes = least<Index>({} - first, {});", out_.size(extent), block_);
    }
  }

  std::string simd_pragma(std::string clauses = "") const {
    if (checks_) clauses += " reduction(|:failed)";
    return serial_ ? "" : fmt::format("#pragma omp simd{}\n", clauses);
  }

  // Writes `body` once for each outer lane, with the finished reductions in scope.
  void across_lanes(const std::function<void()>& body) {
    if (!lanes_are_outer_) return body();
    out_.open(simd_pragma() + "for (Index lane = 0; lane < lanes; ++lane)");
    out_.line("const Index i{} = first + lane;", lane_var());
    out_.name_variable(lane_var(), fmt::format("i{}", lane_var()));
    for (const auto& [fold, total] : finished_)
      out_.name_value(fold, total.result(place_of(total)));
    body();
    out_.close();
  }

  std::string place_of(const Accumulator& total) const {
    return lanes_are_outer_ ? total.name() + "[lane]" : total.name();
  }

  void write_passes() {
    const std::optional<int64_t> length = graph::product(kernel_.inner).constant();
    const bool can_save = !lanes_are_outer_ && length && *length <= kMaxSavedRow;
    const auto worth_saving = [&](Expr expr) {
      if (saved_.contains(expr)) return true;
      if (!can_save || saved_.size() == kMaxSavedValues || !has_slow_inner_op(expr)) return false;
      saved_[expr] = out_.fresh_name("saved");
      out_.line("{} {}[{}];", value_type(expr->dtype), saved_[expr], *length);
      return true;
    };
    for (const runtime::Pass& pass : runtime::plan_passes(kernel_, worth_saving)) write_pass(pass);
  }

  Accumulator start(Expr fold) {
    Accumulator total(fold, out_.fresh_name("total"));
    const std::string nothing = total.lift(out_.value(loop::ops::identity(fold->op, fold->dtype)));
    if (lanes_are_outer_) {
      out_.line("{} {}[{}];", total.type(), total.name(), block_);
      out_.line("for (Index lane = 0; lane < lanes; ++lane) {} = {};", place_of(total), nothing);
    } else {
      out_.line("{} {} = {};", total.type(), total.name(), nothing);
    }
    return total;
  }

  void write_pass(const runtime::Pass& pass) {
    std::vector<std::pair<Expr, Accumulator>> running;
    std::string clauses;
    for (const Expr fold : pass.reductions) {
      const Accumulator& total = running.emplace_back(fold, start(fold)).second;
      clauses += fmt::format(" reduction({}:{})", total.symbol(), total.name());
    }
    for (size_t i = 0; i < kernel_.inner.size(); ++i) {
      const bool is_vector =
          i + 1 == kernel_.inner.size() && !lanes_are_outer_ && !kernel_.is_scan();
      out_.open(fmt::format("{0}for (Index r{1} = 0; r{1} < {2}; ++r{1})",
                            is_vector ? simd_pragma(clauses) : "", i, out_.size(kernel_.inner[i])));
      out_.name_variable(loop::kFirstInnerVar + i, fmt::format("r{}", i));
    }
    across_lanes([&] {
      const auto slot = [&](Expr expr) {
        const auto position =
            flatten(loop::variables(kernel_.inner, loop::kFirstInnerVar), kernel_.inner);
        return fmt::format("{}[{}]", saved_.at(expr), out_.index(position));
      };
      for (const Expr expr : pass.restored) out_.name_value(expr, slot(expr));
      for (const auto& [fold, total] : running) {
        out_.line("{}", total.update(place_of(total), out_.value(fold->operands[0])));
        if (kernel_.is_scan()) out_.name_value(fold, total.result(place_of(total)));
      }
      for (const Expr expr : pass.saved) out_.line("{} = {};", slot(expr), out_.value(expr));
      write_stores(pass.stores);
    });
    for (size_t i = 0; i < kernel_.inner.size(); ++i) out_.close();

    for (const auto& [fold, total] : running) {
      if (lanes_are_outer_) {
        finished_.emplace_back(fold, total);
      } else {
        const std::string name = out_.fresh_name("v");
        out_.line("const {} {} = {};", value_type(fold->dtype), name, total.result(total.name()));
        out_.name_value(fold, name);
      }
    }
  }

  void write_stores(const std::vector<const Store*>& stores) {
    // Every load comes before any store, which may overwrite an input.
    for (const Store* store : stores) {
      for (const Expr input : store->inputs()) out_.value(input);
    }
    for (const Store* store : stores) {
      const std::string address = out_.address(*store->buffer, store->index);
      std::string value = out_.unrounded_value(store->value);
      if (store->combine)
        value = fmt::format("op_{}(load({}), {})", *store->combine, address, value);
      const std::string condition =
          store->guard ? fmt::format("if ({}) ", out_.value(store->guard)) : "";
      out_.line("{}store({}, {});", condition, address, value);
    }
  }

  const loop::Kernel& kernel_;
  std::span<const int64_t> hints_;
  runtime::SourceWriter out_;
  bool lanes_are_outer_ = false;
  bool checks_ = false;
  bool serial_ = false;
  int64_t block_ = 1;
  std::map<Expr, std::string> saved_;
  std::vector<std::pair<Expr, Accumulator>> finished_;
};

}  // namespace

runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints) {
  return Generator(without_uniform_guards(kernel), hints).run();
}

std::string prelude() {
  constexpr std::string_view kOwn =
#include "prelude.hpp.inc"
      ;
  return fmt::format("{}\n{}\n{}\n", runtime::types_prelude(), kOwn, runtime::ops_prelude());
}

}  // namespace sluice::cpu
