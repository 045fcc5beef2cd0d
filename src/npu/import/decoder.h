#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "npu/ir.h"

namespace sluice::npu {

// What a decoder calls its inputs and outputs.
struct DecoderPorts {
  std::string token_ids, position_ids;
  std::vector<std::string> past;  // Keys and values.
};

using TraitsByName = std::map<std::string, AttentionTraits>;  // Of attention nodes.

// Inputs that the compiler adds.
inline constexpr char kLastIndexPort[] = "last_index", kPositionPort[] = "position_ids";

// Scores that are replaced by -1e4 or less become minus infinity, so that attention is recognized.
graph::Graph harden_masks(const graph::Graph& graph);

// Takes cap * tanh(score / cap) out of the graph and into `traits`, for the same reason.
graph::Graph lift_score_caps(const graph::Graph& graph, TraitsByName& traits);

// A decoder as exported takes its past keys and values as inputs and gives them back longer. This
// gives one step of it without them: attention is causal over the new tokens alone, for the cache
// to extend, and the one output is the logits of the token that the new input `last_index` names.
// Sliding windows go into `traits`. Attention to what no token changes stays as it is.
// An UnsupportedError says why if that would change what the model computes.
graph::Graph detach_cache(const graph::Graph& graph, const DecoderPorts& ports,
                          TraitsByName& traits);

// A graph that means by itself what this one means with its traits.
graph::Graph spell_out_traits(const graph::Graph& graph, const TraitsByName& traits);

}  // namespace sluice::npu
