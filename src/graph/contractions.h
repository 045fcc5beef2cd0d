#pragma once

#include <functional>

#include "graph/graph.h"

// Passes over the matmuls and the attention that Sluice generates.
//
// Attention with any score and mask needs no op of its own. A Contraction gives the scores,
// ordinary ops change them, and a SoftmaxSum or the like takes them. Lowering keeps all that lies
// between in registers. The gradient is three WeightedSums of two Contractions.
namespace sluice::graph {

// The longest head that a kernel holds.
inline constexpr int64_t kWidestHead = 256;
// With no more rows than this, a matmul or an attention is bound by reading its other operands.
inline constexpr int64_t kFewRows = 16;

// By node id: whether only attention's masks and weights need it, element by element.
std::vector<bool> find_scores(const Graph& graph);

// Makes a Contraction of each MatMul of halves that `is_wanted`.
Graph generate_matmuls(const Graph& graph, const std::function<bool(const Node&)>& is_wanted);
// Spells out each Attention of halves with few queries, as in decoding, or few scores.
Graph generate_attention(const Graph& graph);

// What a device has kernels for.
struct Tiled {
  bool halves = false;
  bool floats = false;
  bool lone_contractions = false;  // Those that are not scores.
};
// Decomposes the rest.
Graph decompose_untiled(Graph graph, Tiled tiled);

// Whether a matmul's weight is computed from a tensor of integers about as large.
bool has_quantized_weight(const Node& matmul);

}  // namespace sluice::graph
