#include "share/slicing/convolution.h"

#include <algorithm>
#include <numeric>

namespace sluice::share {
namespace {

// Its element size is zero unless it holds plain floats: other types come packed or reordered.
Operand operand_of(const Recipe& tensor, bool has_images) {
  const auto type = tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  const bool is_plain = type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_DOUBLE ||
                        type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
  const auto size = static_cast<int64_t>(is_plain ? Extent(&tensor).element_size : 0);
  return {.element_size = size,
          .batch_step = has_images ? size * tensor.value<int64_t>(CUDNN_ATTR_TENSOR_STRIDES) : 0};
}

int64_t id_of(const Recipe* tensor) { return tensor->value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID); }

const void* address_in(const Recipe& pack, const Recipe* tensor) {
  const std::span ids = pack.values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::span addresses = pack.values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  const size_t index = std::ranges::find(ids, id_of(tensor)) - ids.begin();
  return index < std::min(ids.size(), addresses.size()) ? addresses[index] : nullptr;
}

// Every so many images, one starts with the alignment that the tensor declares.
int64_t aligned_period(const Recipe* tensor, const Operand& operand) {
  const int64_t alignment =
      std::max<int64_t>(tensor->value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT), 1);
  return alignment / std::gcd(alignment, operand.batch_step);
}

}  // namespace

std::unique_ptr<Convolution> Convolution::of(void* library, const Recipe& plan,
                                             void* engine_config) {
  std::shared_ptr<const Recipe> graph = plan.graph();
  const Recipe* operation = graph ? graph->only_part(CUDNN_ATTR_OPERATIONGRAPH_OPS) : nullptr;
  const ConvolutionRoles* roles = operation ? convolution_roles(*operation) : nullptr;
  // The filter's gradient is a sum over the images.
  if (!roles || roles->filter == CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW) return nullptr;
  for (const auto role : {roles->filter, roles->x, roles->y}) {
    if (!operation->only_part(role)) return nullptr;
  }
  std::unique_ptr<Convolution> made(new Convolution(std::move(graph), *operation, *roles));
  if (made->matmul_.batch <= 1 || !is_candidate(made->matmul_)) return nullptr;
  made->engine_ = CudnnEngine::of(library, engine_config);
  // The search for a cut tries many sizes of slice.
  if (!made->engine_ || made->engine_->compiles_kernels()) return nullptr;
  made->settings_ += made->engine_->key();
  return made;
}

Convolution::Convolution(std::shared_ptr<const Recipe> graph, const Recipe& operation,
                         const ConvolutionRoles& roles)
    : graph_(std::move(graph)),
      filter_(operation.only_part(roles.filter)),
      x_(operation.only_part(roles.x)),
      y_(operation.only_part(roles.y)),
      cost_(cost_of(operation)),
      settings_(key_of(*graph_)) {
  const Extent filter(filter_), y(y_);
  matmul_ = {.m = static_cast<int64_t>(filter.first),
             .n = static_cast<int64_t>(y.elements / y.first / filter.first),
             .k = static_cast<int64_t>(filter.elements / filter.first),
             .batch = static_cast<int64_t>(y.first),
             .a = operand_of(*filter_, false),
             .b = operand_of(*x_, true),
             .d = operand_of(*y_, true),
             .rows_may_be_cut = false,
             .columns_may_be_cut = false};
  matmul_.batch_granule = std::lcm(aligned_period(x_, matmul_.b), aligned_period(y_, matmul_.d));
}

// Null if the engine can't run that many images.
void* Convolution::plan_for(const Call& call, int64_t images) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = plans_.try_emplace(images);
  std::optional<CudnnDescriptor>& plan = entry->second;
  const auto reshape = [&](const Recipe& tensor, std::span<int64_t> sizes, std::span<int64_t>) {
    if (&tensor != filter_) sizes.front() = images;
  };
  if (is_new) plan = engine_->plan(call.handle, call.plan, *graph_, reshape);
  return plan ? plan->handle() : nullptr;
}

int Convolution::run_slice(const Call& call, const Matmul& slice) {
  void* plan = plan_for(call, slice.batch);
  if (!plan) return CUDNN_STATUS_NOT_SUPPORTED;
  const int64_t ids[] = {id_of(filter_), id_of(x_), id_of(y_)};
  const void* addresses[] = {slice.a.data, slice.b.data, slice.d.data};
  return engine_->execute(call.handle, plan, ids, addresses,
                          call.pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
}

int Convolution::execute(const Call& call, const SliceRequest& request) {
  Matmul matmul = matmul_;
  matmul.a.data = address_in(call.pack, filter_);
  matmul.b.data = address_in(call.pack, x_);
  matmul.d.data = address_in(call.pack, y_);
  const auto run = [&](const Matmul& piece) {
    return piece.batch == matmul.batch ? call.run_whole() : run_slice(call, piece);
  };
  return run_in_slices({.name = call.name,
                        .matmul = matmul,
                        .settings = settings_,
                        .run = run,
                        .convolution_bytes = cost_.bytes},
                       request);
}

}  // namespace sluice::share
