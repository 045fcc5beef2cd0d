#include "cpu/onednn/primitive.h"

#include <cstdlib>

#include "cpu/huge_pages.h"
#include "runtime/library_layouts.h"
#include "support/error.h"
#include "support/log.h"
#include "support/mapped_file.h"
#include "support/rounding.h"

namespace sluice::cpu::onednn {
namespace {

dnnl::stream& thread_stream() {
  thread_local dnnl::stream stream(engine());
  return stream;
}

void* thread_scratch(const Layout& layout) {
  thread_local dnnl::memory scratch(layout, engine());
  if (scratch.get_desc().get_size() < layout.get_size()) scratch = {layout, engine()};
  return scratch.get_data_handle();
}

// Faulting packed weights in by small pages would be a quarter of a model's first run.
std::shared_ptr<dnnl::memory> lasting_memory(const Layout& layout) {
  const size_t bytes = layout.get_size();
  if (bytes < kHugePage) return std::make_shared<dnnl::memory>(layout, engine());
  const std::shared_ptr<void> data(std::aligned_alloc(kHugePage, round_up(bytes, kHugePage)),
                                   std::free);
  if (!data) fail<Error>("out of memory: can't allocate {} bytes", bytes);
  prefer_huge_pages(data.get(), bytes, 1);
  return {new dnnl::memory(layout, engine(), data.get()),
          [held = data](dnnl::memory* memory) mutable {
            delete memory;
            held.reset();  // A weak pointer keeps this function alive.
          }};
}

dnnl::memory reordered(void* data, const Layout& given, dnnl::memory target) {
  dnnl::memory source(given, engine(), data);
  dnnl::reorder(source, target).execute(thread_stream(), source, target);
  return target;
}

dnnl::algorithm algorithm_of(loop::Activation activation) {
  switch (activation) {
    case loop::Activation::kGelu: return dnnl::algorithm::eltwise_gelu_erf;
    case loop::Activation::kGeluTanh: return dnnl::algorithm::eltwise_gelu_tanh;
    default: return dnnl::algorithm::eltwise_relu;
  }
}

}  // namespace

const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

dnnl::memory::data_type type_of(const runtime::TensorSpec& spec) {
  switch (spec.dtype) {
    case DType::kUInt8: return dnnl::memory::data_type::u8;
    case DType::kInt8: return dnnl::memory::data_type::s8;
    case DType::kInt32: return dnnl::memory::data_type::s32;
    default: return kFloat;
  }
}

void append_eltwise(dnnl::post_ops& steps, dnnl::algorithm algorithm, float alpha, float beta) {
#if DNNL_VERSION_MAJOR < 3
  steps.append_eltwise(1, algorithm, alpha, beta);
#else
  steps.append_eltwise(algorithm, alpha, beta);
#endif
}

dnnl::primitive_attr attributes_with(const dnnl::post_ops& steps) {
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(steps);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // Or only one thread may run it.
  return attributes;
}

dnnl::primitive_attr attributes_for(const runtime::Call& call, const Layout& result) {
  dnnl::post_ops steps;
  if (call.epilogue.has_residual) steps.append_binary(dnnl::algorithm::binary_add, result);
  if (call.epilogue.activation != loop::Activation::kNone)
    append_eltwise(steps, algorithm_of(call.epilogue.activation));
  return attributes_with(steps);
}

runtime::Routine prepare_epilogue(runtime::Call call, const Layout& result) {
  call.epilogue.has_residual = false;
  dnnl::primitive_attr attributes = attributes_for(call, result);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::library);
  const dnnl::binary add(
      describe<dnnl::binary>(attributes, dnnl::algorithm::binary_add, result, result, result));
  return [add, result](auto operands, auto results, auto) {
    const dnnl::memory sums(result, engine(), results[0].data);
    add.execute(thread_stream(), {{DNNL_ARG_SRC_0, sums},
                                  {DNNL_ARG_SRC_1, {result, engine(), operands.back().data}},
                                  {DNNL_ARG_DST, sums}});
  };
}

std::shared_ptr<dnnl::memory> PackedWeights::pack(void* data, const Layout& given,
                                                  const Layout& wanted,
                                                  const std::function<void(void*)>& fill) {
  const std::lock_guard lock(mutex_);
  for (auto [entry, end] = entries_.equal_range(data); entry != end;) {
    auto packed = entry->second.packed.lock();
    if (packed && entry->second.given == given && packed->get_desc() == wanted) return packed;
    entry = packed ? std::next(entry) : entries_.erase(entry);
  }
  auto packed = lasting_memory(wanted);
  fill ? fill(packed->get_data_handle()) : void(reordered(data, given, *packed));
  entries_.emplace(data, Entry{given, packed});
  MappedFile::release(data, given.get_size());
  return packed;
}

bool PackedWeights::meets_first(const void* data) {
  const std::lock_guard lock(mutex_);
  return met_.insert(data).second;
}

Primitive::Primitive(const dnnl::primitive_desc& description, const runtime::Call& call,
                     const Layout& weight, std::shared_ptr<PackedWeights> cache,
                     const Layout& factor)
    : primitive_(description),
      x_(description.src_desc(0)),
      given_weight_(weight),
      kernel_weight_(description.weights_desc(0)),
      bias_(has_bias(call) ? description.weights_desc(1) : Layout()),
      result_(description.dst_desc(0)),
      scratch_(description.scratchpad_desc()),
      factor_bytes_(size_of(call.operands[0].dtype)),
      last_operand_(call.epilogue.has_residual ? result_ : factor),
      cache_(std::move(cache)) {
  log::debug("oneDNN runs a {} with {}", call.op, description.impl_info_str());
}

dnnl::memory Primitive::weight_for_kernel(void* data) {
  if (given_weight_ == kernel_weight_) return {given_weight_, engine(), data};
  if (!cache_) return reordered(data, given_weight_, {kernel_weight_, engine()});
  std::call_once(packs_, [&] { packed_ = cache_->pack(data, given_weight_, kernel_weight_); });
  return *packed_;
}

void Primitive::run(std::span<const runtime::Memory> operands, const runtime::Memory& result,
                    int64_t x_offset, int64_t weight_offset, int64_t result_offset) {
  const auto at = [](const runtime::Memory& memory, int64_t offset, size_t width = sizeof(float)) {
    return static_cast<char*>(memory.data) + offset * width;
  };
  std::unordered_map<int, dnnl::memory> arguments = {
      {DNNL_ARG_SRC, {x_, engine(), at(operands[0], x_offset, factor_bytes_)}},
      {DNNL_ARG_WEIGHTS, weight_for_kernel(at(operands[1], weight_offset, factor_bytes_))},
      {DNNL_ARG_DST, {result_, engine(), at(result, result_offset)}},
      {DNNL_ARG_SCRATCHPAD, {scratch_, engine(), thread_scratch(scratch_)}}};
  if (!bias_.is_zero()) arguments[DNNL_ARG_BIAS] = {bias_, engine(), operands[2].data};
  if (!last_operand_.is_zero()) {
    arguments[DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1] = {
        last_operand_, engine(), at(operands.back(), result_offset)};
  }
  primitive_.execute(thread_stream(), arguments);
}

}  // namespace sluice::cpu::onednn
