#include "npu/tiling/product_tiling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

using cmdq::Engine;

// Not a price of the hardware: among tilings that are about as fast, it favours the shorter queue.
constexpr double kCyclesPerEntry = 8;
constexpr double kTrustInArrays = 4;

class ProductEstimator {
 public:
  ProductEstimator(const TileBuilder& builder, const ProductProblem& problem)
      : p_(problem),
        hardware_(builder.hardware()),
        limit_(builder.buffer_limit()),
        te_correction_(builder.correction(Engine::kTensor)),
        dma_correction_(builder.correction(Engine::kDma)),
        move_correction_(builder.correction(Engine::kMove)) {}

  // The operand of the outer loop stays for one turn of it, and the other for the whole product.
  ProductTiling tiling(int64_t rows, int64_t cols, int64_t depth, bool rows_outermost) const {
    // Weights get less room, since those of the next layer load meanwhile.
    const int64_t left_room = hardware_.spm_bytes() * 3 / 8,
                  right_room = hardware_.spm_bytes() * 5 / 16;
    const int64_t chain = longest_chain(rows, cols, depth);
    return {rows,
            cols,
            depth,
            rows_outermost,
            p_.left.bytes((rows_outermost ? rows * chain : p_.m) * p_.k) <= left_room,
            p_.right.bytes((rows_outermost ? p_.n : cols) * p_.k) <= right_room,
            chain};
  }

  int64_t largest_buffer(const ProductTiling& t) const {
    const Format sums = t.depth < p_.k ? Format{} : p_.result;
    const int64_t patch = p_.patch_elements ? p_.patch_elements(t.rows, t.depth) : 0;
    return std::max(
        {p_.left.bytes(std::max(t.rows * t.depth, patch)), p_.right.bytes(t.cols * t.depth),
         sums.bytes(t.rows * t.cols),
         Format{}.bytes(t.cols * (p_.group_size ? ceil_div(t.depth, p_.group_size) : 1))});
  }

  bool fits(const ProductTiling& t) const { return largest_buffer(t) <= limit_; }

  double entries(const ProductTiling& t) const {
    return 1. * ceil_div(p_.m, t.rows) * ceil_div(p_.n, t.cols) * ceil_div(p_.k, t.depth);
  }

  // The engines work side by side, so the busiest sets the time. What one tile takes from its first
  // load to its result overlaps with the neighbouring layers only in part.
  double cycles(const ProductTiling& t) const {
    const double row_tiles = ceil_div(p_.m, t.rows), col_tiles = ceil_div(p_.n, t.cols);
    const double slices = ceil_div(p_.k, t.depth), tiles = row_tiles * col_tiles;
    const double left_passes = t.keeps_left ? 1 : col_tiles;
    const double right_passes = t.keeps_right ? 1 : std::ceil(row_tiles / t.chain);
    const double left_fetches = left_passes * row_tiles * slices;
    const double right_fetches = right_passes * col_tiles * slices;

    const double left_bytes = left_passes * p_.left.bytes(p_.m * p_.k);
    const double right_bytes = right_passes * p_.right.bytes(p_.n * p_.k);
    double loaded = 0, loads = 0, moved = col_tiles > 1 ? p_.result.bytes(p_.m * p_.n) : 0;
    (p_.right_in_dram ? loaded : moved) += right_bytes;
    if (p_.right_in_dram) loads += right_fetches;
    double input_bytes = left_bytes;
    if (p_.patch_elements) {
      moved += left_bytes;
      input_bytes = left_fetches * p_.left.bytes(p_.patch_elements(t.rows, t.depth));
    }
    const bool in_place = p_.free_rows > 0 && (p_.free_rows % t.rows == 0 || p_.free_rows >= p_.m);
    if (p_.left_in_dram) {
      loaded += input_bytes;
      loads += left_fetches;
    } else if (!in_place) {
      moved += input_bytes;
    }

    const double rate = cmdq::dram_bytes_per_cycle(hardware_) / dma_correction_;
    const double te = te_cycles(t) * te_correction_;
    const double setups = loads * hardware_.dma.t_setup;
    const double dma =
        std::max(loaded / rate, (loaded / rate + setups) / hardware_.transfers_in_flight());
    const double move = moved / hardware_.spm.move_bytes_per_cycle * move_correction_;
    const double busiest = std::max({te / std::min<double>(hardware_.num_te, tiles), dma, move});
    const double first_load = p_.right.bytes(t.cols * t.depth) / rate;
    // Large buffers leave holes in SPM and little room to load ahead.
    const double crowding = 2. * largest_buffer(t) / hardware_.spm_bytes();
    const double queue = kCyclesPerEntry * (entries(t) + left_fetches + right_fetches);
    const double overhead =
        busiest * crowding * crowding + (te / tiles) / 2 + (first_load + dma + move) / 8 + queue;
    // A real array pays for every cut, which is certain, where these overheads are guesses.
    return busiest + (is_ideal() ? overhead : overhead / kTrustInArrays);
  }

 private:
  bool is_ideal() const { return hardware_.te.dataflow == cmdq::Dataflow::kIdeal; }

  // A bank bounds a tile's sums, but those of several tiles can lie in several. Among many TEs
  // nothing keeps a chain on one.
  int64_t longest_chain(int64_t rows, int64_t cols, int64_t depth) const {
    const cmdq::Hardware::Te& te = hardware_.te;
    if (te.dataflow != cmdq::Dataflow::kWeightStationary || hardware_.num_te > 1 ||
        cols > te.array_n || depth > te.array_k) {
      return 1;
    }
    const int64_t most = hardware_.spm_bytes() / 2 / Format{}.bytes(rows * cols);
    return even_step(ceil_div(p_.m, rows), most);
  }

  double te_cycles(const ProductTiling& t) const {
    // Along each axis there are full tiles and perhaps a shorter last one.
    const auto sizes = [](int64_t total, int64_t step) {
      return std::array{std::pair(step, total / step), std::pair(total % step, int64_t{1})};
    };
    double total = 0;
    for (const auto& [m, m_count] : sizes(p_.m, t.rows)) {
      for (const auto& [n, n_count] : sizes(p_.n, t.cols)) {
        for (const auto& [k, k_count] : sizes(p_.k, t.depth)) {
          if (m * n * k == 0) continue;
          // The first tile of each chain loads the weights. A shorter last tile is seldom one.
          const int64_t firsts = m == t.rows ? ceil_div(m_count, t.chain) : t.chain == 1;
          for (const bool same : {false, true}) {
            total +=
                1. * (same ? m_count - firsts : firsts) * n_count * k_count *
                cmdq::product_cycles(m, n, k, p_.right.bits(), p_.left.bits(), hardware_, same);
          }
        }
      }
    }
    return total;
  }

  const ProductProblem& p_;
  const cmdq::Hardware& hardware_;
  int64_t limit_;
  double te_correction_, dma_correction_, move_correction_;
};

int64_t neighbour(const Ints& steps, int64_t step, int up) {
  const int64_t index = std::ranges::find(steps, step) - steps.begin();
  return steps[std::clamp<int64_t>(index - up, 0, std::ssize(steps) - 1)];
}

}  // namespace

Ints tile_steps(int64_t total, int64_t unit) {
  Ints steps;
  const int64_t units = ceil_div(total, unit);
  // 1, 2, 3, 4, 6, 8, 12... pieces.
  for (int64_t pieces = 1; steps.empty() || steps.back() > unit;
       pieces += std::max<int64_t>(1, std::bit_floor(uint64_t(pieces)) / 2)) {
    const int64_t step = std::min(total, ceil_div(units, pieces) * unit);
    if (steps.empty() || step < steps.back()) steps.push_back(step);
  }
  return steps;
}

Ints tile_steps_down_to_one(int64_t total, int64_t unit) {
  Ints steps = tile_steps(total, unit);
  while (steps.back() > 1) steps.push_back(ceil_div(steps.back(), 2));
  return steps;
}

Ints row_steps(int64_t total, int64_t unit, const cmdq::Hardware& hardware) {
  const bool in_blocks = hardware.te.dataflow == cmdq::Dataflow::kOutputStationary;
  return tile_steps_down_to_one(total, in_blocks ? hardware.te.array_k : unit);
}

ProductTiling choose_tiling(const TileBuilder& builder, const ProductProblem& problem) {
  const ProductEstimator estimator(builder, problem);
  const cmdq::Hardware::Te& te = builder.hardware().te;
  const bool holds_weights = te.dataflow == cmdq::Dataflow::kWeightStationary;
  const Ints col_steps = tile_steps_down_to_one(problem.n, te.array_n);

  // If not even the smallest tile keeps to the limit, the allocator has the last word.
  ProductTiling best =
      estimator.tiling(problem.row_steps.back(), 1, problem.depth_steps.back(), true);
  double least = std::numeric_limits<double>::infinity();
  for (const int64_t rows : problem.row_steps) {
    for (const int64_t cols : col_steps) {
      int depths_tried = 0;  // Shorter slices than the longest few that fit only add entries.
      for (const int64_t depth : problem.depth_steps) {
        if (!estimator.fits({rows, cols, depth})) continue;
        if (++depths_tried > 3 && !(holds_weights && depth >= te.array_k / 2)) break;
        for (const bool rows_outermost : {true, false}) {
          const ProductTiling tiling = estimator.tiling(rows, cols, depth, rows_outermost);
          const double cost =
              builder.layer_by_layer() ? estimator.entries(tiling) : estimator.cycles(tiling);
          if (cost < least) std::tie(best, least) = std::tie(tiling, cost);
        }
      }
    }
  }

  const LayerTuning tuning = builder.tuning();
  const ProductTiling adjusted =
      estimator.tiling(neighbour(problem.row_steps, best.rows, tuning.rows),
                       neighbour(col_steps, best.cols, tuning.cols),
                       neighbour(problem.depth_steps, best.depth, tuning.depth),
                       best.rows_outermost != tuning.other_loop_order);
  return estimator.fits(adjusted) ? adjusted : best;
}

}  // namespace sluice::npu
