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

// Best first. Whole matrices are the cleanest slices, if they are short enough.
std::vector<Axis> axes_to_try(const Product& product, const CutGoal& goal) {
  std::vector<Axis> axes;
  if (product.columns_may_be_cut) axes.push_back(Axis::kColumns);
  if (product.rows_may_be_cut)
    axes.insert(product.m > product.n ? axes.begin() : axes.end(), Axis::kRows);
  if (product.batch_may_be_cut && product.batch > 1) {
    axes.insert(goal.whole / product.batch < 2 * goal.slice ? axes.begin() : axes.end(),
                Axis::kBatch);
  }
  return axes;
}

class Cutter {
 public:
  Cutter(const Product& product, Axis axis, const BlockCount& blocks)
      : product_(product), axis_(axis), blocks_(blocks) {}

  std::optional<Cut> cut_for(const CutGoal& goal) const {
    const double ideal = std::max(seconds(goal.slice) / seconds(goal.whole), 1.0 / kMostSlices) *
                         static_cast<double>(extent());

    // Slices are whole waves, since a part of one takes as long.
    int64_t unit = widest_under(goal.wave);
    if (unit > kTooLongAWave * ideal && goal.roomy_wave > 0) {
      if (const int64_t roomy = widest_under(goal.roomy_wave + 1)) unit = roomy;
    }
    if (unit == 0) unit = axis_ == Axis::kBatch ? 1 : 4 * kGranule;

    const int64_t units = std::max<int64_t>(1, std::llround(ideal / static_cast<double>(unit)));
    for (int64_t more = 0; more < 4; ++more) {
      if (const auto cut = cut_at((units + more) * unit)) return cut;
    }
    return std::nullopt;
  }

 private:
  int64_t granule() const { return axis_ == Axis::kBatch ? 1 : kGranule; }
  int64_t extent() const { return product_.extent(axis_); }

  // The widest slice with fewer than `limit` blocks, or zero. Not "at most": a persistent kernel
  // launches one full wave however many tiles it has.
  int64_t widest_under(int64_t limit) const {
    int64_t widest = 0;
    for (int64_t trial = 1; trial <= kMostTrials && trial * granule() < extent(); ++trial) {
      const auto blocks = blocks_(product_.part(axis_, 0, trial * granule()));
      if (blocks && *blocks >= limit) break;
      if (blocks) widest = trial * granule();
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
  if (!is_worth_cutting(goal)) return std::nullopt;
  for (const Axis axis : axes_to_try(product, goal)) {
    if (const auto cut = Cutter(product, axis, blocks).cut_for(goal)) return cut;
  }
  return std::nullopt;
}

}  // namespace sluice::share
