#include "share/cut.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace sluice::share {
namespace {

constexpr int64_t kGranule = 64;  // Rows or columns. It keeps every slice aligned like the whole.
constexpr int64_t kMostSlices = 512;
constexpr int64_t kMostTrials = 128;
constexpr int kTooLongAWave = 8;  // In slices.

std::vector<Axis> axes_of(const Product& product) {
  std::vector<Axis> axes;
  if (product.batch_may_be_cut && product.batch > 1) axes.push_back(Axis::kBatch);
  if (product.columns_may_be_cut) axes.push_back(Axis::kColumns);
  if (product.rows_may_be_cut) axes.push_back(Axis::kRows);
  return axes;
}

struct RatedCut {
  Cut cut;
  double badness;
};

class Cutter {
 public:
  Cutter(const Product& product, Axis axis, const BlockCount& blocks)
      : product_(product), axis_(axis), blocks_(blocks) {}

  std::optional<RatedCut> cut_for(const CutGoal& goal) const {
    const double ideal = std::max(seconds(goal.slice) / seconds(goal.whole), 1.0 / kMostSlices) *
                         static_cast<double>(extent());

    // Slices are whole waves, since a part of one takes as long.
    int64_t full = goal.wave;
    Wave wave = widest_under(full);
    if (wave.width > kTooLongAWave * ideal && goal.roomy_wave > 0) {
      full = goal.roomy_wave;
      wave = widest_under(full + 1);
    }
    if (wave.width == 0) wave = {axis_ == Axis::kBatch ? 1 : 4 * kGranule, full};
    if (2 * wave.width > extent()) return std::nullopt;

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

  int64_t granule() const { return axis_ == Axis::kBatch ? 1 : kGranule; }
  int64_t extent() const { return product_.extent(axis_); }

  // The widest slice with fewer than `limit` blocks. Not "at most": a persistent kernel launches
  // one full wave however many tiles it has.
  Wave widest_under(int64_t limit) const {
    Wave widest;
    for (int64_t trial = 1; trial <= kMostTrials && trial * granule() < extent(); ++trial) {
      const auto blocks = blocks_(product_.part(axis_, 0, trial * granule()));
      if (blocks && *blocks >= limit) break;
      if (blocks) widest = {trial * granule(), *blocks};
    }
    return widest;
  }

  // A remainder that can't run alone joins the slice before it.
  std::optional<Cut> cut_at(int64_t width) const {
    for (const int64_t slices : {(extent() + width - 1) / width, extent() / width}) {
      const Cut cut{axis_, width, slices};
      if (slices > 1 && is_allowed(cut)) return cut;
    }
    return std::nullopt;
  }

  bool is_allowed(const Cut& cut) const {
    for (int64_t index = cut.slices - 1; index >= 0; --index) {
      if (!blocks_(cut.slice(product_, index))) return false;
    }
    return true;
  }

  const Product& product_;
  Axis axis_;
  const BlockCount& blocks_;
};

}  // namespace

Product Cut::slice(const Product& whole, int64_t index) const {
  const int64_t first = index * width;
  return whole.part(axis, first, index + 1 == slices ? whole.extent(axis) - first : width);
}

std::optional<Cut> choose_cut(const Product& product, const CutGoal& goal,
                              const BlockCount& blocks) {
  if (!is_worth_cutting(goal.whole, goal.slice)) return std::nullopt;
  std::optional<RatedCut> best;
  for (const Axis axis : axes_of(product)) {
    const auto rated = Cutter(product, axis, blocks).cut_for(goal);
    if (rated && (!best || rated->badness < best->badness)) best = rated;
  }
  return best ? std::optional(best->cut) : std::nullopt;
}

}  // namespace sluice::share
