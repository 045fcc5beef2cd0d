#pragma once

#include "cmdq/format/hardware.h"
#include "npu/ir.h"
#include "npu/qconfig.h"
#include "npu/quantize/calibration.h"
#include "npu/quantize/constant_pool.h"
#include "npu/quantize/unlike_parts.h"

namespace sluice::npu {

// Gives every tensor its number format, adds a conversion wherever a TE needs another, and packs
// the constants. A decoder's two IRs go through one annotator, and so share weights and cache
// formats.
class QuantizationAnnotator {
 public:
  QuantizationAnnotator(const cmdq::Hardware& hardware, const QConfig& qconfig,
                        const Calibration& calibration);

  void run(Ir& ir);

  // Some scale had to be made up, so the queue is good for timing only.
  bool lacks_calibration() const { return lacks_calibration_; }
  ConstantPool& constants() { return pool_; }

 private:
  struct Cache {
    std::vector<CachedHead> heads;
    Tensor key_factors;  // Empty unless some head needs them.
  };

  const Statistics* statistics_of(const Ir& ir, const Ref& ref);
  Format calibrated(const Ir& ir, const Ref& ref, cmdq::Type type);
  void scale_output(Ir& ir, Layer& layer);

  Smoothing choose_smoothing(const Ir& ir, const Layer& layer,
                             const std::vector<const Layer*>& producers);
  void widen_for_unlike_rows(const Ir& ir, Layer& layer, const Smoothing& smoothing) const;
  Ref converted(Ir& ir, const Layer& reader, const Ref& input, const Smoothing& smoothing);
  bool wants_row_scales(const Layer& layer, const Smoothing& smoothing) const;
  std::pair<Ref, Ref> scaled_by_row(Ir& ir, const Layer& reader, const Smoothing& smoothing);
  Ref add_conversion(Ir& ir, Layer layer, Format format, const Ints& shape);
  void pack_weights(Ir& ir, Layer& layer, const Smoothing& smoothing);
  void annotate_attention(Ir& ir, Layer& layer, size_t cache_index);
  Cache choose_cache(const Ir& ir, const Layer& layer);
  void place_constants(Ir& ir);

  const cmdq::Hardware& hardware_;
  const QConfig& qconfig_;
  const Calibration& calibration_;
  ConstantPool pool_;
  bool lacks_calibration_ = false;
  bool checked_qconfig_ = false;
  std::vector<Cache> caches_;  // Of each attention layer in turn.
  // Of the IR at hand: its tensors' parts, its conversions, and the names of its layers.
  std::vector<Parts> parts_;
  std::map<std::tuple<TensorId, View, cmdq::Type, Smoothing>, Ref> conversions_;
  std::map<std::tuple<TensorId, View, cmdq::Type, Smoothing>, std::pair<Ref, Ref>> scaled_by_row_;
  std::map<std::string, int> names_;
};

}  // namespace sluice::npu
