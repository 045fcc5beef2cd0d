// Just enough of cuDNN's graph API for a forward convolution, of which only the first number of
// each image is really computed.
//
// FAKE_CUDNN_SMALL   what goes differently for under 24 images: kernel, workspace or refusal
// FAKE_CUDNN_JIT     the engine says that it compiles its kernels

#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "fake.h"

namespace {

constexpr int64_t kSmallBatch = 24;

struct Described {
  std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> numbers;
  std::map<cudnnBackendAttributeName_t, std::vector<Described>> parts;

  int64_t number(cudnnBackendAttributeName_t name) const { return numbers.at(name).at(0); }
  template <class... Names>
  const Described& part(cudnnBackendAttributeName_t name, Names... deeper) const {
    if constexpr (sizeof...(deeper) > 0) {
      return part(name).part(deeper...);
    } else {
      return parts.at(name).at(0);
    }
  }
};

Described& described(void* descriptor) { return *static_cast<Described*>(descriptor); }

size_t size_of(cudnnBackendAttributeType_t type) {
  const bool is_wide =
      type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  return is_wide ? 8 : 4;
}

const Described& tensor_of(const Described& plan, cudnnBackendAttributeName_t role) {
  return plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_ATTR_ENGINECFG_ENGINE,
                   CUDNN_ATTR_ENGINE_OPERATION_GRAPH, CUDNN_ATTR_OPERATIONGRAPH_OPS, role);
}

int64_t images_of(const Described& plan) {
  return tensor_of(plan, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X)
      .number(CUDNN_ATTR_TENSOR_DIMENSIONS);
}

bool differs_in(const Described& plan, std::string_view way) {
  const char* told = std::getenv("FAKE_CUDNN_SMALL");
  return told && told == way && images_of(plan) < kSmallBatch;
}

void convolve(const FakeKernelArguments& kernel) {
  const long* given = kernel.payload;
  const auto floats = [&](int index) { return reinterpret_cast<float*>(given[index]); };
  for (long image = 0; image < given[0]; ++image) {
    floats(5)[image * given[6]] += floats(1)[image * given[2]] * *floats(3) + given[7];
  }
}

}  // namespace

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) {
  return *stream = nullptr, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, void** made) {
  return *made = new Described, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* descriptor) {
  return delete &described(descriptor), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(void* descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  for (int64_t i = 0; i < count; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      described(descriptor).parts[name].push_back(described(static_cast<void* const*>(values)[i]));
    } else {
      std::memcpy(&described(descriptor).numbers[name].emplace_back(),
                  static_cast<const char*>(values) + i * size_of(type), size_of(type));
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(void* descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t, int64_t* count,
                                       void* values) {
  *count = 0;
  for (const Described& part : described(descriptor).parts[name]) {
    described(static_cast<void**>(values)[(*count)++]) = part;
  }
  for (const int64_t number : described(descriptor).numbers[name]) {
    std::memcpy(static_cast<char*>(values) + (*count)++ * size_of(type), &number, size_of(type));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(void* descriptor) {
  Described& self = described(descriptor);
  if (std::getenv("FAKE_CUDNN_JIT")) {
    self.numbers[CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE] = {CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION};
  }
  if (!self.parts.contains(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)) return CUDNN_STATUS_SUCCESS;
  self.numbers[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = {differs_in(self, "workspace") ? 1 : 0};
  return differs_in(self, "refusal") ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

// The result shows the engine and its knob. A kernel that pads the input comes first.
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, void* descriptor, void* variant_pack) {
  const Described &plan = described(descriptor), &pack = described(variant_pack);
  const Described& config = plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  FakeKernelArguments kernel{.body = convolve, .payload = {images_of(plan)}};
  long* payload = kernel.payload + 1;
  for (const auto role :
       {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}) {
    const Described& tensor = tensor_of(plan, role);
    const std::vector<int64_t>& ids = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto id = std::ranges::find(ids, tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
    *payload++ = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(id - ids.begin());
    *payload++ = tensor.number(CUDNN_ATTR_TENSOR_STRIDES);
  }
  *payload =
      config.part(CUDNN_ATTR_ENGINECFG_ENGINE).number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) *
      config.part(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES).number(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);

  fake::launch("pad", 1, 1, nullptr, {});
  fake::launch(differs_in(plan, "kernel") ? "small_fprop" : "fprop", 300 * images_of(plan), 1,
               nullptr, kernel);
  return CUDNN_STATUS_SUCCESS;
}
