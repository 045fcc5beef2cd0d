// cuDNN's convolutions and batch norm, and its graph API.

#include <cudnn.h>

#include <unordered_map>

#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

constexpr int kMostDimensions = 8;

struct Extent {
  double elements = 0;
  double first = 1;  // Of a filter, its output channels.
  double last = 0;
  double element_size = 0;

  template <class Size>
  void set_sizes(const Size* sizes, int64_t count) {
    if (count <= 0) return;
    elements = 1;
    for (int64_t i = 0; i < count; ++i) elements *= static_cast<double>(sizes[i]);
    first = std::max<double>(sizes[0], 1);
    last = static_cast<double>(sizes[count - 1]);
  }
  void set_type(cudnnDataType_t type) {
    const bool is_half = type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
    const bool is_byte = type == CUDNN_DATA_INT8 || type == CUDNN_DATA_UINT8;
    element_size = type == CUDNN_DATA_DOUBLE ? 8 : is_half ? 2 : is_byte ? 1 : 4;
  }
  double bytes() const { return elements * element_size; }
};

Extent extent_of(void* library, cudnnTensorDescriptor_t tensor) {
  cudnnDataType_t type{};
  int rank = 0, sizes[kMostDimensions], strides[kMostDimensions];
  Extent extent;
  if (const auto get = SLUICE_SIBLING(library, cudnnGetTensorNdDescriptor);
      get && tensor && !get(tensor, kMostDimensions, &type, &rank, sizes, strides)) {
    extent.set_sizes(sizes, std::min(rank, kMostDimensions));
    extent.set_type(type);
  }
  return extent;
}

Extent extent_of(void* library, cudnnFilterDescriptor_t filter) {
  cudnnDataType_t type{};
  cudnnTensorFormat_t format{};
  int rank = 0, sizes[kMostDimensions];
  Extent extent;
  if (const auto get = SLUICE_SIBLING(library, cudnnGetFilterNdDescriptor);
      get && filter && !get(filter, kMostDimensions, &type, &format, &rank, sizes)) {
    extent.set_sizes(sizes, std::min(rank, kMostDimensions));
    extent.set_type(type);
  }
  return extent;
}

// Forward or backward, each element of y meets each weight of its channel once.
double convolution_flops(const Extent& filter, const Extent& y) {
  return 2 * y.elements * filter.elements / filter.first;
}

// The template arguments are the positions of the descriptors among the function's.
template <size_t kX, size_t kFilter, size_t kY>
constexpr auto convolve = [](auto next, auto... args) {
  const std::tuple all(args...);
  const Extent x = extent_of(next.library, std::get<kX>(all));
  const Extent filter = extent_of(next.library, std::get<kFilter>(all));
  const Extent y = extent_of(next.library, std::get<kY>(all));
  const Cost cost{convolution_flops(filter, y), x.bytes() + filter.bytes() + y.bytes()};
  const LibraryCall call({next.name, Kind::kLibraryCall, cost});
  return next(args...);
};
constexpr auto& convolve_forward = convolve<2, 4, 11>;
constexpr auto& convolve_backward_data = convolve<11, 2, 4>;
constexpr auto& convolve_backward_filter = convolve<2, 11, 4>;

constexpr auto normalise_batch = [](auto next, auto... args) {
  const Extent x = extent_of(next.library, std::get<4>(std::tuple(args...)));
  const LibraryCall call({next.name, Kind::kLibraryCall, {6 * x.elements, 3 * x.bytes()}});
  return next(args...);
};

// An execution plan can't be asked for its sizes, so costs are followed as the program builds it:
// from tensors to operations, a graph, an engine and the plan.
class PlanCosts {
 public:
  void set(void* descriptor, cudnnBackendAttributeName_t attribute,
           cudnnBackendAttributeType_t type, int64_t count, const void* values) {
    const std::lock_guard lock(mutex_);
    Known& known = known_[descriptor];
    if (attribute == CUDNN_ATTR_TENSOR_DIMENSIONS) {
      known.tensor.set_sizes(static_cast<const int64_t*>(values), count);
    } else if (attribute == CUDNN_ATTR_TENSOR_DATA_TYPE) {
      known.tensor.set_type(*static_cast<const cudnnDataType_t*>(values));
    } else if (attribute == CUDNN_ATTR_TENSOR_IS_VIRTUAL) {
      known.is_virtual = *static_cast<const bool*>(values);
    } else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      for (void* part : std::span(static_cast<void* const*>(values), count)) {
        if (const auto found = known_.find(part); found != known_.end()) {
          known.take(attribute, found->second);
        }
      }
    }
  }

  // Heuristics hand out engines for the graph that they were given.
  void inherit(void* descriptor, std::span<void* const> heirs) {
    const std::lock_guard lock(mutex_);
    const Known inherited{.parts = known_[descriptor].cost()};
    for (void* heir : heirs) known_[heir] = inherited;
  }

  void forget(void* descriptor) {
    const std::lock_guard lock(mutex_);
    known_.erase(descriptor);
  }

  Cost cost(void* descriptor) {
    const std::lock_guard lock(mutex_);
    const auto found = known_.find(descriptor);
    return found == known_.end() ? Cost() : found->second.cost();
  }

 private:
  struct Known {
    Extent tensor;
    bool is_virtual = false;
    Cost parts;
    double output_elements = 0;  // Of a convolution or product,
    double depth = 0;            // and the multiplications in each.

    Cost cost() const {
      return {parts.flops + 2 * output_elements * depth,
              parts.bytes + (is_virtual ? 0 : tensor.bytes())};
    }

    void take(cudnnBackendAttributeName_t role, const Known& part) {
      parts += part.cost();
      switch (role) {
        case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
        case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
        case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW:
          depth = part.tensor.elements / part.tensor.first;
          break;
        case CUDNN_ATTR_OPERATION_MATMUL_ADESC: depth = part.tensor.last; break;
        case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
        case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
        case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY:
        case CUDNN_ATTR_OPERATION_MATMUL_CDESC: output_elements = part.tensor.elements; break;
        default: break;
      }
    }
  };

  std::mutex mutex_;
  std::unordered_map<void*, Known> known_;
};

PlanCosts& plan_costs() {
  static auto* const instance = new PlanCosts;
  return *instance;
}

constexpr auto set_attribute =
    [](auto next, void* descriptor, cudnnBackendAttributeName_t attribute,
       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
      const cudnnStatus_t status = next(descriptor, attribute, type, count, values);
      const bool matters =
          type == CUDNN_TYPE_BACKEND_DESCRIPTOR || attribute == CUDNN_ATTR_TENSOR_DIMENSIONS ||
          attribute == CUDNN_ATTR_TENSOR_DATA_TYPE || attribute == CUDNN_ATTR_TENSOR_IS_VIRTUAL;
      if (status == CUDNN_STATUS_SUCCESS && matters && values && count > 0) {
        attempt([&](Process&) { plan_costs().set(descriptor, attribute, type, count, values); });
      }
      return status;
    };

constexpr auto get_attribute =
    [](auto next, void* descriptor, cudnnBackendAttributeName_t attribute,
       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
      const cudnnStatus_t status = next(descriptor, attribute, type, room, count, values);
      if (status == CUDNN_STATUS_SUCCESS && attribute == CUDNN_ATTR_ENGINEHEUR_RESULTS && values &&
          room > 0) {
        const std::span engines(static_cast<void* const*>(values), room);
        attempt([&](Process&) { plan_costs().inherit(descriptor, engines); });
      }
      return status;
    };

constexpr auto destroy_descriptor = [](auto next, void* descriptor) {
  attempt([&](Process&) { plan_costs().forget(descriptor); });
  return next(descriptor);
};

constexpr auto execute_plan = [](auto next, cudnnHandle_t handle, void* plan, void* variant_pack) {
  const LibraryCall call({next.name, Kind::kLibraryCall, plan_costs().cost(plan)});
  return next(handle, plan, variant_pack);
};

}  // namespace

SLUICE_HOOK(cudnnConvolutionForward, costed<convolve_forward>);
SLUICE_HOOK(cudnnConvolutionBackwardData, costed<convolve_backward_data>);
SLUICE_HOOK(cudnnConvolutionBackwardFilter, costed<convolve_backward_filter>);
SLUICE_HOOK(cudnnBatchNormalizationForwardTraining, costed<normalise_batch>);

SLUICE_HOOK(cudnnBackendSetAttribute, set_attribute);
SLUICE_HOOK(cudnnBackendGetAttribute, get_attribute);
SLUICE_HOOK(cudnnBackendDestroyDescriptor, destroy_descriptor);
SLUICE_HOOK(cudnnBackendExecute, costed<execute_plan>);

}  // namespace sluice::share
