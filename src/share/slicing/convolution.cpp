#include "share/slicing/convolution.h"

#include <algorithm>
#include <numeric>

namespace sluice::share {
namespace {

// Gives how many values there are, or -1.
int64_t get(void* library, void* descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, int64_t room, void* values) {
  int64_t count = 0;
  const cudnnStatus_t status = SLUICE_SIBLING(library, cudnnBackendGetAttribute)(
      descriptor, name, type, room, &count, values);
  return status || count > room ? -1 : count;
}

int64_t workspace_size(void* library, void* plan) {
  int64_t size = 0;
  get(library, plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &size);
  return size;
}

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
  std::unique_ptr<Convolution> made(new Convolution(library, std::move(graph), *operation, *roles));
  const bool may_be_cut =
      made->matmul_.batch > 1 && is_candidate(made->matmul_) && made->read_engine(engine_config);
  return may_be_cut ? std::move(made) : nullptr;
}

Convolution::Convolution(void* library, std::shared_ptr<const Recipe> graph,
                         const Recipe& operation, const ConvolutionRoles& roles)
    : library_(library),
      graph_(std::move(graph)),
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

// False for an engine that compiles its kernels, which would take seconds for each size of slice.
bool Convolution::read_engine(void* config) {
  const CudnnDescriptor engine(library_, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  void* handle = engine.handle();
  if (get(library_, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
          static_cast<void*>(&handle)) < 0 ||
      get(library_, handle, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &engine_) < 0) {
    return false;
  }
  cudnnBackendBehaviorNote_t notes[CUDNN_BEHAVIOR_NOTE_TYPE_COUNT];
  const int64_t noted = get(library_, handle, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                            CUDNN_TYPE_BEHAVIOR_NOTE, std::ssize(notes), notes);
  if (noted < 0 || std::count(notes, notes + noted, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION)) {
    return false;
  }

  std::vector<CudnnDescriptor> owners;
  void* choices[CUDNN_KNOB_TYPE_COUNTS];
  for (void*& choice : choices) {
    choice = owners.emplace_back(library_, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).handle();
  }
  const int64_t chosen = get(library_, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                             CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(choices), choices);
  for (int64_t i = 0; i < chosen; ++i) {
    Knob& knob = knobs_.emplace_back();
    get(library_, choices[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1,
        &knob.type);
    get(library_, choices[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &knob.value);
  }
  append_bytes(settings_, engine_);
  for (const Knob& knob : knobs_) append_bytes(settings_, knob.type, knob.value);
  return chosen >= 0;
}

CudnnDescriptor Convolution::rebuild(const Recipe& recipe, cudnnHandle_t handle,
                                     int64_t images) const {
  CudnnDescriptor made(library_, recipe.type);
  for (const auto& [name, type, count, bytes, parts] : recipe.attributes) {
    if (type == CUDNN_TYPE_HANDLE) {
      made.set(name, type, 1, static_cast<const void*>(&handle));
    } else if (name == CUDNN_ATTR_TENSOR_DIMENSIONS && &recipe != filter_) {
      const std::span whole = recipe.values<int64_t>(name);
      std::vector<int64_t> sizes(whole.begin(), whole.end());
      sizes.front() = images;
      made.set(name, type, count, sizes.data());
    } else if (!bytes.empty()) {
      made.set(name, type, count, bytes.data());
    } else if (count == 1 && !parts.empty()) {
      made.set(name, {rebuild(*parts.front(), handle, images)});
    } else {
      made.reject();
    }
  }
  return made;
}

CudnnDescriptor Convolution::make_plan(cudnnHandle_t handle, int64_t images) const {
  CudnnDescriptor engine(library_, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  engine.set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, {rebuild(*graph_, handle, images)});
  engine.set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &engine_);

  std::vector<CudnnDescriptor> choices;
  for (const Knob& knob : knobs_) {
    CudnnDescriptor& choice = choices.emplace_back(library_, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    choice.set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &knob.type);
    choice.set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &knob.value);
  }
  CudnnDescriptor config(library_, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  config.set(CUDNN_ATTR_ENGINECFG_ENGINE, {engine});
  if (!choices.empty()) config.set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, std::move(choices));

  CudnnDescriptor plan(library_, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1,
           static_cast<const void*>(&handle));
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {config});
  return plan;
}

// Null if the engine can't run that many images in the whole's workspace.
void* Convolution::plan_for(cudnnHandle_t handle, void* whole, int64_t images) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = plans_.try_emplace(images);
  std::optional<CudnnDescriptor>& plan = entry->second;
  if (is_new) {
    plan = make_plan(handle, images);
    if (!plan->finalise() ||
        workspace_size(library_, plan->handle()) > workspace_size(library_, whole)) {
      plan.reset();
    }
  }
  return plan ? plan->handle() : nullptr;
}

int Convolution::run_slice(cudnnHandle_t handle, void* whole, void* workspace,
                           const Matmul& slice) {
  void* plan = plan_for(handle, whole, slice.batch);
  if (!plan) return CUDNN_STATUS_NOT_SUPPORTED;

  const int64_t ids[] = {id_of(filter_), id_of(x_), id_of(y_)};
  const void* addresses[] = {slice.a.data, slice.b.data, slice.d.data};
  CudnnDescriptor pack(library_, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, ids);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3, addresses);
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1,
           static_cast<const void*>(&workspace));
  if (!pack.finalise()) return CUDNN_STATUS_NOT_SUPPORTED;
  return SLUICE_SIBLING(library_, cudnnBackendExecute)(handle, plan, pack.handle());
}

int Convolution::execute(const char* name, cudnnHandle_t handle, void* plan, const Recipe& pack,
                         const std::function<int()>& run_whole, const SliceRequest& request) {
  Matmul matmul = matmul_;
  matmul.a.data = address_in(pack, filter_);
  matmul.b.data = address_in(pack, x_);
  matmul.d.data = address_in(pack, y_);
  void* workspace = pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);

  const auto run = [&](const Matmul& piece) {
    return piece.batch == matmul.batch ? run_whole() : run_slice(handle, plan, workspace, piece);
  };
  return run_in_slices({.name = name,
                        .matmul = matmul,
                        .settings = settings_,
                        .run = run,
                        .convolution_bytes = cost_.bytes},
                       request);
}

}  // namespace sluice::share
