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

// For a decoder that takes no positions, imported with the length of its past as a symbol. Whatever
// it counts from that length is counted from the new input `position_ids` instead. All sizes are
// then fixed for a past of `past` tokens, and the input `mask`, if there is one, at ones.
graph::Graph expose_positions(const graph::Graph& graph, const DecoderPorts& ports,
                              const std::string& mask, int64_t past);

// A decoder as exported takes its past keys and values as inputs and gives them back longer. This
// gives one step of it without them: attention is causal over the new tokens alone, for the cache
// to extend, and the one output is the logits of the token that the new input `last_index` names.
// An UnsupportedError says why if that would change what the model computes.
graph::Graph detach_cache(const graph::Graph& graph, const DecoderPorts& ports);

}  // namespace sluice::npu
