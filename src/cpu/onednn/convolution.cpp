#include "cpu/onednn/primitive.h"
#include "runtime/library_layouts.h"

namespace sluice::cpu::onednn {
namespace {

using runtime::Ints;

Layout image(const runtime::TensorSpec& spec, bool channels_last) {
  constexpr Tag kChannelsFirst[] = {Tag::ncw, Tag::nchw, Tag::ncdhw};
  constexpr Tag kChannelsLast[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {spec.sizes, type_of(spec),
          (channels_last ? kChannelsLast : kChannelsFirst)[spec.sizes.size() - 3]};
}

// oneDNN's axes are [groups, outputs, inputs, kernel...], without the first for one group.
runtime::TensorSpec grouped_weight(const runtime::Call& call, int64_t groups) {
  auto [dtype, sizes, strides] = call.operands[1];
  sizes[0] /= groups;
  const int64_t group_stride = sizes[0] * strides[0];
  if (call.op == graph::Op::kConvTranspose) {
    std::swap(sizes[0], sizes[1]);
    std::swap(strides[0], strides[1]);
  }
  if (groups > 1) {
    sizes.insert(sizes.begin(), groups);
    strides.insert(strides.begin(), group_stride);
  }
  for (int64_t& stride : strides) stride = std::max<int64_t>(stride, 1);  // On axes of size 1.
  return {dtype, sizes, strides};
}

}  // namespace

runtime::Routine prepare_convolution(const runtime::Call& call,
                                     std::shared_ptr<PackedWeights> cache) {
  const auto& window = std::get<graph::Window>(call.attributes);
  Ints gaps = window.dilations;
  for (int64_t& gap : gaps) --gap;

  const runtime::TensorSpec weight = grouped_weight(call, window.groups);
  const Layout x = image(call.operands[0], is_channels_last(call));
  const Layout result = image(call.results[0], is_channels_last(call));
  const Layout bias = has_bias(call) ? Layout(call.operands[2].sizes, kFloat, Tag::a) : Layout();
  const auto describe_for = [&](const runtime::Call& form) -> dnnl::primitive_desc {
    const auto as = [&]<class Kind>(Kind, dnnl::algorithm algorithm) {
      return describe<Kind>(attributes_for(form, result), dnnl::prop_kind::forward_inference,
                            algorithm, x, Layout(weight.sizes, type_of(weight), Tag::any), bias,
                            result, window.strides, gaps, window.pad_before, window.pad_after);
    };
    if (call.op == graph::Op::kConv)
      return as(dnnl::convolution_forward(), dnnl::algorithm::convolution_direct);
    return as(dnnl::deconvolution_forward(), dnnl::algorithm::deconvolution_direct);
  };
  const Layout given(weight.sizes, type_of(weight), weight.strides);
  const dnnl::primitive_desc description = describe_for(call);
  if (!call.epilogue.has_residual || !is_channels_last(call) ||
      std::string_view(description.impl_info_str()).find("gemm:") == std::string_view::npos) {
    const auto primitive = std::make_shared<Primitive>(description, call, given, cache);
    return [primitive](auto operands, auto results, auto) { primitive->run(operands, results[0]); };
  }

  // oneDNN 2's channels-last fallback adds the wrong elements of a residual.
  runtime::Call bare = call;
  bare.epilogue = {};
  bare.operands.pop_back();
  const auto primitive = std::make_shared<Primitive>(describe_for(bare), bare, given, cache);
  return [primitive, finish = prepare_epilogue(call, result)](auto operands, auto results,
                                                              auto stream) {
    primitive->run(operands, results[0]);
    finish(operands, results, stream);
  };
}

}  // namespace sluice::cpu::onednn
