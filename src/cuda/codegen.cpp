#include "cuda/codegen.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "cuda/attention.h"
#include "cuda/kernel_writer.h"
#include "cuda/matmul.h"
#include "runtime/kernel_cache.h"
#include "support/error.h"

namespace sluice::cuda {
namespace {

using graph::Size;
using loop::Expr;
using loop::Store;
using runtime::value_type;
using Kind = loop::ExprNode::Kind;

// A thread past the end repeats the last element and stores nothing. So bodies have no branches,
// every thread reaches every barrier, and the compiler is free to issue all loads first.
class Generator {
 public:
  explicit Generator(Tiling tiling)
      : tiling_(std::move(tiling)), kernel_(tiling_.kernel), out_(kernel_) {
    out_.approximate(approximable(kernel_.stores));
    joins_left_ = std::ranges::count(kernel_.expressions(), Kind::kReduce, &loop::ExprNode::kind);
  }

  runtime::KernelCode run(bool wide, bool is_tuned) {
    const Size blocks =
        ceil_div(kernel_.outer[0], tiling_.rows * tiling_.rows_per_thread) * tiling_.cluster;
    // One source may serve many sizes, but a candidate's grid and its timing hold for only one.
    // This line gives each size a name of its own.
    if (is_tuned) out_.line("// Tuned as {} blocks.", blocks);
    out_.await_last_kernel();
    if (kernel_.inner.empty()) {
      write_pointwise();
    } else {
      write_reduction();
    }
    runtime::KernelCode code = out_.finish_kernel(
        wide, tiling_.threads(), tiling_.blocks_per_multiprocessor,
        tiling_.cluster > 1 ? fmt::format(" __cluster_dims__({}, 1, 1)", tiling_.cluster) : "");
    code.tasks = blocks;
    code.cluster = tiling_.cluster;
    return code;
  }

 private:
  // Names a variable that counts to `extent` in strides of `step`. Gives the test of whether
  // `wanted` is inside, which is empty if it always is.
  std::string name_counter(int var, const std::string& name, const std::string& wanted,
                           const Size& extent, int step) {
    out_.name_variable(var, name);
    if (loop::exact_quotient(extent, step)) {
      out_.line("const Index {} = {};", name, wanted);
      return "";
    }
    out_.line("const bool has_{} = {} < {};", name, wanted, out_.size(extent));
    out_.line("const Index {0} = has_{0} ? {1} : {2} - 1;", name, wanted, out_.size(extent));
    return "has_" + name;
  }

  void write_pointwise() {
    const int per_block = tiling_.rows * tiling_.rows_per_thread;
    out_.open(fmt::format("#pragma unroll\nfor (int step = 0; step < {}; ++step)",
                          tiling_.rows_per_thread));
    const std::string wanted =
        fmt::format("block * {} + step * {} + thread", per_block, tiling_.rows);
    const std::string live = name_counter(0, "i0", wanted, kernel_.outer[0], per_block);
    across_lanes({.stores = runtime::outer_stores(kernel_)}, {live});
    out_.close();
  }

  void write_reduction() {
    const auto [rows, sharers, cluster] =
        std::tuple(tiling_.rows, tiling_.sharers, tiling_.cluster);
    std::string row = fmt::format("block * {} + thread / {}", rows, sharers);
    std::string sharer = fmt::format("thread % {}", sharers);
    if (tiling_.by_column()) {
      row = fmt::format("block * {0} + thread % {0}", rows);
      sharer = fmt::format("thread / {}", rows);
    } else if (cluster > 1) {
      row = fmt::format("block / {}", cluster);
      sharer = fmt::format("block % {} * {} + thread", cluster, sharers);
    }
    out_.line("const Index sharer = {};", sharer);
    const std::string live = name_counter(0, "i0", row, kernel_.outer[0], rows);

    const Size steps = ceil_div(kernel_.inner[0], sharers * cluster);
    const auto worth_saving = [&](Expr expr) {
      const bool by_lane = tiling_.lanes == 1 || (expr->vars & loop::var_bit(tiling_.lane_var));
      if (tiling_.keep != Tiling::Keep::kRegisters || !by_lane) return false;
      // What follows from the indices alone is cheaper to work out again.
      if (std::ranges::none_of(loop::post_order(expr), &loop::ExprNode::buffer)) return false;
      if (const auto [entry, is_new] = saved_.try_emplace(expr); is_new) {
        const std::string name = out_.fresh_name("saved");
        out_.line("{} {}[{}][{}];", value_type(expr->dtype), name, steps, tiling_.lanes);
        entry->second = fmt::format("{}[step][{}]", name, tiling_.lanes > 1 ? "lane" : "0");
      }
      return true;
    };
    if (!tiling_.stashed.empty()) stash_row(steps);
    const std::vector<runtime::Pass> passes = runtime::plan_passes(kernel_, worth_saving);
    for (const runtime::Pass& pass : passes) write_pass(pass, steps, live);
    const runtime::Pass last{.stores = runtime::outer_stores(kernel_)};
    if (!last.stores.empty()) across_lanes(last, {live, "sharer == 0"}, {}, tiling_.by_column());
  }

  // Opens the loop in which a thread steps along its row. Gives the test of name_counter().
  std::string open_steps(const Size& steps) {
    const int step = tiling_.sharers * tiling_.cluster;
    const bool whole = tiling_.keep == Tiling::Keep::kRegisters || loop::known_at_most(steps, 4);
    const int unroll = kernel_.is_scan() || out_.buffers().size() > 8 ? 1
                       : tiling_.lanes > 2                            ? 4
                                                                      : 8;
    out_.open(fmt::format("#pragma unroll{}\nfor (Index step = 0; step < {}; ++step)",
                          whole ? "" : fmt::format(" {}", unroll), out_.size(steps)));
    return name_counter(loop::kFirstInnerVar, "r0", fmt::format("step * {} + sharer", step),
                        kernel_.inner[0], step);
  }

  // A thread reads back only what it copied itself, so no barrier is needed.
  void stash_row(const Size& steps) {
    for (const Expr load : tiling_.stashed) {
      const std::string name = out_.fresh_name("stash");
      out_.line("__shared__ uint4 {}[{}][{}];", name, steps, tiling_.threads());
      stashes_[load] = fmt::format("&{}[step][thread]", name);
    }
    open_steps(steps);
    for (const Expr load : tiling_.stashed) {
      const std::string test = load->guard ? fmt::format("if ({}) ", out_.value(load->guard)) : "";
      out_.line("{}start_copy({}, {});", test, stashes_[load],
                first_lane_address(*load->buffer, load->index));
    }
    out_.close();
    out_.line("await_copies();");
  }

  // Each lane of a column reduction has a total of its own.
  bool has_lane_totals() const { return tiling_.by_column() && tiling_.lanes > 1; }
  std::string for_each_total() const {
    return has_lane_totals() ? fmt::format("for (int lane = 0; lane < {}; ++lane) ", tiling_.lanes)
                             : "";
  }

  void write_pass(const runtime::Pass& pass, const Size& steps, const std::string& live) {
    std::vector<std::pair<Expr, std::string>> totals;
    for (const Expr fold : pass.reductions) {
      const std::string name = out_.fresh_name("total");
      const std::string& total =
          totals.emplace_back(fold, has_lane_totals() ? name + "[lane]" : name).second;
      out_.line("{} {}{};", value_type(fold->dtype), name,
                has_lane_totals() ? fmt::format("[{}]", tiling_.lanes) : "");
      out_.line("{}{} = {};", for_each_total(), total, identity_of(fold));
    }

    const std::string inside = open_steps(steps);
    across_lanes(pass, {live, inside}, [&] {
      for (const auto& [fold, total] : totals) accumulate(fold, total, inside);
    });
    out_.close();
    if (kernel_.is_scan()) return;
    for (const auto& [fold, total] : totals) finish(fold, total);
  }

  std::string identity_of(Expr fold) {
    return out_.value(loop::ops::identity(fold->op, fold->dtype));
  }

  void accumulate(Expr fold, const std::string& total, const std::string& inside) {
    std::string term = out_.value(fold->operands[0]);
    if (!inside.empty()) term = fmt::format("{} ? {} : {}", inside, term, identity_of(fold));
    if (fold->kind == Kind::kReduce)
      return out_.line("{0} = op_{1}({0}, {2});", total, fold->op, term);
    out_.line("const auto running = scan_threads<fold_{}, {}, {}>({}, {});", fold->op,
              tiling_.threads(), tiling_.sharers, term, total);
    out_.name_value(fold, "running");
  }

  void finish(Expr fold, const std::string& total) {
    if (has_lane_totals()) out_.line("#pragma unroll");
    out_.line("{0}{1} = join_threads<fold_{2}, {3}, {4}, {5}>({1});", for_each_total(), total,
              fold->op, tiling_.threads(), tiling_.by_column() ? tiling_.rows : 1, tiling_.sharers);
    if (tiling_.cluster > 1) {
      out_.line("{0} = join_cluster<fold_{1}, {2}, {3}>({0});", total, fold->op, tiling_.cluster,
                --joins_left_);
    }
    if (has_lane_totals()) {
      lane_totals_.emplace_back(fold, total);
    } else {
      out_.name_value(fold, total);
    }
  }

  // Writes the wide loads that a pass needs, and gives the array of lanes that each fills.
  std::vector<std::pair<Expr, std::string>> write_wide_loads(const runtime::Pass& pass) {
    std::vector<std::pair<Expr, std::string>> loaded;
    std::unordered_set<Expr> seen(pass.restored.begin(), pass.restored.end());
    const auto visit = [&](const auto& self, Expr expr) -> void {
      if (expr->kind == Kind::kReduce || !seen.insert(expr).second) return;
      if (!expr->buffer || !tiling_.is_wide(*expr->buffer, expr->index, expr->guard)) {
        for (const Expr input : expr->inputs) self(self, input);
        return;
      }
      std::string arguments =
          stashes_.contains(expr)
              ? fmt::format("(const {}*){}", runtime::storage_type(expr->dtype), stashes_[expr])
              : first_lane_address(*expr->buffer, expr->index);
      if (expr->guard) arguments += ", " + out_.value(expr->guard);
      const std::string name = out_.fresh_name("in");
      out_.line("{} {}[{}];", value_type(expr->dtype), name, tiling_.lanes);
      out_.line("load_lanes({}, {});", name, arguments);
      loaded.emplace_back(expr, name + "[lane]");
    };
    for (const Expr root : pass.roots()) visit(visit, root);
    return loaded;
  }

  std::string first_lane_address(const loop::Buffer& buffer, const loop::Index& index) {
    return out_.address(buffer, index - loop::Index::variable(tiling_.lane_var, tiling_.lanes));
  }

  // The pass's values, `body` and its stores, for each lane. Stores happen if all `tests` hold.
  void across_lanes(const runtime::Pass& pass, const std::vector<std::string>& tests,
                    const std::function<void()>& body = nullptr, bool has_lanes = true) {
    const std::vector<std::pair<Expr, std::string>> loaded = write_wide_loads(pass);
    std::map<const Store*, std::string> wide_stores;
    for (const Store* store : pass.stores) {
      if (!tiling_.is_wide(*store->buffer, store->index, nullptr)) continue;
      wide_stores[store] = out_.fresh_name("out");
      out_.line("{} {}[{}];", value_type(store->value->dtype), wide_stores[store], tiling_.lanes);
      if (is_masked(*store)) out_.line("bool keep_{}[{}];", wide_stores[store], tiling_.lanes);
    }

    has_lanes &= tiling_.lanes > 1;
    if (has_lanes) {
      out_.open(
          fmt::format("#pragma unroll\nfor (int lane = 0; lane < {}; ++lane)", tiling_.lanes));
      out_.name_variable(tiling_.lane_var, "lane");
    }
    for (const auto& [expr, name] : loaded) out_.name_value(expr, name);
    for (const auto& [fold, name] : lane_totals_) out_.name_value(fold, name);
    for (const Expr expr : pass.restored) out_.name_value(expr, saved_.at(expr));
    if (body) body();
    for (const Expr expr : pass.saved) out_.line("{} = {};", saved_.at(expr), out_.value(expr));
    // Every load comes before any store, which may overwrite an input.
    for (const Expr root : pass.roots()) out_.value(root);
    for (const Store* store : pass.stores) {
      if (wide_stores.contains(store)) {
        out_.line("{}[lane] = {};", wide_stores[store], out_.unrounded_value(store->value));
        if (is_masked(*store))
          out_.line("keep_{}[lane] = {};", wide_stores[store], test_of(*store, tests));
      } else {
        write_narrow_store(*store, tests);
      }
    }
    if (has_lanes) out_.close();

    for (const auto& [store, lanes] : wide_stores) {
      const std::string test = is_masked(*store) ? "keep_" + lanes : test_of(*store, tests);
      out_.line("store_lanes({}, {}{}{});", first_lane_address(*store->buffer, store->index), lanes,
                test.empty() ? "" : ", ", test);
    }
  }

  // Whether only some of a thread's lanes may be stored.
  bool is_masked(const Store& store) const {
    return store.guard && (store.guard->vars & loop::var_bit(tiling_.lane_var));
  }

  std::string test_of(const Store& store, std::vector<std::string> tests) {
    if (store.guard) tests.push_back(out_.value(store.guard));
    std::erase(tests, "");
    return fmt::to_string(fmt::join(tests, " && "));
  }

  void write_narrow_store(const Store& store, const std::vector<std::string>& tests) {
    const std::string test = test_of(store, tests);
    const std::string call =
        store.combine ? fmt::format("join_atomically(fold_{}{{}}, ", *store.combine) : "store(";
    const std::string address = out_.address(*store.buffer, store.index);
    out_.line("{}{}{}, {});", test.empty() ? "" : fmt::format("if ({}) ", test), call, address,
              out_.unrounded_value(store.value));
  }

  const Tiling tiling_;
  const loop::Kernel& kernel_;
  KernelWriter out_;
  std::map<Expr, std::string> saved_, stashes_;
  int64_t joins_left_ = 0;
  std::vector<std::pair<Expr, std::string>> lane_totals_;
};

}  // namespace

runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints, bool wide,
                             const Gpu& gpu) {
  if (kernel.is_attention()) return generate_attention(kernel, hints, wide, gpu);
  if (kernel.contraction()) return generate_matmul(kernel, hints, wide, gpu);
  std::vector<runtime::KernelCode> codes;
  std::vector<Tiling> tilings = choose_tilings(kernel, hints, gpu);
  for (Tiling& tiling : tilings) {
    runtime::KernelCode code = Generator(std::move(tiling)).run(wide, tilings.size() > 1);
    if (std::ranges::count(codes, code.name, &runtime::KernelCode::name) == 0)
      codes.push_back(std::move(code));
  }
  codes[0].candidates.assign(codes.begin() + 1, codes.end());
  return codes[0];
}

runtime::KernelCode copy_kernel() {
  constexpr std::string_view kSource =
#include "copy_all.cu.inc"
      ;
  const std::string name = "sluice_copy_all_" + runtime::digest(kSource);
  return {name, fmt::format("#define sluice_copy_all {}\n{}", name, kSource)};
}

std::string_view ptx_prelude() {
  return
#include "ptx.cuh.inc"
      ;
}

std::string portable_prelude() {
  constexpr std::string_view kNumbers =
#include "prelude.cuh.inc"
      ;
  constexpr std::string_view kCollectives =
#include "collectives.cuh.inc"
      ;
  constexpr std::string_view kTensorCores =
#include "tiles.cuh.inc"
      "\n"
#include "matmul.cuh.inc"
      "\n"
#include "attention.cuh.inc"
      ;
  return fmt::format("\n{}\n{}\n{}\n{}\n{}\n", runtime::types_prelude(), kNumbers,
                     runtime::ops_prelude(), kCollectives, kTensorCores);
}

}  // namespace sluice::cuda
