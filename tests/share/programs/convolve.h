#pragma once

#include <cuda.h>
#include <cudnn.h>

#include <vector>

// A long convolution through cuDNN's graph API, as a program would set it up.
namespace convolution {

struct Setting {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  std::vector<int64_t> values;
};

inline Setting part(cudnnBackendAttributeName_t name, void* descriptor) {
  return {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, {reinterpret_cast<int64_t>(descriptor)}};
}

// Its parts are destroyed, as programs' are long before a plan runs.
inline void* describe(cudnnBackendDescriptorType_t type, const std::vector<Setting>& settings) {
  void* made = nullptr;
  cudnnBackendCreateDescriptor(type, &made);
  for (const auto& [name, kind, values] : settings) {
    cudnnBackendSetAttribute(made, name, kind, std::ssize(values), values.data());
    if (kind == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      cudnnBackendDestroyDescriptor(reinterpret_cast<void*>(values[0]));
    }
  }
  cudnnBackendFinalize(made);
  return made;
}

// `extra` is the number of one more attribute to set to 1, or zero.
inline void* tensor(int64_t id, const std::vector<int64_t>& sizes, int64_t image_stride,
                    int extra = 0) {
  std::vector<Setting> settings{
      {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, {id}},
      {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, {CUDNN_DATA_FLOAT}},
      {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, {32}},
      {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes},
      {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, {image_stride, 1, 1, 1}}};
  if (extra) settings.push_back({cudnnBackendAttributeName_t(extra), CUDNN_TYPE_INT64, {1}});
  return describe(CUDNN_BACKEND_TENSOR_DESCRIPTOR, settings);
}

inline void* plan(int64_t images, int64_t x_stride, int64_t y_stride, int extra) {
  void* operation =
      describe(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
               {part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                     tensor('x', {images, 256, 130, 130}, x_stride, extra)),
                part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, tensor('w', {512, 256, 3, 3}, 1)),
                part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                     tensor('y', {images, 512, 128, 128}, y_stride))});
  void* graph = describe(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                         {part(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation),
                          {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, {0}}});
  void* engine = describe(CUDNN_BACKEND_ENGINE_DESCRIPTOR,
                          {part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph),
                           {CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, {7}}});
  void* knob = describe(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
                        {{CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, {1}},
                         {CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, {3}}});
  void* config = describe(
      CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
      {part(CUDNN_ATTR_ENGINECFG_ENGINE, engine), part(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knob)});
  return describe(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                  {part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)});
}

// A checksum of y. If it `overrides`, the call says that it brings a shape of its own for x.
inline long run(int64_t images, int64_t x_stride, bool overrides = false, int extra = 0) {
  constexpr int64_t kYStride = 16;
  constexpr auto kOverrideIds = cudnnBackendAttributeName_t(1010);  // Older headers lack its name.
  std::vector<float> x(images * x_stride), w{5}, y(images * kYStride);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i);
  const auto address = [](auto& tensor) { return reinterpret_cast<int64_t>(tensor.data()); };
  void* whole = plan(images, x_stride, kYStride, extra);
  std::vector<Setting> settings{
      {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, {'y', 'x', 'w'}},
      {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
       CUDNN_TYPE_VOID_PTR,
       {address(y), address(x), address(w)}}};
  if (overrides) settings.push_back({kOverrideIds, CUDNN_TYPE_INT64, {'x'}});
  void* pack = describe(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, settings);
  long checksum = cudnnBackendExecute(nullptr, whole, pack);
  cuCtxSynchronize();
  for (void* descriptor : {whole, pack}) cudnnBackendDestroyDescriptor(descriptor);
  for (const float value : y) checksum = (checksum * 31 + static_cast<long>(value)) % 1000000007;
  return checksum;
}

}  // namespace convolution
