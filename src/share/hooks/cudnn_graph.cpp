// cuDNN's graph API.

#include "share/hooks/hook.h"
#include "share/slicing/attention.h"
#include "share/slicing/convolution.h"

namespace sluice::share {
namespace {

// What is known of one of the program's descriptors.
struct Known {
  std::shared_ptr<Recipe> recipe;
  Cost cost;                           // Of a plan,
  std::shared_ptr<SlicedPlan> sliced;  // and this too if it may be cut.
};

LockedMap<void*, Known>& descriptors() { return immortal<LockedMap<void*, Known>>(); }

std::span<void* const> descriptors_in(const void* values, int64_t count) {
  return {static_cast<void* const*>(values), static_cast<size_t>(count)};
}

void note_attribute(Process& process, void* library, void* descriptor,
                    cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    int64_t count, const void* values) {
  Known known = descriptors().find(descriptor);
  if (!known.recipe) return;
  Recipe::Attribute& attribute = known.recipe->set(name, type, count, values);
  const std::span parts = descriptors_in(values, type == CUDNN_TYPE_BACKEND_DESCRIPTOR ? count : 0);
  for (void* part : parts) {
    if (auto recipe = descriptors().find(part).recipe) attribute.parts.push_back(std::move(recipe));
  }
  if (known.recipe->type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return;

  known.cost = cost_of(*known.recipe);
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG && process.may_slice()) {
    known.sliced = Convolution::of(library, *known.recipe, parts.front());
    if (!known.sliced) known.sliced = Attention::of(library, *known.recipe, parts.front());
  }
  if (known.sliced && !known.sliced->is_safe(*known.recipe)) known.sliced.reset();
  descriptors().put(descriptor, known);
}

// Heuristics hand out engine configurations for the graph that they were given.
void note_results(void* heuristics, std::span<void* const> configs) {
  const std::shared_ptr<Recipe> recipe = descriptors().find(heuristics).recipe;
  if (!recipe) return;
  for (void* config : configs) descriptors().put(config, {std::make_shared<Recipe>(*recipe)});
}

constexpr auto create_descriptor = [](auto next, cudnnBackendDescriptorType_t type, void** made) {
  const cudnnStatus_t status = next(type, made);
  attempt([&](Process& process) {
    // Each call brings a variant pack, which only slices need.
    const bool matters = type != CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR || process.may_slice();
    if (!status && matters) descriptors().put(*made, {std::make_shared<Recipe>(type)});
  });
  return status;
};

constexpr auto set_attribute = [](auto next, void* descriptor, cudnnBackendAttributeName_t name,
                                  cudnnBackendAttributeType_t type, int64_t count,
                                  const void* values) {
  const cudnnStatus_t status = next(descriptor, name, type, count, values);
  if (!status && values && count > 0) {
    attempt([&](Process& process) {
      note_attribute(process, next.library, descriptor, name, type, count, values);
    });
  }
  return status;
};

constexpr auto get_attribute = [](auto next, void* descriptor, cudnnBackendAttributeName_t name,
                                  cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                  void* values) {
  const cudnnStatus_t status = next(descriptor, name, type, room, count, values);
  if (!status && name == CUDNN_ATTR_ENGINEHEUR_RESULTS && values && room > 0) {
    attempt([&](Process&) { note_results(descriptor, descriptors_in(values, room)); });
  }
  return status;
};

constexpr auto destroy_descriptor = [](auto next, void* descriptor) {
  attempt([&](Process&) { descriptors().take(descriptor); });
  return next(descriptor);
};

constexpr auto execute_plan = [](auto next, cudnnHandle_t handle, void* plan, void* variant_pack) {
  const auto run_whole = [&] { return next(handle, plan, variant_pack); };
  const Known known = descriptors().find(plan);
  const auto pack = known.sliced ? descriptors().find(variant_pack).recipe : nullptr;
  const Annotation whole{next.name, Kind::kLibraryCall, known.cost};
  cudaStream_t stream = nullptr;
  if (pack && is_safe_in_slices(*pack) &&
      !SLUICE_SIBLING(next.library, cudnnGetStream)(handle, &stream)) {
    if (const SliceRequest request = slices_wanted(stream, &whole)) {
      return static_cast<cudnnStatus_t>(
          known.sliced->execute({next.name, handle, plan, *pack, run_whole}, request));
    }
  }
  const LibraryCall call(whole);
  return run_whole();
};

}  // namespace

SLUICE_HOOK(cudnnBackendCreateDescriptor, create_descriptor);
SLUICE_HOOK(cudnnBackendSetAttribute, set_attribute);
SLUICE_HOOK(cudnnBackendGetAttribute, get_attribute);
SLUICE_HOOK(cudnnBackendDestroyDescriptor, destroy_descriptor);
SLUICE_HOOK(cudnnBackendExecute, costed<execute_plan>);

}  // namespace sluice::share
