// cuDNN's convolutions and batch norm, as functions of their own.

#include "share/hooks/hook.h"
#include "share/slicing/cudnn_recipe.h"

namespace sluice::share {
namespace {

constexpr int kMostDimensions = 8;

Extent extent_of(void* library, cudnnTensorDescriptor_t tensor) {
  cudnnDataType_t type{};
  int rank = 0, sizes[kMostDimensions], strides[kMostDimensions];
  const auto get = SLUICE_SIBLING(library, cudnnGetTensorNdDescriptor);
  if (!get || !tensor || get(tensor, kMostDimensions, &type, &rank, sizes, strides)) return {};
  return {std::span<const int>(sizes, std::min(rank, kMostDimensions)), type};
}

Extent extent_of(void* library, cudnnFilterDescriptor_t filter) {
  cudnnDataType_t type{};
  cudnnTensorFormat_t format{};
  int rank = 0, sizes[kMostDimensions];
  const auto get = SLUICE_SIBLING(library, cudnnGetFilterNdDescriptor);
  if (!get || !filter || get(filter, kMostDimensions, &type, &format, &rank, sizes)) return {};
  return {std::span<const int>(sizes, std::min(rank, kMostDimensions)), type};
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

template <size_t kX>
constexpr auto normalise_batch = [](auto next, auto... args) {
  const Extent x = extent_of(next.library, std::get<kX>(std::tuple(args...)));
  const LibraryCall call({next.name, Kind::kLibraryCall, {6 * x.elements, 3 * x.bytes()}});
  return next(args...);
};

}  // namespace

SLUICE_HOOK(cudnnConvolutionForward, costed<convolve_forward>);
SLUICE_HOOK(cudnnConvolutionBackwardData, costed<convolve_backward_data>);
SLUICE_HOOK(cudnnConvolutionBackwardFilter, costed<convolve_backward_filter>);
SLUICE_HOOK(cudnnBatchNormalizationForwardTraining, costed<normalise_batch<4>>);
SLUICE_HOOK(cudnnBatchNormalizationForwardTrainingEx, costed<normalise_batch<5>>);

}  // namespace sluice::share
