#include "cuda/kernel_writer.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace sluice::cuda {
namespace {

using loop::Expr;
using loop::Index;
using loop::Op;

constexpr int kWidestAccess = 16;

// The variable of the axis, as neighbour `lane` of a group of `count`.
Index neighbour(const KernelWriter::Axis& along, int count, int lane) {
  return Index::variable(along.var, ceil_div(along.extent, count)) * count + lane;
}

loop::Rewriter substituting(int var, const Index& index, loop::Rewriter::Rule rule = nullptr) {
  return loop::Rewriter(std::unordered_map<int, Index>{{var, index}}, std::move(rule));
}

bool starts_a_word(const loop::Buffer& buffer, const Index& index, int64_t elements) {
  return buffer.storage->aligned && index.known_multiple_of(elements);
}

// `count` loads like this one, from its index on.
std::vector<Expr> run_from(Expr load, int64_t count) {
  std::vector<Expr> run;
  run.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    run.push_back(loop::ops::load(*load->buffer, load->index + i, load->guard));
  return run;
}

// The i-th operand of each lane.
std::vector<Expr> operands_of(std::span<const Expr> lanes, size_t i) {
  std::vector<Expr> operands;
  for (const Expr lane : lanes) operands.push_back(lane->operands[i]);
  return operands;
}

// Whether the lanes are whole words of one tensor, or of one among several, as in a concatenation.
bool have_an_address(std::span<const Expr> lanes) {
  const Expr first = lanes[0];
  if (first->buffer) {
    return starts_a_word(*first->buffer, first->index, KernelWriter::kWordElements) &&
           std::ranges::equal(lanes, run_from(first, std::ssize(lanes)));
  }
  const auto chooses_alike = [&](Expr lane) {
    return lane->op == Op::kWhere && lane->operands[0] == first->operands[0];
  };
  return std::ranges::all_of(lanes, chooses_alike) && have_an_address(operands_of(lanes, 1)) &&
         have_an_address(operands_of(lanes, 2));
}

}  // namespace

std::string KernelWriter::address_of(Expr element) {
  if (element->buffer) return address(*element->buffer, element->index);
  const std::string condition = value(element->operands[0]);
  const std::string then = address_of(element->operands[1]);
  return fmt::format("choose({}, {}, {})", condition, then, address_of(element->operands[2]));
}

void KernelWriter::open_function(const std::string& name, std::string_view parameters) {
  open(fmt::format("const auto {} = [&]({}) INLINE", name, parameters));
}

std::vector<Expr> KernelWriter::neighbours(Expr element, const Axis& along, int count) {
  std::vector<Expr> lanes;
  for (int lane = 0; lane < count; ++lane) {
    const Index position = neighbour(along, count, lane);
    const Expr value = substituting(along.var, position)(element);
    lanes.push_back(loop::exact_quotient(along.extent, count)
                        ? value
                        : loop::ops::masked(loop::ops::in_range(position, along.extent), value,
                                            loop::ops::constant(0, value->dtype)));
  }
  return lanes;
}

void KernelWriter::load_together(std::span<const Expr> roots) {
  const std::vector<Expr> exprs = loop::post_order(roots);
  const std::unordered_set<Expr> needed(exprs.begin(), exprs.end());
  const auto is_missing = [&](Expr load) { return needed.contains(load) && !is_named(load); };
  for (const Expr first : exprs) {
    if (!first->buffer) continue;
    for (int64_t count = kWidestAccess / size_of(first->dtype); count > 1; count /= 2) {
      if (!starts_a_word(*first->buffer, first->index, count)) continue;
      const std::vector<Expr> run = run_from(first, count);
      if (!std::ranges::all_of(run, is_missing)) continue;
      const std::string from = address(*first->buffer, first->index);
      const std::string test = first->guard ? ", " + value(first->guard) : "";
      const std::string name = fresh_name("in");
      line("{} {}[{}];", runtime::value_type(first->dtype), name, count);
      line("load_lanes({}, {}{});", name, from, test);
      for (int64_t i = 0; i < count; ++i) name_value(run[i], fmt::format("{}[{}]", name, i));
    }
  }
}

void KernelWriter::write_source(const std::string& name, Expr element, int line_var,
                                const Axis& along, int words,
                                const std::function<std::string(int64_t)>& given) {
  open_function(name, "Index line, Index word");
  name_variable(line_var, "line");
  name_variable(along.var, "word");
  const std::vector<Expr> lanes = neighbours(element, along, words * kWordElements);
  name_given(lanes, given);
  if (have_an_address(lanes)) {
    line("return {};", address_of(lanes[0]));
    return close_function();
  }

  load_together(lanes);
  std::vector<std::string> values, packed;
  for (const Expr lane : lanes) {
    values.push_back(unrounded_value(lane));
    if (values.size() < kWordElements) continue;
    packed.push_back(fmt::format("pack_word<{}>({})", runtime::storage_type(lane->dtype),
                                 fmt::join(values, ", ")));
    values.clear();
  }
  line("return Array<uint4, {}>{{{{{}}}}};", words, fmt::join(packed, ", "));
  close_function();
}

void KernelWriter::write_stores(const std::string& name, std::span<const loop::Store> stores,
                                int row_var, const Axis& along, int lanes, int64_t pitch) {
  std::vector<std::vector<loop::Store>> by_lane(stores.size());
  std::vector<loop::Store> all;
  std::vector<Expr> roots;
  for (int lane = 0; lane < lanes; ++lane) {
    loop::Rewriter rewrite = substituting(along.var, neighbour(along, lanes, lane), [&](Expr expr) {
      const bool is_given = expr->kind == loop::ExprNode::Kind::kGiven;
      return is_given ? loop::ops::given(expr->index * pitch + lane) : expr;
    });
    for (size_t i = 0; i < stores.size(); ++i) {
      const loop::Store& store = stores[i];
      all.push_back(
          {store.buffer, rewrite(store.index), rewrite(store.value), rewrite(store.guard)});
      by_lane[i].push_back(all.back());
      std::ranges::copy(all.back().inputs(), std::back_inserter(roots));
    }
  }

  open_function(name, "Index row, Index group, const f32* sums");
  name_variable(row_var, "row");
  name_variable(along.var, "group");
  name_given(roots, [](int64_t i) { return fmt::format("sums[{}]", i); });
  approximate(approximable(all));
  // Every load comes before any store, which may overwrite an input.
  load_together(roots);
  for (const Expr root : roots) value(root);
  for (const std::vector<loop::Store>& own : by_lane) {
    const loop::Buffer& buffer = *own[0].buffer;
    bool is_wide = lanes > 1 && starts_a_word(buffer, own[0].index, lanes);
    std::vector<std::string> values;
    for (const loop::Store& store : own) {
      is_wide &= !store.guard && store.index == own[0].index + std::ssize(values);
      values.push_back(unrounded_value(store.value));
    }
    if (is_wide) {
      const std::string array = fresh_name("out");
      line("const {} {}[] = {{{}}};", runtime::value_type(buffer.layout.dtype), array,
           fmt::join(values, ", "));
      line("store_lanes({}, {});", address(buffer, own[0].index), array);
      continue;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const loop::Store& store = own[lane];
      const std::string test = store.guard ? fmt::format("if ({}) ", value(store.guard)) : "";
      line("{}store({}, {});", test, address(buffer, store.index), values[lane]);
    }
  }
  close_function();
  approximate({});
}

runtime::KernelCode KernelWriter::finish_kernel(bool wide, int threads,
                                                int blocks_per_multiprocessor,
                                                std::string_view attributes) {
  if (checks_indices()) line("if (failed) report_bad_index(bad_index);");
  std::vector<std::string> parameters;
  parameters.reserve(buffers().size() + sizes().size() + 2);
  std::string prologue = fmt::format("  using Index = {};\n", wide ? "i64" : "i32");
  for (size_t i = 0; i < buffers().size(); ++i)
    parameters.push_back(fmt::format("{} __restrict__ p{}", pointer_type(i), i));
  for (size_t i = 0; i < sizes().size(); ++i) {
    parameters.push_back(fmt::format("i64 size{}", i));
    prologue += fmt::format("  const Index s{0} = size{0};\n", i);
  }
  parameters.emplace_back("i64 first_block");
  if (checks_indices()) parameters.emplace_back("int* bad_index");
  prologue +=
      "  const Index block = Index(blockIdx.x) + Index(first_block);\n"
      "  const Index thread = threadIdx.x;\n"
      "  int failed = 0;\n";
  const std::string head = fmt::format(
      "extern \"C\" __global__ void __launch_bounds__({}{}){}", threads,
      blocks_per_multiprocessor > 1 ? fmt::format(", {}", blocks_per_multiprocessor) : "",
      attributes);
  runtime::KernelCode code = finish(head, fmt::to_string(fmt::join(parameters, ", ")), prologue);
  code.threads = threads;
  return code;
}

std::unordered_set<Expr> approximable(std::span<const Expr> roots, std::vector<Expr> exact) {
  std::unordered_set<Expr> found;
  for (const Expr expr : loop::post_order(roots)) {
    const bool steps = (expr->op >= Op::kFloor && expr->op <= Op::kRound) || expr->op == Op::kRem;
    if (steps || !is_floating(expr->dtype) || expr->dtype == DType::kFloat64) exact.push_back(expr);
    constexpr Op kHaveFastForms[] = {Op::kExp, Op::kDiv, Op::kTanh, Op::kErf};
    if (std::ranges::count(kHaveFastForms, expr->op) != 0) found.insert(expr);
  }
  for (const Expr expr : loop::post_order(exact)) found.erase(expr);
  return found;
}

std::unordered_set<Expr> approximable(std::span<const loop::Store> stores) {
  std::vector<Expr> roots, exact;
  for (const loop::Store& store : stores) {
    std::ranges::copy(store.inputs(), std::back_inserter(roots));
    if (!is_half(store.value->dtype)) exact.push_back(store.value);
  }
  return approximable(roots, std::move(exact));
}

}  // namespace sluice::cuda
