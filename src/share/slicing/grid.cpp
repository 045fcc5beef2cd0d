#include "share/slicing/grid.h"

#include <algorithm>

#include "support/rounding.h"

namespace sluice::share {
namespace {

// The parameters, if they are packed in one buffer.
const char* packed_parameters(const KernelLaunch& launch) {
  for (void** entry = launch.extra; entry && *entry != CU_LAUNCH_PARAM_END; entry += 2) {
    if (*entry == CU_LAUNCH_PARAM_BUFFER_POINTER) return static_cast<const char*>(entry[1]);
  }
  return nullptr;
}

}  // namespace

GridSlices::GridSlices(const KernelLaunch& whole, const KernelCopy& copy, int64_t blocks)
    : launch_(whole), range_{whole.block, whole.grid} {
  int64_t below = 1;
  while (axis_ < 2 && below * whole.grid[axis_] <= blocks) below *= whole.grid[axis_++];
  step_ = std::max<int64_t>(blocks / below, 1);
  per_row_ = ceil_div(whole.grid[axis_], step_);
  for (int above = axis_ + 1; above < 3; ++above) rows_ *= whole.grid[above];

  for (const auto [offset, size] : copy.parameters)
    values_.resize(std::max<size_t>(values_.size(), offset + size));
  for (size_t i = 0; const auto [offset, size] : copy.parameters) {
    const void* value =
        whole.parameters ? whole.parameters[i++] : packed_parameters(whole) + offset;
    parameters_.push_back(std::memcpy(&values_[offset], value, size));
  }
  parameters_.push_back(&range_);
  // Without this attribute a kernel waits for the one before it to end, which is always right.
  std::ranges::copy_if(whole.attributes, std::back_inserter(attributes_), [](const auto& one) {
    return one.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  });
  launch_.function = copy.function;
  launch_.parameters = parameters_.data();
  launch_.extra = nullptr;
  launch_.attributes = attributes_;
}

KernelLaunch GridSlices::slice(int64_t index) {
  KernelLaunch slice = launch_;
  range_.first[axis_] = index % per_row_ * step_;
  slice.grid[axis_] = std::min<int64_t>(step_, range_.grid[axis_] - range_.first[axis_]);
  int64_t row = index / per_row_;
  for (int above = axis_ + 1; above < 3; row /= range_.grid[above++]) {
    range_.first[above] = row % range_.grid[above];
    slice.grid[above] = 1;
  }
  return slice;
}

const char* why_launch_stays_whole(const KernelLaunch& launch) {
  constexpr const char* kTogether = "its blocks are launched to run together";
  if (std::holds_alternative<KernelLaunch::Cooperative>(launch.entry)) return kTogether;
  if (!launch.parameters && !packed_parameters(launch)) return "it has no parameters";
  for (const auto& [id, padding, value] : launch.attributes) {
    switch (id) {
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        if (value.cooperative) return kTogether;
        break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        if (value.clusterDim.x * value.clusterDim.y * value.clusterDim.z > 1) return kTogether;
        break;
      case CU_LAUNCH_ATTRIBUTE_IGNORE:
      case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
      case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
      case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      case CU_LAUNCH_ATTRIBUTE_PRIORITY:
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: break;
      default: return "its launch has an attribute that slices can't repeat";
    }
  }
  return nullptr;
}

}  // namespace sluice::share
