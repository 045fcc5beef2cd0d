#include "onnx/recognize.h"

#include <algorithm>
#include <iterator>

#include "graph/builder.h"
#include "graph/pattern.h"
#include "graph/shapes.h"
#include "onnx/recognize_attention.h"

namespace sluice::onnx {

using namespace graph;

namespace {

Pattern spread(Pattern pattern) { return node(Op::kBroadcast, {std::move(pattern)}); }

// The constant that `x` broadcasts, as a tensor of the axes [first, end) if it varies along no
// others. Else null.
Value parameter_over(Value x, int first, int end) {
  const Value stored = x->op == Op::kBroadcast ? x->operands[0] : x;
  if (stored->op != Op::kConstant) return {};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (stored.size(axis) != (axis >= first && axis < end ? x.size(axis) : 1)) return {};
  }
  return reshape(stored, {x.shape().begin() + first, x.shape().begin() + end});
}

void add_activation_rules(std::vector<Rule>& rules) {
  for (const Op op : {Op::kGelu, Op::kGeluTanh})
    std::ranges::move(gelu_rules(op), std::back_inserter(rules));

  const Pattern x = capture(0);
  rules.push_back(
      {x * node(Op::kSigmoid, {x}), [](const Match& m) { return elementwise(Op::kSilu, {m[0]}); }});
}

// The captures are x, the mean of its squares, and epsilon. A layer norm is the RMS norm of
// deviations from the mean.
Value as_norm(const Match& m) {
  const Value x = m[0];
  const std::vector<int>& axes = m[1]->get<Axes>().axes;
  const int first = x.rank() - std::ssize(axes);
  const auto epsilon = uniform_value(m[2]);
  if (axes != axis_range(first, x.rank()) || !epsilon || !epsilon->real()) return {};

  if (x->op == Op::kSub && x->operands[1]->op == Op::kBroadcast) {
    const Value centre = x->operands[1]->operands[0];
    if (centre->op == Op::kMean && centre->operands[0] == x->operands[0] &&
        centre->get<Axes>().axes == axes)
      return layer_norm(x->operands[0], {}, {}, first, *epsilon->real());
  }
  return rms_norm(x, {}, first, *epsilon->real());
}

// The captures are a norm and what may become its operand `index`.
auto with_norm_parameter(int index) {
  return [index](const Match& m) -> Value {
    const Node& norm = *m[0];
    const Value parameter = parameter_over(m[1], norm.get<Normalizing>().axis, m[1].rank());
    if (!parameter) return {};
    std::vector<Value> operands = norm.operands;
    operands[index] = parameter;
    return norm.graph->add(norm.op, operands, norm.attributes, norm.type);
  };
}

void add_norm_rules(std::vector<Rule>& rules) {
  const Pattern x = capture(0), any, one = number(1), zero = number(0);
  const Pattern energy = capture(1, node(Op::kMean, {x * x})) + capture(2);
  const Pattern root = node(Op::kSqrt, {energy});
  for (const Pattern& spelling :
       {x / spread(root), x * spread(one / root), x * spread(node(Op::kRsqrt, {energy}))})
    rules.push_back({spelling, as_norm});

  const auto norm = [](Op op, std::vector<Pattern> operands) {
    return capture(0, only_use(node(op, std::move(operands))));
  };
  rules.push_back({norm(Op::kRmsNorm, {any, one}) * capture(1), with_norm_parameter(1)});
  rules.push_back({norm(Op::kLayerNorm, {any, one, zero}) * capture(1), with_norm_parameter(1)});
  rules.push_back({norm(Op::kLayerNorm, {any, any, zero}) + capture(1), with_norm_parameter(2)});
}

// log(sum(exp(x))), where the largest of x along the axes is 0. That element's 1 is kept out of
// the sum, or it would round away the log-probability of a confident prediction.
Value log_of_exp_sum(Value x, const std::vector<int>& axes) {
  const Value wide = is_half(x.dtype()) ? cast(x, DType::kFloat32) : x;
  const Value is_largest = eq(wide, 0);
  const Value others = where(is_largest, wide, elementwise(Op::kExp, {wide}));
  const Value ties = reduce(Reducer::kSum, cast(is_largest, wide.dtype()), axes) - 1;
  return cast(elementwise(Op::kLog1p, {reduce(Reducer::kSum, others, axes) + ties}), x.dtype());
}

void add_log_softmax_rules(std::vector<Rule>& rules) {
  const Pattern x = capture(0);
  const Pattern shifted = capture(1, x - spread(capture(2, node(Op::kReduce, {x}))));
  const Pattern total = capture(3, node(Op::kReduce, {node(Op::kExp, {shifted})}));
  rules.push_back({node(Op::kLog, {total}), [](const Match& m) {
                     const auto& [reducer, axes] = m[3]->get<Reducing>();
                     const bool fits = reducer == Reducer::kSum &&
                                       m[2]->get<Reducing>() == Reducing{Reducer::kMax, axes};
                     return fits ? log_of_exp_sum(m[1], axes) : Value();
                   }});
  rules.push_back({node(Op::kLogSoftmax, {x}), [](const Match& m) {
                     const std::vector axes = {m.root->get<Axis>().axis};
                     const Value below = m[0] - reduce(Reducer::kMax, m[0], axes);
                     return below - log_of_exp_sum(below, axes);
                   }});
}

// The product, with these in place of its weight and bias. It keeps its name.
Value with_parameters(Value product, Value weight, Value bias) {
  Graph& graph = product.graph();
  const Value result = graph.add(product->op, {product->operands[0], weight, bias},
                                 product->attributes, product.type());
  graph.rename(result, product->name);
  return result;
}

Value with_bias(const Match& m) {
  if (m[0].dtype() != m[0]->operands[0].dtype()) return {};  // A product of bytes takes none.
  const int axis = m[0]->op == Op::kMatMul ? m[0].rank() - 1 : 1;
  const Value bias = parameter_over(m[1], axis, axis + 1);
  return bias ? with_parameters(m[0], m[0]->operands[1], bias) : Value();
}

// Constant folding does the arithmetic. A quantized weight is left alone, to keep its scales.
Value with_batch_norm(const Match& m) {
  const Value conv = m[0];
  const std::vector<Value>& norm = m.root->operands;
  const auto is_fixed = [](Value x) { return x->op == Op::kConstant || x->op == Op::kFull; };
  if (!std::all_of(conv->operands.begin() + 1, conv->operands.end(), is_fixed) ||
      !std::all_of(norm.begin() + 1, norm.end(), is_fixed))
    return {};

  const DType exact = is_half(conv.dtype()) ? DType::kFloat32 : conv.dtype();
  const auto widened = [&](Value x) { return cast(x, exact); };
  const Value variance = widened(norm[4]) + m.root->get<Normalizing>().epsilon;
  const Value gain = widened(norm[1]) / elementwise(Op::kSqrt, {variance});
  const Value weight = widened(conv->operands[1]);
  const Value offset =
      conv->operands.size() > 2 ? widened(conv->operands[2]) - widened(norm[3]) : -widened(norm[3]);
  return with_parameters(conv,
                         cast(weight * broadcast_along(gain, weight.shape(), 0), conv.dtype()),
                         cast(offset * gain + widened(norm[2]), conv.dtype()));
}

}  // namespace

Graph recognize_layers(const Graph& graph) {
  static const std::vector<Rule> kRules = [] {
    std::vector<Rule> rules = {
        {node(Op::kMatMul, {{}, {}}), [](const Match& m) { return as_attention(m.root); }}};
    add_activation_rules(rules);
    add_norm_rules(rules);
    add_log_softmax_rules(rules);
    return rules;
  }();
  return rewrite(graph, kRules);
}

Graph fold_into_products(const Graph& graph) {
  const Pattern any;
  const auto product = [&](Op op, size_t operand_count) {
    return capture(0, only_use(node(op, std::vector(operand_count, any))));
  };
  static const Rule kRules[] = {
      {product(Op::kMatMul, 2) + capture(1), with_bias},
      {product(Op::kConv, 2) + capture(1), with_bias},
      {node(Op::kBatchNorm, {product(Op::kConv, 2), any, any, any, any}), with_batch_norm},
      {node(Op::kBatchNorm, {product(Op::kConv, 3), any, any, any, any}), with_batch_norm},
  };
  return rewrite(graph, kRules);
}

}  // namespace sluice::onnx
