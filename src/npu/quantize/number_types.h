#pragma once

#include "cmdq/format/hardware.h"
#include "npu/ir.h"
#include "npu/qconfig.h"
#include "npu/quantize/calibration.h"
#include "npu/quantize/unlike_parts.h"

// Which type of number each tensor holds. Scales come afterwards.
namespace sluice::npu {

// 32 bits are float32; fewer are integers.
cmdq::Type type_of_width(int bits);

// An InputError that names the setting if it covers no layer or head, or the hardware lacks its
// width.
void check_qconfig(const QConfig& qconfig, const Ir& ir, const cmdq::Hardware& hardware);
void check_width(int bits, const std::vector<int>& offered, const std::string& what);

// Whether that input of the layer goes straight to a TE.
bool is_multiplied(const Layer& layer, size_t input);

// Whether the layer's input comes from a VE. A few of its channels tend to be far larger than the
// rest, so it is evened out before it is quantized, and the weights make up for that.
bool wants_smoothing(const Ir& ir, const Layer& layer, const std::vector<const Layer*>& producers);

// By tensor: the layer that writes it, or null.
std::vector<const Layer*> find_producers(const Ir& ir);

// Sets the widths of every layer and the type of every activation:
//   - what only TEs read, and the feature maps between convolutions, have the activation width,
//     unless their parts are unlike;
//   - the rest of the model's data has the vector width;
//   - indices, masks and whatever else does not come from the data stay exact.
void assign_types(Ir& ir, const QConfig& qconfig, const Calibration& calibration,
                  const std::vector<Parts>& parts);

}  // namespace sluice::npu
