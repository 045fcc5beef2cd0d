#pragma once

#include <string_view>

namespace sluice::graph {

// The name of a Call that the CPU's library runs. Its operands are x, float32 [M, K]; codes of four
// bits, uint8 [N, K / 2] with the low one first; scales, float32 [N, blocks]; and zero points like
// the scales but uint8, which are 8 if absent. It gives x times the transposed weights, [M, N].
// A block is a multiple of 8 codes.
inline constexpr std::string_view kPackedMatmul = "packed_matmul";

}  // namespace sluice::graph
