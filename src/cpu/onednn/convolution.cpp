#include "cpu/onednn/primitive.h"
#include "runtime/library_layouts.h"

namespace sluice::cpu::onednn {
namespace {

using runtime::Ints;

Layout image(const runtime::TensorSpec& spec, bool channels_last) {
  constexpr Tag kChannelsFirst[] = {Tag::ncw, Tag::nchw, Tag::ncdhw};
  constexpr Tag kChannelsLast[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {spec.sizes, kFloat,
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
  const auto make = [&]<class Kind>(Kind, dnnl::algorithm algorithm) {
    const auto description =
        describe<Kind>(attributes_for(call, result), dnnl::prop_kind::forward_inference, algorithm,
                       x, Layout(weight.sizes, kFloat, Tag::any), bias, result, window.strides,
                       gaps, window.pad_before, window.pad_after);
    return std::make_shared<Primitive>(description, call,
                                       Layout(weight.sizes, kFloat, weight.strides), cache);
  };
  const auto primitive =
      call.op == graph::Op::kConv
          ? make(dnnl::convolution_forward(), dnnl::algorithm::convolution_direct)
          : make(dnnl::deconvolution_forward(), dnnl::algorithm::deconvolution_direct);
  return [primitive](auto operands, auto results, auto) { primitive->run(operands, results[0]); };
}

}  // namespace sluice::cpu::onednn
