// Each output is a weighted sum over every choice of one tap from each spatial axis.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

constexpr int kMostGridAxes = 3;

struct Tap {
  Value position;  // A whole number, held as a float.
  Value weight;
};

std::vector<Tap> taps_around(Value at, std::string_view mode) {
  if (mode == "nearest") return {{map(Op::kRound, at), full_like(at, 1)}};
  const Value below = map(Op::kFloor, at);
  const Value t = at - below;
  if (mode.ends_with("linear")) return {{below, 1 - t}, {below + 1, t}};

  static constexpr double kA = -0.75;  // Of Keys' cubic kernel.
  const auto near = [](Value d) { return (d * (kA + 2) - (kA + 3)) * d * d + 1; };
  const auto far = [](Value d) { return (((d - 5) * d + 8) * d - 4) * kA; };
  return {
      {below - 1, far(t + 1)}, {below, near(t)}, {below + 1, near(1 - t)}, {below + 2, far(2 - t)}};
}

// The mirrors stand on the outer pixels' centres if corners are aligned, and else on their edges.
Value reflected(Value position, const Size& size, bool aligned) {
  const Size period = aligned ? max(size * 2 - 2, 1) : size * 2;
  const Value phase = elementwise(Op::kMod, {position, full_like(position, period)});
  return minimum(phase, (aligned ? period : period - 1) - phase);
}

// Their positions are indices, all in range.
std::vector<Tap> axis_taps(const Call& call, Value unit_coordinate, const Size& size) {
  const bool aligned = call.flag("align_corners");
  const auto padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
  const Value at =
      aligned ? (unit_coordinate + 1) * 0.5 * (size - 1) : ((unit_coordinate + 1) * size - 1) * 0.5;
  auto taps =
      taps_around(at, call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}));
  for (auto& [position, weight] : taps) {
    if (padding == "zeros")
      weight = where(le(0, position) & lt(position, size), weight, full_like(weight, 0));
    if (padding == "reflection") position = reflected(position, size, aligned);
    position =
        as_index(where(le(0, position), minimum(position, size - 1), full_like(position, 0)));
  }
  return taps;
}

// Sums over the axes that `indices` has yet to fix.
Value sum_over_taps(Value x, std::span<const std::vector<Tap>> taps, std::vector<Value> indices) {
  if (indices.size() == taps.size()) {
    std::vector<int> follows = {0, 1};
    follows.resize(x.rank(), Indexing::kIndexed);
    return gather(x, indices, follows, with_size(indices.front().shape(), 1, x.size(1)));
  }
  const std::vector<Tap>& choices = taps[indices.size()];
  indices.emplace_back();
  Value total;
  for (const auto& [position, weight] : choices) {
    indices.back() = position;
    const Value term = sum_over_taps(x, taps, indices) * weight;
    total = total ? total + term : term;
  }
  return total;
}

}  // namespace

Value convert_grid_sample(Call& call) {
  const Value x = call.ranked(0, 3, 2 + kMostGridAxes);
  const Value grid = unsqueeze(widen(call.ranked(1, x.rank(), x.rank())), 1);
  std::vector<std::vector<Tap>> taps;
  for (int axis = 2; axis < x.rank(); ++axis)  // A grid point lists the last axis first.
    taps.push_back(axis_taps(call, pick(grid, -1, x.rank() - 1 - axis), x.size(axis)));
  return cast(sum_over_taps(cast(x, grid.dtype()), taps, {}), x.dtype());
}

}  // namespace sluice::onnx
