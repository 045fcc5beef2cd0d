#pragma once

#include <string>
#include <vector>

#include "npu/import/decoder.h"

// How a decoder knows where its tokens stand.
namespace sluice::npu {

// For a decoder imported with the length of its past as a symbol. Whatever it counts from that
// length is counted from its positions instead, which become the input `position_ids` if it has
// none. All sizes are then fixed for a past of `past` tokens, and the input `mask`, if there is
// one, at ones.
graph::Graph expose_positions(const graph::Graph& graph, const DecoderPorts& ports,
                              const std::string& mask, int64_t past);

// `context`, or less if a step of one token would look its position up past the end of a table.
int64_t longest_context(const graph::Graph& step, const DecoderPorts& ports, int64_t context);

bool is_position_input(graph::Value node, const DecoderPorts& ports);
// A value for such an input: `first`, `first + 1`... in each row.
Tensor positions_from(int64_t first, graph::Value input);

// The lookups whose indices come from the positions and from no other input.
std::vector<graph::Value> position_lookups(const graph::Graph& graph, const DecoderPorts& ports);
int64_t table_rows(graph::Value take);

}  // namespace sluice::npu
