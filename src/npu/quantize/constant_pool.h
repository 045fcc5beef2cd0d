#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "npu/ir.h"
#include "npu/quantize/calibration.h"

namespace sluice::npu {

struct WeightRequest {
  View view;  // [N, K...]
  cmdq::Type type;
  int64_t group_size = 0;
  Smoothing smoothing;         // Of the input.
  bool channels_last = false;  // Lay it out as [K, N].
  bool takes_zero_points = true;
  auto operator<=>(const WeightRequest&) const = default;
};

// A row-major matrix in DRAM, and its tables of [groups, N].
struct PackedWeights {
  cmdq::Type type;
  int64_t group_size = 0, groups = 1;
  int64_t address = -1, scales = -1, zero_points = -1;
  double relative_error = 0;
  std::vector<float> offsets;  // What smoothing moves to the bias.
  cmdq::Type zero_point_type = cmdq::Type::kFloat32;
};

// For each K of a view of [N, K...]: the root mean square of its weights.
std::vector<float> sizes_by_input(const IrTensor& weights, const View& view);

// The image of DRAM's constants. What is asked for twice, as by a decoder's two queues, is stored
// once.
class ConstantPool {
 public:
  explicit ConstantPool(int64_t alignment) : alignment_(alignment) {}

  void reserve(int64_t bytes) { image_.reserve(bytes); }
  // The address of the elements as they are, in float32 or int32.
  int64_t add(const Tensor& data, cmdq::Type type);
  // Quantizes with a scale for each channel or group. A QDQ model's own scales and type come first;
  // if no command can apply those, the weights stay floats. With the `moments` of their inputs,
  // narrow weights make up for each other's errors.
  PackedWeights pack(const IrTensor& weights, const WeightRequest& request,
                     const InputMoments* moments = nullptr);

  int64_t size() const { return static_cast<int64_t>(image_.size()); }
  std::vector<std::byte> take_image() && { return std::move(image_); }

 private:
  int64_t grow(int64_t bytes);
  int64_t append(std::span<const std::byte> bytes);
  PackedWeights pack_anew(const IrTensor& weights, const WeightRequest& request,
                          const InputMoments* moments);

  int64_t alignment_;
  std::vector<std::byte> image_;
  std::vector<Tensor> sources_;  // Kept alive, so that an address names one tensor.
  std::map<const std::byte*, int64_t> plain_;
  std::map<std::pair<const std::byte*, WeightRequest>, PackedWeights> packed_;
};

}  // namespace sluice::npu
