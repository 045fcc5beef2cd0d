#include "cuda/lanes.h"

#include <algorithm>
#include <numeric>

namespace sluice::cuda {
namespace {

using graph::Shape;
using graph::Size;
using loop::Expr;
using loop::Index;
using loop::Kernel;
using loop::Op;

constexpr int kMostLanes = 8;
constexpr int kWordSize = 16;
// A shorter row would waste too much on the words that it shares.
constexpr int64_t kShortestRaggedRow = 128;

struct Access {
  const loop::Buffer* buffer;
  Index index;
  Expr guard;  // Of a load. A store is wide whichever of its lanes are wanted.
};

std::vector<Access> accesses_of(const Kernel& kernel) {
  std::vector<Access> accesses;
  for (const Expr expr : kernel.expressions()) {
    if (expr->buffer) accesses.push_back({expr->buffer, expr->index, expr->guard});
  }
  for (const loop::Store& store : kernel.stores) accesses.push_back({store.buffer, store.index});
  return accesses;
}

// Where a load runs along another loop than the stores do, orders the iterations in tiles, so that
// each warp reads whole sectors and writes whole sectors.
void tile_transpose(Kernel& kernel) {
  const int last = std::ssize(kernel.outer) - 1;
  const std::optional<int64_t> width = kernel.outer[last].constant();
  for (const Access& access : accesses_of(kernel)) {
    if (!width || loop::known_at_most(access.index.stride(last), 8)) continue;
    for (int var = 0; var < last; ++var) {
      const std::optional<int64_t> height = kernel.outer[var].constant();
      if (access.index.stride(var) != 1 || !height) continue;
      // Each of the two loops becomes three: tiles, warps in a tile, and a warp's elements.
      const auto levels = [](int64_t extent) {
        const int64_t fine = std::gcd(extent, 16), middle = std::gcd(extent / fine, 4);
        return Shape{extent / fine / middle, middle, fine};
      };
      const Shape down = levels(*height), across = levels(*width);
      kernel.outer[var] = down[0];
      kernel.outer[last] = across[0];
      kernel.outer.insert(kernel.outer.end(), {down[1], across[1], down[2], across[2]});
      const loop::Indices i = loop::variables(kernel.outer);
      kernel.substitute(
          {{var, flatten(loop::Indices{i[var], i[last + 1], i[last + 3]}, down)},
           {last, flatten(loop::Indices{i[last], i[last + 2], i[last + 4]}, across)}});
      return;
    }
  }
}

// Merges each nest of loops into one, and takes the lanes out of the innermost.
Tiling with_lanes(Kernel kernel, int lanes, int lane_var) {
  std::unordered_map<int, Index> replacements;
  for (const auto& [loops, first] :
       {std::pair(&kernel.outer, 0), {&kernel.inner, loop::kFirstInnerVar}}) {
    if (loops->empty()) continue;
    const Size own_lanes = (lane_var >= loop::kFirstInnerVar) == (first != 0) ? lanes : 1;
    const Size groups = floor_div(graph::product(*loops), own_lanes);
    const Index flat =
        Index::variable(first, groups) * own_lanes + Index::variable(lane_var, own_lanes);
    int var = first;
    for (const Index& index : unflatten(flat, *loops)) replacements[var++] = index;
    *loops = {groups};
  }
  kernel.substitute(std::move(replacements));
  return {std::move(kernel), lanes, lane_var};
}

// Rows whose length is odd or unknown start anywhere in a word. This widens the innermost loop to
// the whole words that its row touches, and masks the elements that belong to other rows.
class RaggedRows {
 public:
  // The row starts at `start` in one of the buffers.
  RaggedRows(int var, const Size& length, const Index& start, int lanes)
      : var_(var),
        lanes_(lanes),
        skew_(digit(start, 1, lanes)),
        skewed_start_(start - skew_),
        first_word_(digit(start, lanes, std::nullopt) * lanes),
        widened_(ceil_div(skew_ == Index() ? length : length + (lanes - 1), lanes) * lanes) {
    const Index position = Index::variable(var, widened_);
    in_row_ = loop::ops::in_range(position - skew_, length);
    if (skew_ == Index()) return;
    const Index word = digit(position, lanes, std::nullopt) * lanes;
    touches_row_ = both(loop::ops::in_range(skew_ + (length - 1) - word, length + lanes),
                        loop::ops::in_range(Index(), length));
  }

  Kernel apply(Kernel kernel) const {
    const std::unordered_map<int, Index> shifted = {
        {var_, Index::variable(var_, widened_) - skew_}};
    loop::Rewriter rewrite(shifted, [this](Expr expr) { return masked(expr); });
    for (loop::Store& store : kernel.stores) {
      const bool is_in_row = store.index.vars() & loop::var_bit(var_);
      const Index index = rewrite(store.index);
      store.index = in_whole_words(index).value_or(index);
      store.value = rewrite(store.value);
      store.guard = both(rewrite(store.guard), is_in_row ? in_row_ : nullptr);
    }
    (kernel.inner.empty() ? kernel.outer : kernel.inner).back() = widened_;
    return kernel;
  }

 private:
  static Expr both(Expr a, Expr b) {
    return a && b ? loop::ops::apply(Op::kAnd, {a, b}) : a ? a : b;
  }

  // The same index in a form that shows it to be aligned, if it is.
  std::optional<Index> in_whole_words(const Index& index) const {
    const Index rest = index - skewed_start_ - Index::variable(var_, widened_);
    if ((rest.vars() & loop::var_bit(var_)) || !rest.known_multiple_of(lanes_)) return {};
    return index - skewed_start_ + first_word_;
  }

  Expr masked(Expr expr) const {
    if (expr->kind == loop::ExprNode::Kind::kReduce) {
      const Expr identity = loop::ops::identity(expr->op, expr->dtype);
      return loop::ops::fold(expr->kind, expr->op,
                             loop::ops::where(in_row_, expr->operands[0], identity));
    }
    if (!expr->buffer || !(expr->vars & loop::var_bit(var_))) return expr;
    const std::optional<Index> aligned = in_whole_words(expr->index);
    return loop::ops::load(*expr->buffer, aligned.value_or(expr->index),
                           both(expr->guard, aligned ? touches_row_ : in_row_));
  }

  int var_;
  int lanes_;
  Index skew_, skewed_start_, first_word_;
  Size widened_;
  Expr in_row_ = nullptr;
  Expr touches_row_ = nullptr;  // Null if every word does.
};

// Whether the innermost loop, `var`, may run over elements that aren't its own, as `access` lies.
bool may_be_ragged(const Kernel& kernel, int var, const Access& access) {
  const auto checks_each_element = [&](Expr expr) {
    return expr->kind == loop::ExprNode::Kind::kChecked && (expr->vars & loop::var_bit(var));
  };
  bool is_direct = true;
  access.index.for_each_atom([&](const loop::Atom& atom) { is_direct &= !atom.value; });
  return is_direct && !access.guard && access.index.is_linear_in(var) &&
         (kernel.inner.empty() || (kernel.inner.size() == 1 && var == loop::kFirstInnerVar)) &&
         std::ranges::none_of(kernel.expressions(), checks_each_element);
}

}  // namespace

bool Tiling::is_wide(const loop::Buffer& buffer, const Index& index, loop::Expr guard) const {
  if (lanes == 1 || !buffer.storage->aligned) return false;
  if (guard && (guard->vars & loop::var_bit(lane_var))) return false;
  return index.stride(lane_var) == 1 && index.is_linear_in(lane_var) &&
         (index - Index::variable(lane_var, lanes)).known_multiple_of(lanes);
}

Tiling choose_lanes(Kernel kernel, int lane_var, std::span<const int64_t> hints) {
  if (kernel.inner.empty()) tile_transpose(kernel);
  const bool outer = lane_var == loop::kOuterLaneVar;
  const Shape& loops = outer ? kernel.outer : kernel.inner;
  const int innermost = (outer ? 0 : loop::kFirstInnerVar) + std::ssize(loops) - 1;
  std::vector<Access> along_memory = accesses_of(kernel);
  std::erase_if(along_memory, [&](auto& access) { return access.index.stride(innermost) != 1; });
  if (along_memory.empty() || kernel.is_scan() || kernel.stores[0].may_collide) {
    return with_lanes(kernel, 1, lane_var);
  }
  const auto width = [](const Access& access) { return int(size_of(access.buffer->layout.dtype)); };
  const int narrowest = width(std::ranges::min(along_memory, {}, width));
  const int widest = width(std::ranges::max(along_memory, {}, width));
  const auto is_all_wide = [&](const Tiling& tiling) {
    return std::ranges::count_if(accesses_of(tiling.kernel), [&](const Access& access) {
             return tiling.is_wide(*access.buffer, access.index, access.guard);
           }) >= std::ssize(along_memory);
  };

  // A ragged word must not reach past the 16 bytes in which its buffer ends.
  const int ragged_lanes = std::min(kMostLanes, kWordSize / widest);
  const bool try_ragged = loops.back().evaluate(hints) >= kShortestRaggedRow &&
                          may_be_ragged(kernel, innermost, along_memory[0]);
  for (int lanes = std::min({kMostLanes, kWordSize / narrowest, 2 * kWordSize / widest}); lanes > 1;
       lanes /= 2) {
    if (loop::exact_quotient(graph::product(loops), lanes)) {
      if (Tiling tiling = with_lanes(kernel, lanes, lane_var); is_all_wide(tiling)) return tiling;
    }
    if (!try_ragged || lanes != ragged_lanes) continue;
    const Index start = along_memory[0].index - Index::variable(innermost, loops.back());
    const RaggedRows rows(innermost, loops.back(), start, lanes);
    if (Tiling tiling = with_lanes(rows.apply(kernel), lanes, lane_var); is_all_wide(tiling)) {
      return tiling;
    }
  }
  return with_lanes(kernel, 1, lane_var);
}

}  // namespace sluice::cuda
