#include "onnx/recognize_attention.h"

#include <cmath>

#include "graph/builder.h"

namespace sluice::onnx {

using namespace graph;

namespace {

// A score this low has no weight beside any ordinary one, and absorbs one that is added to it.
constexpr double kMaskedScore = -1e30;
constexpr int kMostScoreSteps = 6;

std::optional<double> real_constant(Value x) {
  const auto value = uniform_value(x);
  return value && value->real() ? std::optional(*value->real()) : std::nullopt;
}

Value before_broadcast(Value x) { return x->op == Op::kBroadcast ? x->operands[0] : x; }

// Takes a constant factor or divisor off x, and multiplies `scale` by it.
Value without_factor(Value x, double& scale) {
  if (x->op != Op::kMul && x->op != Op::kDiv) return x;
  for (int side = x->op == Op::kDiv; side < 2; ++side) {
    const auto factor = real_constant(x->operands[side]);
    if (!factor || !std::isnormal(*factor)) continue;
    scale *= x->op == Op::kMul ? *factor : 1 / *factor;
    return x->operands[1 - side];
  }
  return x;
}

// scale * matmul(queries, keys) + mask
struct Scores {
  Value queries, keys, mask;
  double scale = 1;

  void add(Value term) {
    if (real_constant(term) == 0.0) return;
    mask = mask ? mask + before_broadcast(term) : before_broadcast(term);
  }
};

std::optional<Scores> parse_scores(Value x, int steps_left) {
  if (steps_left == 0) return {};
  const std::vector<Value>& operands = x->operands;
  if (x->op == Op::kMatMul && operands.size() == 2 && operands[1].rank() == x.rank()) {
    Scores scores;
    scores.queries = without_factor(operands[0], scores.scale);
    scores.keys = without_factor(operands[1], scores.scale);
    return scores;
  }
  for (int side = 0; x->op == Op::kAdd && side < 2; ++side) {
    if (auto scores = parse_scores(operands[side], steps_left - 1)) {
      scores->add(operands[1 - side]);
      return scores;
    }
  }
  for (int side = 1; x->op == Op::kWhere && side < 3; ++side) {
    const double filler = real_constant(operands[3 - side]).value_or(0);
    auto scores =
        filler <= kMaskedScore ? parse_scores(operands[side], steps_left - 1) : std::nullopt;
    if (!scores) continue;
    const Value zero = full(x.graph(), {x.dtype(), {}}, 0);
    const Value condition = before_broadcast(operands[0]);
    scores->add(where(side == 1 ? condition : ~condition, zero, full_like(zero, filler)));
    return scores;
  }

  double factor = 1;
  const Value inner = without_factor(x, factor);
  auto scores = inner == x ? std::nullopt : parse_scores(inner, steps_left - 1);
  if (!scores || scores->mask) return {};
  scores->scale *= factor;
  return scores;
}

// Looks through the where(isnan(w), 0, w) that PyTorch puts after its softmax.
Value before_nan_guard(Value x) {
  if (x->op != Op::kWhere || real_constant(x->operands[1]) != 0.0) return x;
  const Value test = x->operands[0];
  const Value weights = x->operands[2];
  return test->op == Op::kNe && test->operands == std::vector{weights, weights} ? weights : x;
}

// The newer exporter transposes keys with batch and heads flattened into one axis.
Value untransposed(Value keys) {
  const Value flat = keys->op == Op::kReshape ? keys->operands[0] : keys;
  const Shape matrices = {keys.size(0) * keys.size(1), keys.size(2), keys.size(3)};
  if (flat.shape() != matrices) return transpose(keys, 2, 3);
  const bool undoes = flat->op == Op::kPermute && flat->get<Axes>().axes == std::vector{0, 2, 1};
  return reshape(undoes ? flat->operands[0] : transpose(flat, 1, 2),
                 {keys.size(0), keys.size(1), keys.size(3), keys.size(2)});
}

// With grouped queries, each head of keys and values is repeated. Gives them as they were, or x.
Value before_repetition(Value x) {
  Value repeated = x;
  while (repeated->op == Op::kReshape) repeated = repeated->operands[0];
  if (repeated->op != Op::kBroadcast || repeated.rank() != 5) return x;
  const Value heads = repeated->operands[0];
  const bool fits = heads.shape() == Shape{x.size(0), heads.size(1), 1, x.size(2), x.size(3)} &&
                    heads.size(1) * repeated.size(2) == x.size(1);
  return fits ? squeeze(heads, {2}) : x;
}

// Queries of [batch, key heads, group, tokens, size], over whose groups keys and values broadcast.
Value grouped_attention(const Scores& scores, Value values) {
  const Value queries = scores.queries, keys = before_broadcast(scores.keys);
  const Size &batch = queries.size(0), &heads = queries.size(1), &group = queries.size(2);
  values = before_broadcast(values);
  for (const Value x : {keys, values})
    if (x.size(0) != batch || x.size(1) != heads || x.size(2) != 1) return {};

  const auto merged = [](Value x) {
    return reshape(x, {x.size(0), x.size(1) * x.size(2), x.size(3), x.size(4)});
  };
  Value mask = scores.mask;
  if (mask && mask.size(1) * mask.size(2) != 1)
    mask = broadcast_to(mask, {mask.size(0), heads, group, mask.size(3), mask.size(4)});
  const Value y = attention(merged(queries), transpose(merged(keys), 2, 3), merged(values),
                            mask ? merged(mask) : mask, {.scale = scores.scale});
  return reshape(y, {batch, heads, group, y.size(2), y.size(3)});
}

}  // namespace

Value as_attention(Value product) {
  const Value weights = before_nan_guard(product->operands[0]);
  Value values = product->operands[1];
  const int rank = weights.rank();
  if (weights->op != Op::kSoftmax || (rank != 4 && rank != 5) ||
      weights->get<Axis>().axis != rank - 1 || values.rank() != rank)
    return {};
  const auto scores = parse_scores(weights->operands[0], kMostScoreSteps);
  if (!scores) return {};
  if (rank == 5) return grouped_attention(*scores, values);

  Value keys = untransposed(scores->keys);
  const Value few_keys = before_repetition(keys);
  const Value few_values = before_repetition(values);
  if (few_keys.size(1) == few_values.size(1)) {
    keys = few_keys;
    values = few_values;
  }
  return attention(scores->queries, keys, values, scores->mask, {.scale = scores->scale});
}

}  // namespace sluice::onnx
