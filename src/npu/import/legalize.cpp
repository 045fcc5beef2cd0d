#include "npu/import/legalize.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/shapes.h"
#include "graph/transform.h"
#include "npu/import/nodes.h"
#include "npu/import/windows.h"
#include "npu/view.h"

namespace sluice::npu {
namespace {

using namespace graph;

Value unary(Op op, Value x) { return elementwise(op, {x}); }
Value as_float(Value x) { return cast(x, DType::kFloat32); }

Value truncated(Value x) { return where(lt(x, 0), -unary(Op::kFloor, -x), unary(Op::kFloor, x)); }

bool is_truncated(Value x) {
  return x->op == Op::kWhere && x->operands[2]->op == Op::kFloor &&
         x->operands[1]->op == Op::kNeg && x->operands[1]->operands[0]->op == Op::kFloor;
}

Value padded_by_concat(Value x, const Padding& padding, const Shape& result) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.size(axis).value(), before = padding.before[axis].value();
    const int64_t total = result[axis].value();
    const int64_t first = std::clamp<int64_t>(before, 0, total);
    const int64_t last = std::clamp<int64_t>(before + size, first, total);
    std::vector<Value> parts;
    const auto fill = [&](int64_t count) {
      const Type type{x.dtype(), with_size(x.shape(), axis, count)};
      if (count > 0) parts.push_back(full(x.graph(), type, padding.value));
    };
    fill(first);
    if (last > first) parts.push_back(slice(x, axis, first - before, last - first));
    fill(total - last);
    x = concat(parts, axis);
  }
  return x;
}

// No engine steps backwards, but a gather can.
Value sliced_by_take(Value x, const Slicing& slicing, const Shape& result) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t step = slicing.steps[axis];
    x = step > 0 ? slice(x, axis, slicing.starts[axis], result[axis], step)
                 : take(x, iota(x.graph(), {result[axis]}, 0) * step + slicing.starts[axis], axis);
  }
  return x;
}

Value gathered_by_take(std::span<const Value> in, const Indexing& indexing, const Shape& result) {
  const Value x = in[0];
  Value place = full(x.graph(), {DType::kInt64, result}, 0);
  size_t next_index = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int follows = indexing.follows[axis];
    Value index =
        follows == Indexing::kIndexed ? in[next_index++] : iota(x.graph(), result, follows);
    if (follows == Indexing::kIndexed) index = where(lt(index, 0), index + x.size(axis), index);
    place = place * x.size(axis) + index;
  }
  return take(reshape(x, {graph::product(x.shape())}), place, 0);
}

// At fixed indices a scatter only chooses each element from x or from the updates. Mostly it does
// so along one axis, and the others then keep their layout.
Value scattered_by_take(const Node& node, Value x, Value updates) {
  const auto numbered = [](Value like, int64_t first) {
    Ints numbers(graph::product(like.shape()).value());
    std::iota(numbers.begin(), numbers.end(), first);
    return Tensor::of(evaluate(like.shape()), numbers);
  };
  const int64_t count = graph::product(x.shape()).value(),
                added = graph::product(updates.shape()).value();
  std::vector<Tensor> operands{numbered(x, 0), numbered(updates, count)};
  NodeEvaluator evaluator;
  for (const Value index : std::span(node.operands).subspan(2))
    operands.push_back(evaluator(index));
  Node numbering = node;
  numbering.type.dtype = DType::kInt64;
  const Ints sources = evaluate(numbering, operands).to_vector<int64_t>();

  const auto along = [&](const Ints& shape, int axis) -> Value {
    const int64_t size = shape[axis], inner = npu::product(std::span(shape).subspan(axis + 1));
    const int64_t rows = added / (count / size);
    if (added % (count / size) != 0) return {};
    Ints picks(size);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t outer = at / inner / size, i = at / inner % size, source = sources[at];
      if (outer == 0 && at % inner == 0)
        picks[i] = source < count ? i : size + (source - count) / inner;
      const int64_t expected =
          picks[i] < size ? at : count + (outer * rows + picks[i] - size) * inner + at % inner;
      if (source != expected || picks[i] >= size + rows) return {};
    }
    const Value both = concat(
        {reshape(x, to_shape(shape)), reshape(updates, with_size(to_shape(shape), axis, rows))},
        axis);
    return reshape(take(both, constant(x.graph(), Tensor::of({size}, picks)), axis), x.shape());
  };
  if (count == 0 || added == 0) return x;
  for (int axis = 0; axis < x.rank(); ++axis)
    if (const Value taken = along(evaluate(x.shape()), axis)) return taken;
  return along({count}, 0);
}

// Each step doubles how far back the sums reach. A product with a triangle of ones would be
// quantized, and would spread one infinity over the whole axis.
Value summed_by_doubling(Value x, int axis) {
  const int64_t size = x.size(axis).value();
  for (int64_t reach = 1; reach < size; reach *= 2) {
    const Value later = slice(x, axis, reach, size - reach) + slice(x, axis, 0, size - reach);
    x = concat({slice(x, axis, 0, reach), later}, axis);
  }
  return x;
}

class Legalizer {
 public:
  explicit Legalizer(const Graph& graph)
      : constant_(constant_nodes(graph)), users_(find_users(graph)), uses_(count_uses(graph)) {}

  // What stands for the node, or null if it is legal.
  Value expand(const Node& node, std::span<const Value> in) const {
    if (constant_[node.id] || in.empty()) return {};
    const Value x = in[0];
    const Shape& shape = node.type.shape;
    const bool on_floats = is_floating(x.dtype());
    switch (node.op) {
      case Op::kCeil: return -unary(Op::kFloor, -x);
      case Op::kTrunc: return truncated(x);
      case Op::kExpm1: return unary(Op::kExp, x) - 1;
      case Op::kLog1p: return unary(Op::kLog, x + 1);
      case Op::kErfc: return 1 - unary(Op::kErf, x);
      case Op::kTan: return unary(Op::kSin, x) / unary(Op::kCos, x);
      case Op::kSinh: return (unary(Op::kExp, x) - unary(Op::kExp, -x)) / 2;
      case Op::kCosh: return (unary(Op::kExp, x) + unary(Op::kExp, -x)) / 2;
      case Op::kDiv: return on_floats ? Value() : cast(as_float(x) / as_float(in[1]), x.dtype());
      case Op::kCast: {  // A VE rounds to the nearest integer, where a cast truncates.
        const bool rounds = on_floats && is_integer(node.type.dtype) && !is_truncated(x);
        return rounds ? cast(truncated(x), node.type.dtype) : Value();
      }
      case Op::kPad: return padded_by_concat(x, node.get<Padding>(), shape);
      case Op::kSlice: {
        const bool backwards = std::ranges::min(node.get<Slicing>().steps) < 0;
        return backwards ? sliced_by_take(x, node.get<Slicing>(), shape) : Value();
      }
      case Op::kGather: {  // Its index arithmetic is exact only as far as float32 is.
        const bool exact = graph::product(x.shape()).value() <= 1 << 24;
        return exact ? gathered_by_take(in, node.get<Indexing>(), shape) : Value();
      }
      case Op::kScatter: {
        const bool is_fixed = std::ranges::all_of(
            std::span(node.operands).subspan(2), [&](Value index) { return constant_[index->id]; });
        return is_fixed && !node.get<Indexing>().combine ? scattered_by_take(node, x, in[1])
                                                         : Value();
      }
      case Op::kScan: {
        const auto& [reducer, axes] = node.get<Reducing>();
        return reducer == Reducer::kSum ? summed_by_doubling(x, axes[0]) : Value();
      }
      case Op::kConvTranspose: {
        const Value phases = transposed_by_phases(node, in);
        return phases ? phases : decomposition(node, in);
      }
      case Op::kMatMul:
      case Op::kConv:
      case Op::kMaxPool:
      case Op::kAvgPool: return expand_linear(node, in);
      case Op::kAttention: {
        if (in.size() < 4 || in[3].dtype() != DType::kBool) return {};
        const Type type{x.dtype(), in[3].shape()};
        const Value hidden = full(x.graph(), type, -std::numeric_limits<double>::infinity());
        const Value mask = where(in[3], full(x.graph(), type, 0), hidden);
        return attention(x, in[1], in[2], mask, node.get<Attending>());
      }
      case Op::kQuantize: return is_round_trip(node) ? Value() : decomposition(node, in);
      case Op::kDequantize:
        return is_round_trip(*node.operands[0]) ? Value() : decomposition(node, in);
      default:
        return is_composite(node.op) && !has_command(node.op) ? decomposition(node, in) : Value();
    }
  }

 private:
  static bool has_command(Op op) {
    constexpr Op kWhole[] = {Op::kRelu,     Op::kSigmoid,   Op::kSilu,   Op::kGelu,
                             Op::kGeluTanh, Op::kMulAdd,    Op::kTake,   Op::kMean,
                             Op::kSoftmax,  Op::kLayerNorm, Op::kRmsNorm};
    return std::ranges::count(kWhole, op) > 0;
  }

  Value expand_linear(const Node& node, std::span<const Value> in) const {
    if (!is_floating(node.type.dtype)) {
      std::vector<Value> operands(in.size());
      std::ranges::transform(in, operands.begin(), as_float);
      const Type type{DType::kFloat32, node.type.shape};
      return cast(in[0].graph().add(node.op, operands, node.attributes, type), node.type.dtype);
    }
    if (node.op == Op::kMatMul) return {};
    if (in[0].rank() == 3) return on_one_row(node, in);
    if (node.op == Op::kConv && !constant_[node.operands[1]->id]) return decomposition(node, in);
    const Window& window = node.get<Window>();
    if (std::min(std::ranges::min(window.pad_before), std::ranges::min(window.pad_after)) < 0)
      return decomposition(node, in);
    return in[0].rank() > 4 ? with_depth_in_batch(node, in) : Value();
  }

  bool is_round_trip(const Node& node) const {
    if (node.op != Op::kQuantize || size_of(node.type.dtype) > 2) return false;
    const auto undoes = [&](Value user) {
      const auto same = [&](int i) {
        const std::optional<Scalar> value = uniform_value(node.operands[i]);
        return value && value == uniform_value(user->operands[i]);
      };
      return user->op == Op::kDequantize && same(1) && same(2);
    };
    return std::cmp_equal(uses_[node.id], users_[node.id].size()) &&
           std::ranges::all_of(users_[node.id], undoes);
  }

  std::vector<bool> constant_;
  std::vector<std::vector<Value>> users_;
  std::vector<int> uses_;
};

}  // namespace

Graph legalize(const Graph& graph) {
  Graph result = eliminate_dead_code(graph);
  for (bool changed = true; std::exchange(changed, false);) {
    const Legalizer legalizer(result);
    result = rebuild(result, [&](Graph&, const Node& node, std::span<const Value> operands) {
      const Value expanded = legalizer.expand(node, operands);
      changed |= bool(expanded);
      return expanded;
    });
    if (changed) result = eliminate_dead_code(eliminate_common_subexpressions(simplify(result)));
  }
  return result;
}

}  // namespace sluice::npu
