#include "graph/contractions.h"

#include <algorithm>
#include <set>

#include "graph/builder.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

// Up to here, a library's attention spends more on its launches than it gains.
constexpr int64_t kFewScores = 1 << 22;

bool is_at_most(const Size& size, int64_t most) {
  return size.constant().value_or(INT64_MAX) <= most;
}
bool is_head_width(const Size& size) { return is_at_most(size, kWidestHead); }

// Whether each element of the node needs one element of its i-th operand, and unconditionally.
bool maps_elements(const Node& node, size_t i) {
  return is_elementwise(node.op) || is_view(node.op) || (node.op == Op::kGather && i > 0);
}

bool has_no_elements(Value value) { return product(value.shape()) == 0; }

Value spelled_out(const Node& node, std::span<const Value> in) {
  const auto& [scale, causal] = node.get<Attending>();
  const Value q = in[0], k = repeat_heads(in[1], q.size(1)), v = repeat_heads(in[2], q.size(1));
  Graph& graph = q.graph();
  Value scores = contraction(q, k, {}, DType::kFloat32) * scale;
  Value visible = causal ? le(iota(graph, scores.shape(), 3), iota(graph, scores.shape(), 2))
                         : full(graph, {DType::kBool, {}}, 1);
  if (in.size() == 4 && in[3].dtype() == DType::kBool) {
    visible = visible & in[3];
  } else if (in.size() == 4) {
    scores = scores + cast(in[3], DType::kFloat32);
  }
  return attention_sum(Op::kSoftmaxSum, visible, scores, v, q.dtype());
}

Graph decompose_where(Graph graph, const std::function<bool(const Node&)>& is_wanted) {
  if (std::ranges::none_of(graph.nodes(), [&](Value node) { return is_wanted(*node); }))
    return graph;
  return rebuild(graph, [&](Graph&, const Node& node, std::span<const Value> operands) {
    return is_wanted(node) ? decomposition(node, operands) : Value();
  });
}

}  // namespace

std::vector<bool> find_scores(const Graph& graph) {
  std::vector<bool> is_score(graph.nodes().size(), true);
  for (const Output& output : graph.outputs()) is_score[output.value->id] = false;
  for (auto user = graph.nodes().rbegin(); user != graph.nodes().rend(); ++user) {
    const Node& node = **user;
    const bool fits = node.op == Op::kContraction ? is_head_width(node.operands[0].size(-1))
                                                  : maps_elements(node, 1) || node.op == Op::kIota;
    if (!fits) is_score[node.id] = false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool takes_scores =
          is_attention_sum(node.op) ? i < 2 : is_score[node.id] && maps_elements(node, i);
      if (!takes_scores) is_score[node.operands[i]->id] = false;
    }
  }
  return is_score;
}

Graph generate_matmuls(const Graph& graph, const std::function<bool(const Node&)>& is_wanted) {
  return rebuild(graph, [&](Graph&, const Node& node, std::span<const Value> in) -> Value {
    if (node.op != Op::kMatMul || !is_half(node.type.dtype) || !is_wanted(node)) return {};
    return contraction(in[0], transpose(in[1], -2, -1), in.size() > 2 ? in[2] : Value(),
                       node.type.dtype);
  });
}

Graph generate_attention(const Graph& graph) {
  return rebuild(graph, [](Graph&, const Node& node, std::span<const Value> in) -> Value {
    if (node.op != Op::kAttention || !is_half(node.type.dtype)) return {};
    const Size scores = product(std::span(in[0].shape()).first(3)) * in[1].size(2);
    const bool is_small = is_at_most(in[0].size(2), kFewRows) || is_at_most(scores, kFewScores);
    const bool fits = is_head_width(in[0].size(3)) && is_head_width(in[2].size(3));
    return is_small && fits ? spelled_out(node, in) : Value();
  });
}

Graph decompose_untiled(Graph graph, Tiled tiled) {
  const auto fits = [&](const Node& node, DType dtype) {
    return (is_half(dtype) ? tiled.halves : dtype == DType::kFloat32 && tiled.floats) &&
           std::ranges::none_of(node.operands, has_no_elements);
  };
  // The sums first, since their weights are then no longer scores.
  graph = decompose_where(std::move(graph), [&](const Node& node) {
    if (!is_attention_sum(node.op)) return false;
    if (node.operands[1].dtype() != DType::kFloat32) return true;
    if (node.op == Op::kLogSumExp) return !fits(node, DType::kFloat16);
    return !fits(node, node.operands[2].dtype()) || !is_head_width(node.operands[2].size(-1));
  });
  const std::vector<bool> is_score = find_scores(graph);
  return decompose_where(std::move(graph), [&](const Node& node) {
    return node.op == Op::kContraction && !(fits(node, node.operands[0].dtype()) &&
                                            (is_score[node.id] || tiled.lone_contractions));
  });
}

bool has_quantized_weight(const Node& matmul) {
  constexpr size_t kMostNodes = 64;
  constexpr int64_t kMostElementsPerInteger = 16;
  const std::optional<int64_t> elements = product(matmul.operands[1].shape()).constant();
  std::vector<Value> pending = {matmul.operands[1]};
  for (std::set<int> seen; elements && !pending.empty() && seen.size() < kMostNodes;) {
    const Value value = pending.back();
    pending.pop_back();
    if (!seen.insert(value->id).second) continue;
    if (value->op == Op::kInput || value->op == Op::kConstant) {
      const int64_t stored = product(value.shape()).constant().value_or(0);
      if (is_integer(value.dtype()) && stored * kMostElementsPerInteger >= *elements) return true;
    } else if (maps_elements(*value, 1) || value->op == Op::kConcat || value->op == Op::kTake ||
               value->op == Op::kDequantize) {
      pending.insert(pending.end(), value->operands.begin(), value->operands.end());
    }
  }
  return false;
}

}  // namespace sluice::graph
