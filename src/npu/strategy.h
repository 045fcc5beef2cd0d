#pragma once

#include <vector>

namespace sluice::npu {

// Departures from what the cost model picks for one layer.
struct LayerTuning {
  // Each step up takes the next larger tile along that axis, and each step down the next smaller.
  int rows = 0, cols = 0, depth = 0;
  bool other_loop_order = false;
  bool other_fusion = false;  // Fused with the layer before if it would not be, and the reverse.
  bool operator==(const LayerTuning&) const = default;
};

// Every free choice of the back end. -O1 starts from the defaults, and -O2 from what -O1 finds.
struct Strategy {
  bool layer_by_layer = false;      // -O0.
  std::vector<LayerTuning> layers;  // By layer, or empty.
  // Shares of SPM.
  double prefetch = 0.4;  // How far weights are loaded ahead of their use.
  double cooling = 0.25;  // How much is allocated before freed memory is used again.
  double fusion = 0.25;   // The weights of the layers that run interleaved.
  double lead = 0.6;      // What may be live while a layer runs ahead of its readers.

  int window_grain = 0;     // Each step down halves the tiles of pools and depthwise convolutions.
  double te_depthwise = 0;  // At 1, TEs and VEs spend as long on each depthwise convolution.

  LayerTuning tuning(int layer) const { return layers.empty() ? LayerTuning{} : layers[layer]; }
  bool operator==(const Strategy&) const = default;
};

}  // namespace sluice::npu
