// cuDNN's graph API.

#include <algorithm>
#include <unordered_map>

#include "share/intercept/convolution.h"

namespace sluice::share {
namespace {

// What is known of one of the program's descriptors.
struct Known {
  std::shared_ptr<Recipe> recipe;
  Cost cost;                                 // Of a plan,
  std::shared_ptr<Convolution> convolution;  // and this too if it may be cut.
};

class Descriptors {
 public:
  Known find(void* descriptor) {
    const std::lock_guard lock(mutex_);
    const auto found = known_.find(descriptor);
    return found == known_.end() ? Known() : found->second;
  }
  // Gives what was known before, which may call cuDNN as it goes, and so outlives the lock.
  Known put(void* descriptor, Known known) {
    const std::lock_guard lock(mutex_);
    return std::exchange(known_[descriptor], std::move(known));
  }
  auto take(void* descriptor) {
    const std::lock_guard lock(mutex_);
    return known_.extract(descriptor);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, Known> known_;
};

Descriptors& descriptors() {
  static auto* const instance = new Descriptors;
  return *instance;
}

std::span<void* const> descriptors_in(const void* values, int64_t count) {
  return {static_cast<void* const*>(values), static_cast<size_t>(count)};
}

// What a slice's variant pack repeats. Others, such as shapes that override the plan's, it can't.
bool is_binding(cudnnBackendAttributeName_t name) {
  return name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS ||
         name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS || name == CUDNN_ATTR_VARIANT_PACK_WORKSPACE;
}

void note_attribute(void* library, void* descriptor, cudnnBackendAttributeName_t name,
                    cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  const std::shared_ptr<Recipe> recipe = descriptors().find(descriptor).recipe;
  if (!recipe) return;
  Recipe::Attribute& attribute = recipe->set(name, type, count, values);
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return;

  const std::span parts = descriptors_in(values, count);
  for (void* part : parts) {
    if (auto known = descriptors().find(part).recipe) attribute.parts.push_back(std::move(known));
  }
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    descriptors().put(descriptor, {recipe, cost_of(*recipe),
                                   Convolution::of(library, recipe->graph(), parts.front())});
  }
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
  attempt([&](Process& process) {
    if (status || !values || count <= 0) return;
    if (is_binding(name) && !process.may_slice()) return;
    note_attribute(next.library, descriptor, name, type, count, values);
  });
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
  const auto pack = known.convolution ? descriptors().find(variant_pack).recipe : nullptr;
  if (pack && std::ranges::all_of(pack->attributes, is_binding, &Recipe::Attribute::name)) {
    const int status = known.convolution->execute(next.name, handle, plan, *pack, run_whole);
    return static_cast<cudnnStatus_t>(status);
  }
  const LibraryCall call({next.name, Kind::kLibraryCall, known.cost});
  return run_whole();
};

}  // namespace

SLUICE_HOOK(cudnnBackendCreateDescriptor, create_descriptor);
SLUICE_HOOK(cudnnBackendSetAttribute, set_attribute);
SLUICE_HOOK(cudnnBackendGetAttribute, get_attribute);
SLUICE_HOOK(cudnnBackendDestroyDescriptor, destroy_descriptor);
SLUICE_HOOK(cudnnBackendExecute, costed<execute_plan>);

}  // namespace sluice::share
