#include "cpu/codegen.h"

#include <algorithm>
#include <map>

#include "cpu/accumulator.h"
#include "cpu/attention.h"
#include "runtime/source_writer.h"
#include "support/error.h"

namespace sluice::cpu {
namespace {

using graph::Size;
using loop::Expr;
using loop::Op;
using loop::Store;
using runtime::value_type;
using Totals = std::vector<Accumulator>;

// How much of the innermost outer loop one task takes.
constexpr int64_t kPointwiseBlock = 4096;
constexpr int64_t kColumnBlock = 256;
constexpr int64_t kTransposeBlock = 64;
// Longer rows don't stay in the first-level cache, and don't belong on the stack.
constexpr int64_t kMaxSavedRow = 1 << 13;
constexpr size_t kMaxHoistedValues = 16;
constexpr int kMaxSavedValues = 4;
// The set-up of a vector reduction costs more than a shorter row.
constexpr int64_t kMinVectorRow = 16;
constexpr int64_t kShortLoop = 4;
// Columns are read fastest a page of each row at a time, and several rows at once.
constexpr int64_t kJoinedColumnBlocks = 4;
constexpr int64_t kRowsAtOnce = 8;
// A row's later passes find it in the cache, and would leave memory idle. So one of them runs in
// strips, and between those fetches the next row. The second-level cache must hold three rows.
constexpr int64_t kStrip = 32;
constexpr int64_t kMinFetchedRow = 1 << 8;
constexpr int64_t kMaxFetchedRow = 1 << 15;
// Neither pays for a kernel that moves less than this.
constexpr int64_t kMinStreamedBytes = 1 << 18;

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
    out_.pass_scalars();
    const bool short_rows = hint(graph::product(kernel.inner)) < kMinVectorRow;
    lanes_are_outer_ = kernel.inner.empty() || kernel.by_column || short_rows;
    for (const Expr expr : kernel.expressions())
      checks_ |= expr->kind == loop::ExprNode::Kind::kChecked;
    serial_ = kernel.stores[0].may_collide;
    streams_ = !kernel.inner.empty() && !kernel.is_scan() && !serial_ &&
               work_of(kernel, hints).bytes >= kMinStreamedBytes;
  }

  runtime::KernelCode run() {
    out_.line("int failed = 0;");
    out_.open("for (Index task = begin; task < end; ++task)");
    const Size tasks = kernel_.is_attention() ? write_attention(kernel_, out_) : write_task();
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
  // The last loop, unless that is as short as a pixel's colours and the one before it is long.
  int lane_var() const {
    const int last = std::ssize(kernel_.outer) - 1;
    const bool is_short =
        kernel_.inner.empty() && !serial_ && last > 0 && kernel_.outer[last].is_constant() &&
        hint(kernel_.outer[last]) <= kShortLoop && hint(kernel_.outer[last - 1]) >= kMinVectorRow;
    return last - is_short;
  }
  int row_var() const { return loop::kFirstInnerVar + std::ssize(kernel_.inner) - 1; }
  bool sums_columns() const { return streams_ && kernel_.by_column && kernel_.passes() == 1; }

  // Gives the number of tasks.
  Size write_task() {
    const Size tasks = decode_task();
    write_passes();
    across_lanes([&] { write_stores(runtime::outer_stores(kernel_)); });
    if (most_lanes_ > block_) out_.line("task += (lanes - 1) / {};", block_);
    return tasks;
  }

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
      const bool joins =
          sums_columns() && order.back() == lane_var() && hint(extents.back()) > block_;
      most_lanes_ = joins ? kJoinedColumnBlocks * block_ : block_;
      extents[lane_var()] = ceil_div(extents[lane_var()], block_);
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
    const Size& extent = kernel_.outer[lane_var()];
    out_.line("const Index first = {};", out_.index(first));
    if (most_lanes_ > block_) {
      out_.line(
          "const Index lanes = least<Index>({} - first, least<Index>({} * (end - task), {}));",
          out_.size(extent), block_, most_lanes_);
    } else if (loop::known_at_most(extent, block_) || loop::exact_quotient(extent, block_)) {
      out_.line("const Index lanes = {};", out_.size(min(extent, block_)));
    } else {
      out_.line("const Index lanes = least<Index>({} - first, {});", out_.size(extent), block_);
    }
  }

  std::string simd_pragma(const Totals& totals = {}) const {
    std::string clauses = checks_ ? " reduction(|:failed)" : "";
    for (const Accumulator& total : totals) {
      clauses += fmt::format(" reduction({}:{})", total.symbol(), total.name());
    }
    return serial_ ? "" : fmt::format("#pragma omp simd{}\n", clauses);
  }

  // Writes `body` once for each outer lane, with the finished reductions in scope.
  void across_lanes(const std::function<void()>& body) {
    if (!lanes_are_outer_) return body();
    out_.open(simd_pragma() + "for (Index lane = 0; lane < lanes; ++lane)");
    out_.line("const Index i{} = first + lane;", lane_var());
    out_.name_variable(lane_var(), fmt::format("i{}", lane_var()));
    for (const Accumulator& total : finished_)
      out_.name_value(total.fold(), total.result(total.name() + "[lane]"));
    for (const auto& [expr, array] : hoisted_) out_.name_value(expr, array + "[lane]");
    body();
    out_.close();
  }

  // What follows from finished totals alone, as a norm's scale does, is worked out once a lane.
  // The compiler can't do that, since the loop over lanes is the innermost.
  void hoist_from(const runtime::Pass& pass) {
    for (const Expr user : loop::post_order(pass.roots())) {
      if (!(user->vars & loop::kInnerVars)) continue;
      for (const Expr expr : user->inputs) {
        const bool is_fixed = expr->phase > 0 && !(expr->vars & loop::kInnerVars);
        if (!is_fixed || !is_floating(expr->dtype) || hoisted_.contains(expr)) continue;
        if (hoisted_.size() == kMaxHoistedValues) return;
        const std::string array = out_.fresh_name("hoisted");
        out_.line("{} {}[{}];", value_type(expr->dtype), array, most_lanes_);
        across_lanes([&] { out_.line("{}[lane] = {};", array, out_.value(expr)); });
        hoisted_[expr] = array;
      }
    }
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
    passes_ = runtime::plan_passes(kernel_, worth_saving);
    for (const runtime::Pass& pass : passes_) write_pass(pass);
  }

  // With `lanes`, it is an array.
  Accumulator start(Expr fold, std::optional<int64_t> lanes) {
    Accumulator total(fold, out_.fresh_name("total"));
    const std::string nothing = total.lift(out_.value(loop::ops::identity(fold->op, fold->dtype)));
    if (!lanes) {
      out_.line("{} {} = {};", total.type(), total.name(), nothing);
      return total;
    }
    out_.line("{} {}[{}];", total.type(), total.name(), *lanes);
    out_.line("for (Index lane = 0; lane < {}; ++lane) {}[lane] = {};",
              lanes_are_outer_ ? "lanes" : std::to_string(*lanes), total.name(), nothing);
    return total;
  }

  void write_pass(const runtime::Pass& pass) {
    if (lanes_are_outer_ && !kernel_.is_scan()) hoist_from(pass);
    Totals totals;
    for (const Expr fold : pass.reductions) {
      totals.push_back(start(fold, lanes_are_outer_ ? std::optional(most_lanes_) : std::nullopt));
    }
    const size_t last = kernel_.inner.size() - 1;
    for (size_t i = 0; i < last; ++i) open_inner_loop(i);

    // A faster form may take the last loop in whole steps. The plain one does what is left.
    const Size& length = kernel_.inner[last];
    Size done = 0;
    if (fetches_during(pass)) {
      done = floor_div(length, kStrip) * kStrip;
      write_strips(pass, totals, done);
    } else if (takes_rows_together()) {
      done = floor_div(length, kRowsAtOnce) * kRowsAtOnce;
      write_row_groups(pass, totals, done);
    }
    if (done != length || length == 0) {
      const bool is_vector = !lanes_are_outer_ && !kernel_.is_scan();
      open_inner_loop(last, done, is_vector ? simd_pragma(totals) : "");
      across_lanes([&] { write_iteration(pass, totals, lanes_are_outer_); });
      out_.close();
    }
    for (size_t i = 0; i < last; ++i) out_.close();

    for (const Accumulator& total : totals) {
      if (lanes_are_outer_) {
        finished_.push_back(total);
      } else {
        const std::string name = out_.fresh_name("v");
        out_.line("const {} {} = {};", value_type(total.fold()->dtype), name,
                  total.result(total.name()));
        out_.name_value(total.fold(), name);
      }
    }
  }

  void open_inner_loop(int i, const Size& from = 0, const std::string& pragma = "") {
    out_.open(fmt::format("{0}for (Index r{1} = {2}; r{1} < {3}; ++r{1})", pragma, i,
                          out_.size(from), out_.size(kernel_.inner[i])));
    out_.name_variable(loop::kFirstInnerVar + i, fmt::format("r{}", i));
  }

  void open_steps(const Size& end, int64_t step) {
    out_.open(fmt::format("for (Index at = 0; at < {}; at += {})", out_.size(end), step));
    out_.name_variable(row_var(), "at");
  }

  void name_row_position(std::string_view within_step) {
    out_.line("const Index r = at + {};", within_step);
    out_.name_variable(row_var(), "r");
  }

  bool fetches_during(const runtime::Pass& pass) const {
    const int64_t length = hint(kernel_.inner.back());
    return streams_ && !lanes_are_outer_ && &pass + 1 == &passes_.back() &&
           length >= kMinFetchedRow && hint(graph::product(kernel_.inner)) <= kMaxFetchedRow;
  }

  void write_strips(const runtime::Pass& pass, const Totals& totals, const Size& end) {
    Totals by_lane;
    for (const Expr fold : pass.reductions) by_lane.push_back(start(fold, kStrip));
    const std::string each_lane = fmt::format("for (Index lane = 0; lane < {}; ++lane)", kStrip);
    open_steps(end, kStrip);
    write_fetches();
    out_.open(simd_pragma() + each_lane);
    name_row_position("lane");
    write_iteration(pass, by_lane, true);
    out_.close();
    out_.close();

    out_.open(simd_pragma(totals) + each_lane);
    for (size_t i = 0; i < totals.size(); ++i) {
      out_.line("{}", totals[i].update(totals[i].name(), by_lane[i].name() + "[lane]"));
    }
    out_.close();
  }

  // One strip of what the next row loads, and of what this row's last pass stores.
  void write_fetches() {
    const auto fetch = [&](const loop::Buffer& buffer, const loop::Index& index) {
      if (index.stride(row_var()) != 1 || !(index.vars() & loop::var_bit(lane_var()))) return;
      out_.line("fetch<{}>({});", kStrip, out_.address(buffer, index));
    };
    for (const Expr expr : kernel_.expressions()) {
      if (!expr->buffer || !expr->inputs.empty()) continue;
      fetch(*expr->buffer, expr->index + expr->index.stride(lane_var()));
    }
    for (const Store* store : passes_.back().stores) fetch(*store->buffer, store->index);
  }

  // Only a short body is worth repeating, and one that guards its loads would not be vectorised.
  bool takes_rows_together() const {
    const std::vector<Expr> body = kernel_.expressions();
    return sums_columns() && body.size() <= 16 &&
           std::ranges::none_of(body, &loop::ExprNode::guard);
  }

  void write_row_groups(const runtime::Pass& pass, const Totals& totals, const Size& end) {
    open_steps(end, kRowsAtOnce);
    across_lanes([&] {
      out_.open(fmt::format("#pragma GCC unroll {0}\nfor (Index row = 0; row < {0}; ++row)",
                            kRowsAtOnce));
      name_row_position("row");
      write_iteration(pass, totals, true);
      out_.close();
    });
    out_.close();
  }

  void write_iteration(const runtime::Pass& pass, const Totals& totals, bool by_lane) {
    const auto slot = [&](Expr expr) {
      const auto position =
          flatten(loop::variables(kernel_.inner, loop::kFirstInnerVar), kernel_.inner);
      return fmt::format("{}[{}]", saved_.at(expr), out_.index(position));
    };
    for (const Expr expr : pass.restored) out_.name_value(expr, slot(expr));
    for (const Accumulator& total : totals) {
      const std::string place = total.name() + (by_lane ? "[lane]" : "");
      out_.line("{}", total.update(place, total.lift(out_.value(total.fold()->operands[0]))));
      if (kernel_.is_scan()) out_.name_value(total.fold(), total.result(place));
    }
    for (const Expr expr : pass.saved) out_.line("{} = {};", slot(expr), out_.value(expr));
    write_stores(pass.stores);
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
  bool streams_ = false;  // Whether it reduces more than the caches are likely to hold.
  int64_t block_ = 1;
  int64_t most_lanes_ = 1;  // A thread may take several neighbouring blocks as one.
  std::vector<runtime::Pass> passes_;
  std::map<Expr, std::string> saved_, hoisted_;
  Totals finished_;
};

}  // namespace

runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints) {
  return Generator(without_uniform_guards(kernel), hints).run();
}

std::string prelude() {
  constexpr std::string_view kOwn =
#include "prelude.hpp.inc"
      ;
  constexpr std::string_view kAttention =
#include "attention.hpp.inc"
      ;
  return fmt::format("{}\n{}\n{}\n{}\n", runtime::types_prelude(), kOwn, runtime::ops_prelude(),
                     kAttention);
}

}  // namespace sluice::cpu
