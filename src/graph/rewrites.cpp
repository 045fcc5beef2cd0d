#include <algorithm>
#include <cmath>
#include <numbers>

#include "graph/builder.h"
#include "graph/pattern.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

Value first_capture(const Match& m) { return m[0]; }

// Replaces the match by `op` of its captures.
auto fused_as(Op op) {
  return [op](const Match& m) {
    return elementwise(op, {m.captures.begin(), m.captures.begin() + info(op).min_operands});
  };
}

Pattern integral(Pattern pattern) {
  return such_that(std::move(pattern), [](Value x) { return !is_floating(x.dtype()); });
}

Value view_of_uniform(const Match& m) {
  const auto value = is_view(m.root->op) ? uniform_value(m.root) : std::nullopt;
  return value ? full_like(m.root, *value) : Value();
}

Value merged_permutes(const Match& m) {
  std::vector<int> axes = m.root->get<Axes>().axes;
  for (int& axis : axes) axis = m[1]->get<Axes>().axes[axis];
  return permute(m[0], axes);
}

// A cast to a type that holds every value of its operand loses nothing.
Value cast_past_widening(const Match& m) {
  const DType from = m[0].dtype(), via = m[1].dtype(), to = m.root.dtype();
  const bool alike = is_floating(from) == is_floating(via) && is_unsigned(from) == is_unsigned(via);
  return from == DType::kBool || (alike && size_of(via) > size_of(from)) ? cast(m[0], to) : Value();
}

Value without_empty_parts(const Match& m) {
  if (m.root->op != Op::kConcat) return {};
  const int axis = m.root->get<Axis>().axis;
  std::vector<Value> parts = m.root->operands;
  const auto dropped = std::erase_if(parts, [&](Value part) { return part.size(axis) == 0; });
  return dropped > 0 && !parts.empty() ? reshape(concat(parts, axis), m.root.shape()) : Value();
}

}  // namespace

Graph simplify(const Graph& graph) {
  const Pattern x = capture(0), anything;
  // x + 0 is missing for floats, since it turns -0 into 0.
  static const Rule kRules[] = {
      {x * number(1), first_capture},
      {x / number(1), first_capture},
      {integral(x) + number(0), first_capture},
      {integral(x) - number(0), first_capture},
      {node(Op::kPow, {x, number(1)}), first_capture},
      {node(Op::kPow, {x, number(2)}), [](auto& m) { return m[0] * m[0]; }},
      {node(Op::kNeg, {node(Op::kNeg, {x})}), first_capture},
      {node(Op::kNot, {node(Op::kNot, {x})}), first_capture},
      {node(Op::kWhere, {number(1), x, anything}), first_capture},
      {node(Op::kWhere, {number(0), anything, x}), first_capture},
      {node(Op::kWhere, {anything, x, x}), first_capture},
      {node(Op::kCast, {capture(1, node(Op::kCast, {x}))}), cast_past_widening},
      {anything, view_of_uniform},
      {anything, without_empty_parts},
      {node(Op::kReshape, {node(Op::kReshape, {x})}),
       [](auto& m) { return reshape(m[0], m.root.shape()); }},
      {node(Op::kBroadcast, {node(Op::kBroadcast, {x})}),
       [](auto& m) { return broadcast_to(m[0], m.root.shape()); }},
      {node(Op::kPermute, {capture(1, node(Op::kPermute, {x}))}), merged_permutes},
  };
  return rewrite(graph, kRules);
}

std::vector<Rule> gelu_rules(Op op, Pattern operand) {
  // Exporters round their constants to float32, and some people to four digits.
  const auto about = [](double value) { return number(value, 1e-4); };
  const auto cast_of = [](Pattern value) { return node(Op::kCast, {std::move(value)}); };
  // In halves, PyTorch takes each step with a constant that a half can't hold in float32.
  const auto scaled = [&](Pattern value, const Pattern& factor) {
    return cast_of(cast_of(std::move(value)) * factor);
  };
  const Pattern x = capture(0, std::move(operand)), wide = cast_of(x), half = number(0.5);
  const Pattern slope = about(std::sqrt(2 / std::numbers::pi)), bend = about(0.044715);
  const std::vector<Pattern> arguments =
      op == Op::kGelu
          ? std::vector{x / about(std::numbers::sqrt2), x * about(1 / std::numbers::sqrt2)}
          : std::vector{(x + node(Op::kPow, {x, number(3)}) * bend) * slope,
                        (x + x * x * x * bend) * slope, x * slope * (x * bend * x + number(1)),
                        scaled(x + scaled(cast_of(wide * wide * wide), bend), slope)};
  std::vector<Rule> rules;
  for (const Pattern& argument : arguments) {
    const Pattern gate = node(op == Op::kGelu ? Op::kErf : Op::kTanh, {argument}) + number(1);
    for (const Pattern& spelling : {x * gate * half, x * half * gate, gate * half * x}) {
      rules.push_back({spelling, fused_as(op)});
    }
  }
  return rules;
}

Graph expose_activations(const Graph& graph) {
  const Pattern layer = such_that({}, [](Value value) {
    return value->op == Op::kMatMul && value->operands.size() == 3 && is_half(value.dtype());
  });
  static const std::vector<Rule> kSpellings =
      gelu_rules(Op::kGeluTanh, node(Op::kReshape, {layer}));

  const Pattern reshaped = only_use(node(Op::kReshape, {capture(0, only_use(layer))}));
  const auto before_reshape = [](const Match& m) {
    return reshape(elementwise(m.root->op, {m[0]}), m.root.shape());
  };
  static const Rule kMoves[] = {
      {node(Op::kRelu, {reshaped}), before_reshape},
      {node(Op::kGeluTanh, {reshaped}), before_reshape},
  };
  return rewrite(rewrite(graph, kSpellings), kMoves);
}

Graph fuse_elementwise(const Graph& graph) {
  const Pattern a = capture(0), b = capture(1), c = capture(2);
  const auto sigmoid_of = [](Pattern x) { return node(Op::kSigmoid, {only_use(std::move(x))}); };
  static const Rule kRules[] = {
      {only_use(a * b) + c, fused_as(Op::kMulAdd)},
      {sigmoid_of(a + b), fused_as(Op::kAddSigmoid)},
      {sigmoid_of(node(Op::kMulAdd, {a, b, c})), fused_as(Op::kMulAddSigmoid)},
  };
  return rewrite(graph, kRules);
}

}  // namespace sluice::graph
