#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace sluice::npu {

// What a decoder calls its inputs and outputs.
struct DecoderPorts {
  std::string token_ids, position_ids;
  std::vector<std::string> past;  // Keys and values.
};

// Inputs that the compiler adds.
inline constexpr char kLastIndexPort[] = "last_index", kPositionPort[] = "position_ids";

// For a decoder imported with the length of its past as a symbol. Whatever it counts from that
// length is counted from its positions instead, which become the input `position_ids` if it has
// none. All sizes are then fixed for a past of `past` tokens, and the input `mask`, if there is
// one, at ones.
graph::Graph expose_positions(const graph::Graph& graph, const DecoderPorts& ports,
                              const std::string& mask, int64_t past);

// Scores that are replaced by -1e4 or less become minus infinity, so that attention is recognized.
graph::Graph harden_masks(const graph::Graph& graph);

// `context`, or less if a step of one token would look its position up past the end of a table.
int64_t longest_context(const graph::Graph& step, const DecoderPorts& ports, int64_t context);

// A decoder as exported takes its past keys and values as inputs and gives them back longer. This
// gives one step of it without them: attention is causal over the new tokens alone, for the cache
// to extend, and the one output is the logits of the token that the new input `last_index` names.
// An UnsupportedError says why if that would change what the model computes.
graph::Graph detach_cache(const graph::Graph& graph, const DecoderPorts& ports);

}  // namespace sluice::npu
