#include "npu/import/rotary.h"

namespace sluice::npu {
namespace {

using graph::Op;

// If `turned` is concat(-second half, first half) of some x along the last axis: that x.
graph::Value turned_from(graph::Value turned) {
  if (turned->op != Op::kConcat || turned.rank() != 4 || turned->operands.size() != 2 ||
      turned->get<graph::Axis>().axis != 3 || turned->operands[0]->op != Op::kNeg) {
    return {};
  }
  const graph::Value high = turned->operands[0]->operands[0], low = turned->operands[1];
  const auto is_half_from = [&](graph::Value half, const graph::Size& start) {
    return half->op == Op::kSlice && half->operands[0].shape() == turned.shape() &&
           half.shape() == low.shape() &&
           half->get<graph::Slicing>() == graph::Slicing{{0, 0, 0, start}, {1, 1, 1, 1}};
  };
  const bool matches = is_half_from(low, 0) && is_half_from(high, low.size(3)) &&
                       low->operands[0] == high->operands[0];
  return matches ? low->operands[0] : graph::Value();
}

}  // namespace

std::vector<graph::Value> rotary_operands(graph::Value node) {
  if (node->op != Op::kAdd) return {};
  for (int choice = 0; choice < 8; ++choice) {  // Each of the three ops commutes.
    const graph::Value plain = node->operands[choice & 1], other = node->operands[~choice & 1];
    if (plain->op != Op::kMul || other->op != Op::kMul) return {};
    const int i = choice >> 1 & 1, j = choice >> 2;
    if (plain->operands[i] == turned_from(other->operands[j])) {
      return {plain->operands[i], plain->operands[1 - i], other->operands[1 - j]};
    }
  }
  return {};
}

}  // namespace sluice::npu
