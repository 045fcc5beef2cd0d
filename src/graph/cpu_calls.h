#pragma once

#include <string_view>

// The names of the Calls that the CPU's library runs.
namespace sluice::graph {

// Its operands are x, float32 [M, K]; codes of four bits, uint8 [N, K / 2] with the low one first;
// scales, float32 [N, blocks]; and zero points like the scales but uint8, which are 8 if absent. It
// gives x times the transposed weights, [M, N]. A block is a multiple of 8 codes.
inline constexpr std::string_view kPackedMatmul = "packed_matmul";

// Bytes: saturate(round((conv(x, weight) + bias) * gain) + zero point). Its operands are x, uint8;
// the weight, int8; and the bias and gain of each channel, float32. x and the result are
// channels-last. Its sizes are the zero point, the groups, and then for each spatial axis the
// stride, the dilation and the padding before and after.
inline constexpr std::string_view kRequantizedConv = "requantized_conv";

}  // namespace sluice::graph
