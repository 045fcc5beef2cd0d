#pragma once

#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>
#include <unordered_set>

#include "runtime/library.h"

// What oneDNN's matmuls and convolutions have in common.
namespace sluice::cpu::onednn {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
inline constexpr auto kFloat = dnnl::memory::data_type::f32;

dnnl::memory::data_type type_of(const runtime::TensorSpec& spec);

const dnnl::engine& engine();

void append_eltwise(dnnl::post_ops& steps, dnnl::algorithm algorithm, float alpha = 0,
                    float beta = 0);
dnnl::primitive_attr attributes_with(const dnnl::post_ops& steps);
// The call's epilogue, for a result that lies as `result`.
dnnl::primitive_attr attributes_for(const runtime::Call& call, const Layout& result);

// Describes a primitive from what `Kind::desc` takes; oneDNN 3 dropped that type.
template <class Kind, class... Args>
typename Kind::primitive_desc describe(const dnnl::primitive_attr& attributes,
                                       const Args&... args) {
#if DNNL_VERSION_MAJOR < 3
  return {typename Kind::desc(args...), attributes, engine()};
#else
  return {engine(), args..., attributes};
#endif
}

// Constant weights, in the layouts that kernels want. A copy lives while a routine holds it.
class PackedWeights {
 public:
  // `fill` writes a layout that oneDNN has no name for, and `wanted` then only tells its size.
  std::shared_ptr<dnnl::memory> pack(void* data, const Layout& given, const Layout& wanted,
                                     const std::function<void(void*)>& fill = nullptr);
  // True only the first time that it is asked about these weights.
  bool meets_first(const void* data);

 private:
  struct Entry {
    Layout given;
    std::weak_ptr<dnnl::memory> packed;
  };

  std::mutex mutex_;
  std::unordered_multimap<const void*, Entry> entries_;
  std::unordered_set<const void*> met_;
};

// activation(f(x, weight) + bias + residual). Several threads may run it at once.
class Primitive {
 public:
  // The weight lies as `weight`. With `cache`, it is a constant and is packed only once.
  // With `factor`, the last operand lies so and is the first post-op's, in place of a residual.
  Primitive(const dnnl::primitive_desc& description, const runtime::Call& call,
            const Layout& weight, std::shared_ptr<PackedWeights> cache, const Layout& factor = {});

  // The offsets are in elements. The residual's is the result's.
  void run(std::span<const runtime::Memory> operands, const runtime::Memory& result,
           int64_t x_offset = 0, int64_t weight_offset = 0, int64_t result_offset = 0);

 private:
  dnnl::memory weight_for_kernel(void* data);

  dnnl::primitive primitive_;
  Layout x_, given_weight_, kernel_weight_, bias_, result_, scratch_;
  size_t factor_bytes_;  // Of an element. Results at an offset have four.
  Layout last_operand_;  // If a post-op reads it.
  std::shared_ptr<PackedWeights> cache_;
  std::once_flag packs_;
  std::shared_ptr<dnnl::memory> packed_;
};

// The call's residual and activation, applied to its result in place.
runtime::Routine prepare_epilogue(runtime::Call call, const Layout& result);
// See graph/cpu_calls.h.
runtime::Routine prepare_packed_matmul(const runtime::Call& call);
// Null unless the call is a matmul, or a convolution along one axis or of one tap, with `cache`.
runtime::Routine prepare_sequence_product(const runtime::Call& call,
                                          std::shared_ptr<PackedWeights> cache);
// Null unless the call multiplies bytes, and oneDNN would saturate their products.
runtime::Routine prepare_byte_product(const runtime::Call& call,
                                      std::shared_ptr<PackedWeights> cache);
// Of a convolution, requantized or not.
graph::Window window_of(const runtime::Call& call);
// See graph/cpu_calls.h.
runtime::Routine prepare_requantized_conv(const runtime::Call& call,
                                          std::shared_ptr<PackedWeights> cache);
runtime::Routine prepare_matmul(const runtime::Call& call, std::shared_ptr<PackedWeights> cache);
runtime::Routine prepare_convolution(const runtime::Call& call,
                                     std::shared_ptr<PackedWeights> cache);

}  // namespace sluice::cpu::onednn
