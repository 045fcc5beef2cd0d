#include "cpu/onednn/primitive.h"
#include "runtime/library_layouts.h"
#include "support/error.h"

namespace sluice::cpu::onednn {
namespace {

using runtime::Ints;

Layout image(const runtime::TensorSpec& spec, bool channels_last) {
  constexpr Tag kChannelsFirst[] = {Tag::ncw, Tag::nchw, Tag::ncdhw};
  constexpr Tag kChannelsLast[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {spec.sizes, type_of(spec),
          (channels_last ? kChannelsLast : kChannelsFirst)[spec.sizes.size() - 3]};
}

Ints gaps_of(const graph::Window& window) {
  Ints gaps = window.dilations;
  for (int64_t& gap : gaps) --gap;
  return gaps;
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

// oneDNN 2 is quickest with the gains built into the primitive, so it is made when they are at
// hand.
std::unique_ptr<Primitive> make_requantized(const runtime::Call& call,
                                            [[maybe_unused]] const float* gains,
                                            std::shared_ptr<PackedWeights> cache) try {
  const graph::Window window = window_of(call);
  const Ints& channels = call.operands[3].sizes;
  Ints spread(call.results[0].sizes.size(), 1);
  spread[1] = channels[0];
  const bool builds_in = DNNL_VERSION_MAJOR < 3 && call.is_constant[3];
  const Layout factor = builds_in ? Layout() : image({DType::kFloat32, spread}, false);

  dnnl::post_ops steps;
  if (!builds_in) steps.append_binary(dnnl::algorithm::binary_mul, factor);
  if (const int64_t zero = call.sizes[0]) {
    append_eltwise(steps, dnnl::algorithm::eltwise_round);
    append_eltwise(steps, dnnl::algorithm::eltwise_linear, 1, static_cast<float>(zero));
  }
  dnnl::primitive_attr attributes = attributes_with(steps);
#if DNNL_VERSION_MAJOR < 3
  if (builds_in) attributes.set_output_scales(1 << 1, {gains, gains + channels[0]});
#endif

  const runtime::TensorSpec weight = grouped_weight(call, window.groups);
  const auto description = describe<dnnl::convolution_forward>(
      attributes, dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      image(call.operands[0], true), Layout(weight.sizes, type_of(weight), Tag::any),
      Layout(channels, kFloat, Tag::a), image(call.results[0], true), window.strides,
      gaps_of(window), window.pad_before, window.pad_after);
  return std::make_unique<Primitive>(description, call,
                                     Layout(weight.sizes, type_of(weight), weight.strides),
                                     std::move(cache), factor);
} catch (const dnnl::error& error) {
  fail<Error>("oneDNN can't run a quantized convolution: {}", error.what());
}

}  // namespace

graph::Window window_of(const runtime::Call& call) {
  if (const auto* window = std::get_if<graph::Window>(&call.attributes)) return *window;
  graph::Window window{.groups = call.sizes[1]};
  for (size_t at = 2; at < call.sizes.size(); at += 4) {
    window.strides.push_back(call.sizes[at]);
    window.dilations.push_back(call.sizes[at + 1]);
    window.pad_before.push_back(call.sizes[at + 2]);
    window.pad_after.push_back(call.sizes[at + 3]);
  }
  return window;
}

runtime::Routine prepare_convolution(const runtime::Call& call,
                                     std::shared_ptr<PackedWeights> cache) {
  const auto& window = std::get<graph::Window>(call.attributes);
  const runtime::TensorSpec weight = grouped_weight(call, window.groups);
  const Layout x = image(call.operands[0], is_channels_last(call));
  const Layout result = image(call.results[0], is_channels_last(call));
  const Layout bias = has_bias(call) ? Layout(call.operands[2].sizes, kFloat, Tag::a) : Layout();
  const auto describe_for = [&](const runtime::Call& form) -> dnnl::primitive_desc {
    const auto as = [&]<class Kind>(Kind, dnnl::algorithm algorithm) {
      return describe<Kind>(attributes_for(form, result), dnnl::prop_kind::forward_inference,
                            algorithm, x, Layout(weight.sizes, type_of(weight), Tag::any), bias,
                            result, window.strides, gaps_of(window), window.pad_before,
                            window.pad_after);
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

runtime::Routine prepare_requantized_conv(const runtime::Call& call,
                                          std::shared_ptr<PackedWeights> cache) {
  if (call.results[0].span_bytes() == 0) return {};
  struct Lazy {
    std::once_flag made;
    std::unique_ptr<Primitive> primitive;
  };
  return [call, cache = std::move(cache), lazy = std::make_shared<Lazy>()](auto operands,
                                                                           auto results, auto) {
    std::call_once(lazy->made, [&] {
      lazy->primitive = make_requantized(call, static_cast<const float*>(operands[3].data), cache);
    });
    lazy->primitive->run(operands, results[0]);
  };
}

}  // namespace sluice::cpu::onednn
