#include "share/slicing/cut.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/rounding.h"

namespace sluice::share {
namespace {

constexpr int64_t kGranule = 64;  // Rows or columns. It keeps every slice aligned like the whole.
constexpr int64_t kMostSlices = 512;
constexpr int64_t kMostTrials = 128;
constexpr int64_t kLongestTile = 1024;
// In slices. Leaving room costs a job its throughput, and shorter waves hardly show in a tail.
constexpr double kLongestFullWave = 2.5;

std::vector<Axis> axes_of(const Matmul& matmul) {
  std::vector<Axis> axes;
  if (matmul.batch_may_be_cut && matmul.batch > 1) axes.push_back(Axis::kBatch);
  if (matmul.columns_may_be_cut) axes.push_back(Axis::kColumns);
  if (matmul.rows_may_be_cut) axes.push_back(Axis::kRows);
  return axes;
}

// The longest part along `axis` that launches no more blocks than `smallest` does.
int64_t tile_extent(const Matmul& smallest, Axis axis, int64_t most, const BlockCount& blocks) {
  const auto least = blocks(smallest);
  int64_t extent = kGranule;
  while (extent < std::min(most, kLongestTile) &&
         blocks(smallest.part(axis, 0, std::min(extent + kGranule, most))) == least) {
    extent += kGranule;
  }
  return extent;
}

// A grid may be padded with blocks that end at once, as CUTLASS's are, and a wave that counts them
// leaves SMs idle. This counts a part's tiles, where they can be found and are fewer.
BlockCount without_padding(const Matmul& matmul, const BlockCount& blocks) {
  // A convolution can't even dry-run a part of an image.
  if (!matmul.rows_may_be_cut && !matmul.columns_may_be_cut) return blocks;
  const auto corner = [&](int64_t rows, int64_t columns) {
    return matmul.part(Axis::kBatch, 0, 1)
        .part(Axis::kRows, 0, std::min(rows, matmul.m))
        .part(Axis::kColumns, 0, std::min(columns, matmul.n));
  };
  const Matmul smallest = corner(kGranule, kGranule);
  const std::optional<int64_t> of_a_tile = blocks(smallest);
  if (!of_a_tile) return blocks;
  const int64_t rows = tile_extent(smallest, Axis::kRows, matmul.m, blocks);
  const int64_t columns = tile_extent(smallest, Axis::kColumns, matmul.n, blocks);
  if (blocks(corner(rows, columns)) != of_a_tile) return blocks;

  return [=](const Matmul& part) -> std::optional<int64_t> {
    const std::optional<int64_t> launched = blocks(part);
    if (!launched) return std::nullopt;
    const int64_t tiles = ceil_div(part.m, rows) * ceil_div(part.n, columns);
    return std::min(*launched, tiles * part.batch * *of_a_tile);
  };
}

struct RatedCut {
  Cut cut;
  double badness;
};

class Cutter {
 public:
  Cutter(const Matmul& matmul, Axis axis, const BlockCount& blocks)
      : matmul_(matmul), axis_(axis), blocks_(blocks) {}

  std::optional<RatedCut> cut_for(const CutGoal& goal) const {
    const double ideal = std::max(seconds(goal.slice) / seconds(goal.whole), 1.0 / kMostSlices) *
                         static_cast<double>(extent());

    // Slices are whole waves, since a part of one takes as long.
    int64_t full = goal.wave;
    // A persistent kernel launches one full wave however many tiles it has.
    const bool is_persistent = blocks_(matmul_) <= full;
    Wave wave = widest_within(is_persistent ? full - 1 : full);
    if (wave.width > kLongestFullWave * ideal && goal.roomy_wave > 0) {
      full = goal.roomy_wave;
      wave = widest_within(full);
    }
    if (wave.width == 0) wave = {axis_ == Axis::kBatch ? granule() : 4 * granule(), full};
    // A second wave, however thin, takes as long as the first, so a cut in front of it is free.
    if (is_persistent && 2 * wave.width > extent()) return std::nullopt;

    const int64_t waves = std::max<int64_t>(1, std::llround(ideal / wave.width));
    for (int64_t more = 0; more < 4; ++more) {
      const auto cut = cut_at((waves + more) * wave.width);
      if (!cut) continue;
      // Idle SMs cost the job its throughput, which weighs more than a slice's length.
      const double fill = static_cast<double>(wave.blocks) / full;
      return RatedCut{*cut, std::pow(std::max(cut->width / ideal, 1.0), 0.25) / fill};
    }
    return std::nullopt;
  }

 private:
  struct Wave {
    int64_t width = 0;
    int64_t blocks = 0;
  };

  int64_t granule() const { return axis_ == Axis::kBatch ? matmul_.batch_granule : kGranule; }
  int64_t extent() const { return matmul_.extent(axis_); }

  Wave widest_within(int64_t most_blocks) const {
    Wave widest;
    for (int64_t trial = 1; trial <= kMostTrials && trial * granule() < extent(); ++trial) {
      const auto blocks = blocks_(matmul_.part(axis_, 0, trial * granule()));
      if (blocks && *blocks > most_blocks) break;
      if (blocks) widest = {trial * granule(), *blocks};
    }
    return widest;
  }

  // A remainder that can't run alone joins the slice before it.
  std::optional<Cut> cut_at(int64_t width) const {
    for (const int64_t slices : {ceil_div(extent(), width), extent() / width}) {
      const Cut cut{axis_, width, slices};
      if (slices > 1 && is_allowed(cut)) return cut;
    }
    return std::nullopt;
  }

  bool is_allowed(const Cut& cut) const {
    for (int64_t index = cut.slices - 1; index >= 0; --index) {
      if (!blocks_(cut.slice(matmul_, index))) return false;
    }
    return true;
  }

  const Matmul& matmul_;
  Axis axis_;
  const BlockCount& blocks_;
};

}  // namespace

Matmul Cut::slice(const Matmul& whole, int64_t index) const {
  const int64_t first = index * width;
  return whole.part(axis, first, index + 1 == slices ? whole.extent(axis) - first : width);
}

std::optional<Cut> choose_cut(const Matmul& matmul, const CutGoal& goal, const BlockCount& blocks) {
  if (!is_worth_cutting(goal.whole, goal.slice)) return std::nullopt;
  const BlockCount working = without_padding(matmul, blocks);
  std::optional<RatedCut> best;
  for (const Axis axis : axes_of(matmul)) {
    const auto rated = Cutter(matmul, axis, working).cut_for(goal);
    if (rated && (!best || rated->badness < best->badness)) best = rated;
  }
  return best ? std::optional(best->cut) : std::nullopt;
}

}  // namespace sluice::share
