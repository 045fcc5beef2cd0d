#include "npu/tiling/vector_tiling.h"

#include <algorithm>

#include "npu/tiling/templates.h"

namespace sluice::npu {

int64_t elements_that_fit(const TileBuilder& builder, int64_t bytes) {
  int bits = builder.output().format.bits();
  for (const Ref& input : builder.layer().inputs) {
    if (input) bits = std::max(bits, builder.tensor(input.tensor).format.bits());
  }
  return std::max<int64_t>(1, bytes * 8 / bits);
}

int64_t elements_per_tile(const TileBuilder& builder, int64_t total, int64_t passes) {
  const int64_t most = elements_that_fit(builder, builder.buffer_limit());
  if (builder.layer_by_layer()) return most;
  const cmdq::Hardware& hardware = builder.hardware();
  const int64_t start_up = hardware.ve.init_cycles + hardware.ve.finalize_cycles + 1;
  const int64_t shortest = 8 * start_up * hardware.ve.lanes / passes;
  const int64_t longest = hardware.spm_bytes() / 32 * 8 / builder.output().format.bits();
  const int64_t wanted = std::min(std::max(total / (4 * hardware.num_ve), shortest), longest);
  return std::clamp<int64_t>(tuned(wanted, builder.tuning().rows), 1, most);
}

void cut_rect(Rect rect, int64_t elements, int64_t widest, std::vector<Rect>& tiles) {
  const int64_t width = even_step(rect.cols.size(), widest);
  for (const Range rows : split(rect.rows, even_step(rect.rows.size(), elements / width))) {
    for (const Range cols : split(rect.cols, width)) tiles.push_back({rows, cols});
  }
}

}  // namespace sluice::npu
