#include "share/slicing/attention.h"

#include <algorithm>
#include <numeric>

#include "support/log.h"

namespace sluice::share {
namespace {

constexpr AttributeRun kOfAttention[] = {
    {CUDNN_ATTR_POINTWISE_MODE, CUDNN_ATTR_POINTWISE_AXIS},
    {CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_ATTR_OPERATION_POINTWISE_TDESC},
    {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_ATTR_TENSOR_IS_BY_VALUE},
    {CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_ATTR_MATMUL_COMP_TYPE},
    {CUDNN_ATTR_MATMUL_PADDING_VALUE, CUDNN_ATTR_MATMUL_PADDING_VALUE},
    {CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_DESC},
    {CUDNN_ATTR_REDUCTION_OPERATOR,
     CUDNN_ATTR_REDUCTION_COMP_TYPE + 1},  // And whether it is deterministic.
    {CUDNN_ATTR_OPERATION_REDUCTION_XDESC, CUDNN_ATTR_OPERATION_REDUCTION_DESC},
    {CUDNN_ATTR_OPERATION_RESHAPE_XDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC},
    {fused_attention::kQueries, fused_attention::kScale}};

constexpr cudnnBackendAttributeName_t kResults[] = {
    CUDNN_ATTR_OPERATION_POINTWISE_YDESC, CUDNN_ATTR_OPERATION_POINTWISE_DXDESC,
    CUDNN_ATTR_OPERATION_MATMUL_CDESC,    CUDNN_ATTR_OPERATION_REDUCTION_YDESC,
    CUDNN_ATTR_OPERATION_RESHAPE_YDESC,   fused_attention::kOutput,
    fused_attention::kStatistics};

std::span<const int64_t> sizes_of(const Recipe* tensor) {
  return tensor ? tensor->values<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS)
                : std::span<const int64_t>();
}

std::vector<std::string> kernels_of(const Driver& driver, const std::function<int()>& run) {
  DryRun dry_run;
  std::vector<std::string> names;
  if (run() || dry_run.allocates) return names;
  for (const Operation& launch : dry_run.operations) {
    if (launch.kind == Kind::kKernel) names.push_back(inspect_kernel(driver, launch).name);
  }
  return names;
}

}  // namespace

std::unique_ptr<Attention> Attention::of(void* library, const Recipe& plan, void* engine_config) {
  std::shared_ptr<const Recipe> graph = plan.graph();
  const Recipe::Attribute* operations =
      graph ? graph->find(CUDNN_ATTR_OPERATIONGRAPH_OPS) : nullptr;
  if (!operations) return nullptr;
  std::unique_ptr<Attention> made(new Attention(std::move(graph)));
  for (const auto& operation : operations->parts) {
    if (!made->take_operation(*operation)) return nullptr;
  }
  if (made->matmuls_ < 2) return nullptr;
  for (int64_t& units : made->units_) units = std::max<int64_t>(units, 1);
  made->engine_ = CudnnEngine::of(library, engine_config);
  return made->engine_ ? std::move(made) : nullptr;
}

bool Attention::is_safe(const Recipe& plan) const { return is_safe_in_slices(plan, kOfAttention); }

bool Attention::take_operation(const Recipe& operation) {
  if (convolution_roles(operation)) return false;
  if (operation.find(CUDNN_ATTR_OPERATION_MATMUL_CDESC)) ++matmuls_;
  if (operation.find(fused_attention::kOutput)) matmuls_ += 2;
  for (const auto& [name, type, count, bytes, parts] : operation.attributes) {
    for (const auto& part : parts) {
      const bool is_tensor = part->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR;
      if (is_tensor && !take_tensor(*part, std::ranges::count(kResults, name))) return false;
      // A sequence's or a head's number would start from zero in each slice.
      const int64_t axis = part->value<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
      const bool is_index =
          part->value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_GEN_INDEX;
      if (is_index && axis < 2) return false;
      is_masked_by_position_ |= is_index;
    }
  }
  const std::span from = sizes_of(operation.only_part(CUDNN_ATTR_OPERATION_RESHAPE_XDESC)),
                  to = sizes_of(operation.only_part(CUDNN_ATTR_OPERATION_RESHAPE_YDESC));
  const std::span summed = sizes_of(operation.only_part(CUDNN_ATTR_OPERATION_REDUCTION_XDESC)),
                  sum = sizes_of(operation.only_part(CUDNN_ATTR_OPERATION_REDUCTION_YDESC));
  for (const int axis : {0, 1}) {
    if (!from.empty() && !to.empty() && from[axis] != to[axis]) return false;
    if (!summed.empty() && !sum.empty() && summed[axis] > 1 && sum[axis] == 1) units_[axis] = 1;
  }
  return true;
}

bool Attention::take_tensor(const Recipe& tensor, bool is_written) {
  const std::span sizes = sizes_of(&tensor);
  if (sizes.size() != 4 || tensor.values<int64_t>(CUDNN_ATTR_TENSOR_STRIDES).size() != 4)
    return false;
  const bool is_stored = !tensor.value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL);
  if (is_stored) stored_[tensor.value<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)] = &tensor;
  // What is read may be the same for all slices, but no two may write to one place.
  for (const int axis : {0, 1}) {
    if (sizes[axis] > 1 || (is_written && is_stored))
      units_[axis] = std::gcd(units_[axis], sizes[axis]);
  }
  if (is_written && is_stored) rows_ = std::max(rows_, sizes[0] * sizes[1] * sizes[2]);
  // Sizes of other types aren't known to a byte.
  const auto type = tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  return !is_stored || sizes[0] * sizes[1] == 1 || type == CUDNN_DATA_FLOAT ||
         type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
}

// In bytes.
int64_t Attention::offset_of(int64_t id, Parts parts, Parts index) const {
  const auto found = stored_.find(id);
  if (found == stored_.end()) return 0;
  const std::span sizes = sizes_of(found->second),
                  strides = found->second->values<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
  const int64_t elements =
      sizes[0] / parts[0] * index[0] * strides[0] + sizes[1] / parts[1] * index[1] * strides[1];
  return elements * static_cast<int64_t>(Extent(found->second).element_size);
}

bool Attention::is_aligned(Parts parts) const {
  return std::ranges::all_of(stored_, [&](const auto& entry) {
    const auto& [id, tensor] = entry;
    const int64_t alignment =
        std::max<int64_t>(tensor->template value<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT), 1);
    return (parts[0] == 1 || offset_of(id, parts, {1, 0}) % alignment == 0) &&
           (parts[1] == 1 || offset_of(id, parts, {0, 1}) % alignment == 0);
  });
}

// From the arithmetic and not from timings, so that two captures of a call agree.
Attention::Parts Attention::choose_parts(const SliceRequest& request) const {
  constexpr int64_t kRowsOfABlock = 128;
  const double least_waves = is_masked_by_position_ ? 1.9 : 0.95;  // Such blocks are unequal.
  const int sm_count = request.client->gpu.sm_count;
  const double whole = gpu::estimate({cost_.flops}, gpu::kAttentionFlops, sm_count),
               slice = seconds(request.length);
  const double most = std::min(
      whole / slice, static_cast<double>(rows_) / kRowsOfABlock / (least_waves * sm_count));
  Parts best{1, 1};
  for (int64_t batch = units_[0]; batch > 0 && gpu::is_worth_cutting(whole, slice); --batch) {
    for (int64_t heads = 1; units_[0] % batch == 0 && heads <= units_[1]; ++heads) {
      const bool is_better =
          batch * heads > best[0] * best[1] && static_cast<double>(batch * heads) <= most;
      if (is_better && units_[1] % heads == 0 && is_aligned({batch, heads})) best = {batch, heads};
    }
  }
  return best;
}

// Null if the engine can't run such slices, or would run them with other kernels.
void* Attention::plan_for(const Call& call, Parts parts, const Client& client) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = plans_.try_emplace(parts);
  std::optional<CudnnDescriptor>& plan = entry->second;
  if (!is_new) return plan ? plan->handle() : nullptr;

  const auto reshape = [&](const Recipe& tensor, std::span<int64_t> sizes,
                           std::span<int64_t> strides) {
    // cuDNN wants its scratch tensors packed. With one sequence, that stride says nothing else.
    const bool was_packed = strides[0] == sizes[1] * strides[1];
    for (const int axis : {0, 1}) sizes[axis] = std::max<int64_t>(sizes[axis] / parts[axis], 1);
    if (was_packed && (sizes[0] == 1 || tensor.value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)))
      strides[0] = sizes[1] * strides[1];
  };
  const Driver& driver = client.environment.driver;
  const DriverScope scope(driver, driver.current_context());
  const Nanos start = client.environment.clock.now();
  plan = engine_->plan(call.handle, call.plan, *graph_, reshape);
  const char* outcome = plan ? "is cut" : "has no plan";
  if (plan) {
    const auto sliced =
        kernels_of(driver, [&] { return run_slice(call, plan->handle(), parts, {0, 0}); });
    if (sliced.empty() || (client.settings.slicing == Slicing::kExact &&
                           sliced != kernels_of(driver, call.run_whole))) {
      plan.reset();
      outcome = "would run other kernels";
    }
  }
  log::debug("attention in {} x {} slices {}, after {:.2f} s", parts[0], parts[1], outcome,
             seconds(client.environment.clock.now() - start));
  return plan ? plan->handle() : nullptr;
}

int Attention::run_slice(const Call& call, void* plan, Parts parts, Parts index) const {
  const std::span ids = call.pack.values<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::span whole = call.pack.values<const std::byte*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::vector<const void*> addresses(std::min(ids.size(), whole.size()));
  for (size_t i = 0; i < addresses.size(); ++i)
    addresses[i] = whole[i] + offset_of(ids[i], parts, index);
  return engine_->execute(call.handle, plan, ids, addresses,
                          call.pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
}

int Attention::execute(const Call& call, const SliceRequest& request) {
  const Parts parts = choose_parts(request);
  const int64_t slices = parts[0] * parts[1];
  void* plan = slices > 1 && DryRun::is_safe ? plan_for(call, parts, *request.client) : nullptr;
  if (!plan) {
    const LibraryCall whole(
        {call.name, Kind::kLibraryCall, cost_, "no slices of it keep its bits and fill the GPU"});
    return call.run_whole();
  }
  request.client->profiler.mark_cut({call.name, Kind::kLibraryCall, cost_});
  const auto share = 1 / static_cast<double>(slices);
  for (int64_t index = 0; index < slices; ++index) {
    const LibraryCall slice({call.name,
                             Kind::kLibraryCall,
                             {cost_.flops * share, cost_.bytes * share},
                             "it is a slice already, and none can be shorter"});
    if (const int failure = run_slice(call, plan, parts, {index / parts[1], index % parts[1]}))
      return failure;
  }
  return 0;
}

}  // namespace sluice::share
