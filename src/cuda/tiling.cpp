#include "cuda/tiling.h"

#include <algorithm>
#include <bit>

#include "cuda/lanes.h"
#include "support/rounding.h"

namespace sluice::cuda {
namespace {

using graph::Shape;
using loop::Kernel;

constexpr int kWarp = 32;
constexpr int kMinBlock = 128;
constexpr int kMaxBlock = 1024;
constexpr int kMaxCluster = 8;
// With fewer threads than this on each multiprocessor, memory latency shows.
constexpr int kBusyThreads = 1024;

int power_of_two(int64_t wanted, int least, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted, least, most)));
}

// How many elements of a row one thread can hold, beside all else that the kernel needs.
int elements_per_thread(const Kernel& kernel) {
  size_t bytes = 0;
  const std::vector<loop::Expr> exprs = kernel.expressions();
  for (const loop::Expr expr : exprs) {
    const bool whole = (expr->vars & loop::kInnerVars) && (expr->vars & ~loop::kInnerVars);
    if (expr->buffer && whole) bytes += std::max<size_t>(size_of(expr->dtype), 4);
  }
  return exprs.size() > 160 || bytes > 24 ? 8 : bytes > 8 ? 16 : 32;
}

std::vector<Tiling> shape_pointwise(Tiling tiling, int64_t groups, int64_t busy) {
  tiling.rows = groups >= busy ? 256 : kMinBlock;
  const int most = tiling.kernel.expressions().size() > 100 ? 1 : tiling.lanes > 2 ? 2 : 4;
  const auto likeliest =
      std::bit_floor<uint64_t>(std::clamp<int64_t>(groups / (4 * busy), 1, most));
  std::vector<Tiling> tilings;
  for (const uint64_t rows_per_thread : {likeliest, uint64_t{1}, 2 * likeliest}) {
    tilings.emplace_back(tiling).rows_per_thread = static_cast<int>(rows_per_thread);
  }
  return tilings;
}

// Each thread takes about `elements` of a row, and keeps them in registers if it can and may.
Tiling spread_row(Tiling tiling, int64_t groups, int64_t to_keep_busy, int elements,
                  int most_blocks) {
  const Kernel& kernel = tiling.kernel;
  const bool is_static = kernel.inner[0].is_constant();
  const int64_t to_hold_row = ceil_div(groups, std::max(elements / tiling.lanes, 1));
  const bool fits = kernel.passes() > 1 && is_static && to_hold_row <= kMaxBlock * most_blocks;
  const int64_t to_fill_sectors = kWarp / std::min(tiling.lanes, 4);
  const int64_t wanted =
      std::max(to_hold_row, std::min(groups, std::max(to_fill_sectors, to_keep_busy)));
  const int most = fits ? kMaxBlock * most_blocks : kernel.passes() > 1 ? kMaxBlock : 256;
  const int threads = power_of_two(wanted, is_static ? 1 : kWarp, most);
  if (fits) tiling.keep = Tiling::Keep::kRegisters;
  // Smaller blocks let one load while another on its multiprocessor computes.
  if (fits && threads > 512) tiling.cluster = std::min(threads / 256, most_blocks);
  tiling.sharers = threads / tiling.cluster;
  tiling.rows = std::max(kMinBlock / tiling.sharers, 1);
  if (tiling.cluster > 1) tiling.blocks_per_multiprocessor = kMaxBlock / tiling.sharers;
  return tiling;
}

// Shared memory holds about three times as much of a row as registers do, since it holds bytes as
// they were loaded. That keeps memory busy while a cluster's blocks wait for each other.
std::optional<Tiling> stash_row(Tiling tiling, int threads) {
  constexpr int64_t kBlockBytes = 40 << 10;
  constexpr int64_t kMultiprocessorBytes = 200 << 10;
  constexpr int64_t kWordBytes = 16;
  for (const loop::Expr expr : tiling.kernel.expressions()) {
    const bool whole = expr->buffer && (expr->vars & loop::var_bit(0)) && expr->phase == 0;
    if (whole && size_of(expr->dtype) * tiling.lanes == kWordBytes &&
        tiling.is_wide(*expr->buffer, expr->index, expr->guard)) {
      tiling.stashed.push_back(expr);
    }
  }
  const std::optional<int64_t> groups = tiling.kernel.inner[0].constant();
  if (!groups || tiling.stashed.empty() || tiling.kernel.passes() < 2) return {};
  tiling.keep = Tiling::Keep::kSharedMemory;
  tiling.sharers = threads;
  for (; tiling.cluster <= kMaxCluster; tiling.cluster *= 2) {
    const int64_t bytes = ceil_div(*groups, threads * tiling.cluster) * threads * kWordBytes *
                          std::ssize(tiling.stashed);
    if (bytes > kBlockBytes) continue;
    // A larger kernel needs its registers more than it needs neighbours.
    const int most_threads = tiling.kernel.expressions().size() > 40 ? 512 : 1536;
    tiling.blocks_per_multiprocessor =
        static_cast<int>(std::min<int64_t>(kMultiprocessorBytes / bytes, most_threads / threads));
    return tiling;
  }
  return {};
}

std::vector<Tiling> shape_rows(const Tiling& tiling, int64_t rows, int64_t groups, int64_t busy,
                               const Gpu& gpu) {
  const bool has_clusters = gpu.capability >= 90;
  const int elements = elements_per_thread(tiling.kernel);
  const auto spread = [&](int each, int most_blocks) {
    return spread_row(tiling, groups, std::min<int64_t>(busy / 2 / rows, 512), each, most_blocks);
  };
  std::vector<Tiling> tilings = {spread(elements, has_clusters ? kMaxCluster : 1)};
  for (const int threads : {128, 256}) {
    const std::optional<Tiling> stashing = stash_row(tiling, threads);
    if (!stashing || !has_clusters || groups < 2 * threads) continue;
    tilings.insert(
        tilings[0].cluster > 1 && rows >= gpu.multiprocessors ? tilings.begin() : tilings.end(),
        *stashing);
  }
  // One block that holds the row in registers beats four that wait for each other.
  const Tiling alone = spread(elements, 1);
  if (tilings[0].stashed.size() == 1 && tilings[0].cluster >= 4 &&
      alone.keep == Tiling::Keep::kRegisters) {
    return {alone};
  }
  // Other threads would sum in another order, and no result may depend on a timing.
  const auto threads_of = [](const Tiling& each) { return std::pair(each.sharers, each.cluster); };
  const auto likeliest = threads_of(tilings[0]);
  std::erase_if(tilings, [&](const Tiling& other) { return threads_of(other) != likeliest; });
  return tilings;
}

// Timing a kernel runs it several times, with the arguments of the likeliest tiling.
bool is_worth_tuning(const Kernel& kernel, std::span<const int64_t> hints, const Gpu& gpu) {
  const auto overwrites = [](const loop::Store& store) { return store.buffer->overwrites; };
  return hints.empty() && std::ranges::none_of(kernel.stores, overwrites) &&
         work_of(kernel, hints).bytes >= gpu.least_tuned_bytes;
}

std::vector<Tiling> shape_columns(Tiling tiling, int64_t groups, int64_t length, int64_t busy) {
  constexpr int kThreads = 256;
  // Wide blocks read longer runs of memory, and narrow ones give more threads to few columns.
  int across = groups >= busy && length <= 64 ? kThreads : power_of_two(groups, 1, kWarp);
  while (across > 8 && groups * (kThreads / across) < busy) across /= 2;
  tiling.sharers = std::min(kThreads / across, power_of_two(length / 2, 1, kThreads));
  tiling.rows = kThreads / tiling.sharers;
  return {tiling};
}

}  // namespace

std::vector<Tiling> choose_tilings(const Kernel& kernel, std::span<const int64_t> hints,
                                   const Gpu& gpu) {
  const auto hint = [&](const Shape& loops) {
    return std::max<int64_t>(graph::product(loops).evaluate(hints), 1);
  };
  const int64_t busy = int64_t{kBusyThreads} * gpu.multiprocessors;
  // A few short columns are quicker as rows, since a warp then joins each with no barrier.
  const bool is_tiny = hints.empty() && hint(kernel.inner) <= kWarp &&
                       hint(kernel.outer) * hint(kernel.inner) <= busy;
  const bool by_row = !kernel.inner.empty() && (!kernel.by_column || kernel.is_scan() || is_tiny);
  Tiling tiling = choose_lanes(kernel, by_row ? Tiling::kInnerLaneVar : loop::kOuterLaneVar, hints);
  const int64_t outer = hint(tiling.kernel.outer), inner = hint(tiling.kernel.inner);
  std::vector<Tiling> tilings = kernel.inner.empty() ? shape_pointwise(tiling, outer, busy)
                                : by_row             ? shape_rows(tiling, outer, inner, busy, gpu)
                                                     : shape_columns(tiling, outer, inner, busy);
  if (!is_worth_tuning(kernel, hints, gpu)) tilings.resize(1);
  return tilings;
}

}  // namespace sluice::cuda
