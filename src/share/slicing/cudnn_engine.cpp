#include "share/slicing/cudnn_engine.h"

#include <algorithm>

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

}  // namespace

std::optional<CudnnEngine> CudnnEngine::of(void* library, void* config) {
  CudnnEngine engine(library);
  const CudnnDescriptor descriptor(library, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  void* handle = descriptor.handle();
  if (get(library, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
          static_cast<void*>(&handle)) < 0 ||
      get(library, handle, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &engine.index_) <
          0) {
    return std::nullopt;
  }
  cudnnBackendBehaviorNote_t notes[CUDNN_BEHAVIOR_NOTE_TYPE_COUNT];
  const int64_t noted = get(library, handle, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                            CUDNN_TYPE_BEHAVIOR_NOTE, std::ssize(notes), notes);
  engine.compiles_kernels_ =
      noted < 0 || std::count(notes, notes + noted, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);

  std::vector<CudnnDescriptor> owners;
  void* choices[CUDNN_KNOB_TYPE_COUNTS];
  for (void*& choice : choices) {
    choice = owners.emplace_back(library, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).handle();
  }
  const int64_t chosen = get(library, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                             CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(choices), choices);
  for (int64_t i = 0; i < chosen; ++i) {
    Knob& knob = engine.knobs_.emplace_back();
    get(library, choices[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &knob.type);
    get(library, choices[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &knob.value);
  }
  return chosen >= 0 ? std::optional(engine) : std::nullopt;
}

std::string CudnnEngine::key() const {
  std::string key;
  for (const Knob& knob : knobs_) append_bytes(key, knob.type, knob.value);
  return append_bytes(key, index_);
}

CudnnDescriptor CudnnEngine::rebuild(const Recipe& recipe, cudnnHandle_t handle,
                                     const Reshape& reshape) const {
  const auto copy_of = [&](cudnnBackendAttributeName_t name) {
    const std::span all = recipe.values<int64_t>(name);
    return std::vector(all.begin(), all.end());
  };
  std::vector sizes = copy_of(CUDNN_ATTR_TENSOR_DIMENSIONS),
              strides = copy_of(CUDNN_ATTR_TENSOR_STRIDES);
  if (!sizes.empty()) reshape(recipe, sizes, strides);

  CudnnDescriptor made(library_, recipe.type);
  for (const auto& [name, type, count, bytes, parts] : recipe.attributes) {
    if (type == CUDNN_TYPE_HANDLE) {
      made.set(name, type, 1, static_cast<const void*>(&handle));
    } else if (name == CUDNN_ATTR_TENSOR_DIMENSIONS || name == CUDNN_ATTR_TENSOR_STRIDES) {
      made.set(name, type, count,
               name == CUDNN_ATTR_TENSOR_STRIDES ? strides.data() : sizes.data());
    } else if (!bytes.empty()) {
      made.set(name, type, count, bytes.data());
    } else if (count == std::ssize(parts)) {
      std::vector<CudnnDescriptor> rebuilt;
      rebuilt.reserve(parts.size());
      for (const auto& part : parts) rebuilt.push_back(rebuild(*part, handle, reshape));
      made.set(name, std::move(rebuilt));
    } else {
      made.reject();
    }
  }
  return made;
}

std::optional<CudnnDescriptor> CudnnEngine::plan(cudnnHandle_t handle, void* whole,
                                                 const Recipe& graph,
                                                 const Reshape& reshape) const {
  CudnnDescriptor engine(library_, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  engine.set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, {rebuild(graph, handle, reshape)});
  engine.set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &index_);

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
  const bool fits =
      plan.finalise() && workspace_size(library_, plan.handle()) <= workspace_size(library_, whole);
  return fits ? std::optional(plan) : std::nullopt;
}

int CudnnEngine::execute(cudnnHandle_t handle, void* plan, std::span<const int64_t> ids,
                         std::span<const void* const> addresses, void* workspace) const {
  CudnnDescriptor pack(library_, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::ssize(ids), ids.data());
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, std::ssize(addresses),
           static_cast<const void*>(addresses.data()));
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1,
           static_cast<const void*>(&workspace));
  if (!pack.finalise()) return CUDNN_STATUS_NOT_SUPPORTED;
  return SLUICE_SIBLING(library_, cudnnBackendExecute)(handle, plan, pack.handle());
}

}  // namespace sluice::share
