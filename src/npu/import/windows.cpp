#include "npu/import/windows.h"

#include <algorithm>
#include <numeric>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "npu/view.h"
#include "support/rounding.h"

namespace sluice::npu {
namespace {

using namespace graph;

constexpr int64_t kMostPhases = 1024;

constexpr Ints Window::* kAxisLists[] = {&Window::kernel, &Window::strides, &Window::dilations,
                                         &Window::pad_before, &Window::pad_after};

Value bias_of(std::span<const Value> in) { return in.size() > 2 ? in[2] : Value(); }

// [N, C, D, ...] as [N * D, C, ...], and back.
Value depth_into_batch(Value x) {
  Shape shape = x.shape();
  shape[0] = shape[0] * shape[2];
  shape.erase(shape.begin() + 2);
  return reshape(transpose(x, 1, 2), shape);
}

Value depth_out_of_batch(Value x, const Size& batch) {
  Shape shape = with_size(x.shape(), 0, floor_div(x.size(0), batch));
  shape.insert(shape.begin(), batch);
  return transpose(reshape(x, shape), 1, 2);
}

// The planes under each tap of the depth become channels of one convolution. Groups would be torn
// apart by that, so they get one for each tap.
Value convolved_in_planes(std::span<const Value> in, const Window& window, const Window& planar,
                          const Shape& result) {
  const Shape none(in[0].rank(), 0);
  const Value padded =
      pad(in[0], with_size(none, 2, window.pad_before[0]), with_size(none, 2, window.pad_after[0]));
  std::vector<Value> planes, kernels;
  for (int64_t tap = 0; tap < window.kernel[0]; ++tap) {
    planes.push_back(slice(padded, 2, tap * window.dilations[0], result[2], window.strides[0]));
    kernels.push_back(squeeze(slice(in[1], 2, tap, 1), {2}));
  }
  if (window.groups == 1) {
    planes = {concat(planes, 1)};
    kernels = {concat(kernels, 1)};
  }
  Value y = conv(depth_into_batch(planes[0]), kernels[0], bias_of(in), planar);
  for (size_t i = 1; i < planes.size(); ++i)
    y = y + conv(depth_into_batch(planes[i]), kernels[i], {}, planar);
  return depth_out_of_batch(y, result[0]);
}

// Pooling is separable: first within each plane, and then across them.
Value pooled_in_planes(const Node& node, Value x, const Window& planar) {
  const auto pool = node.op == Op::kMaxPool ? max_pool : avg_pool;
  const Value planes = depth_out_of_batch(pool(depth_into_batch(x), planar), x.size(0));
  Window across = node.get<Window>();
  for (const auto list : kAxisLists) {
    const bool is_padding = list == &Window::pad_before || list == &Window::pad_after;
    across.*list = {(across.*list)[0], is_padding ? 0 : 1};
  }
  const Size plane = graph::product(std::span(planes.shape()).subspan(3));
  return reshape(pool(reshape(planes, {x.size(0), x.size(1), x.size(2), plane}), across),
                 node.type.shape);
}

class Phases {
 public:
  Phases(const Node& node, std::span<const Value> in)
      : window_(node.get<Window>()), result_(node.type.shape), x_(in[0]), bias_(bias_of(in)) {
    plain_.groups = window_.groups;
    for (const auto list : kAxisLists) (plain_.*list).resize(window_.kernel.size());
    std::ranges::fill(plain_.strides, 1);
  }

  // `weights` have a convolution's layout, and the taps of one phase on the axes before `i`.
  Value from_axis(size_t i, Value weights) {
    if (i == window_.kernel.size()) return weights ? convolved(weights) : bias_alone();
    const int axis = static_cast<int>(i) + 2;
    const int64_t stride = window_.strides[i];
    std::vector<Value> phases;
    phases.reserve(stride);
    for (int64_t phase = 0; phase < stride; ++phase)
      phases.push_back(from_axis(i + 1, weights ? taps_of(i, phase, weights) : weights));
    if (stride == 1) return phases[0];
    const Shape woven = with_size(phases[0].shape(), axis, length(i) * stride);
    for (Value& phase : phases) phase = unsqueeze(phase, axis + 1);
    return slice(reshape(concat(phases, axis + 1), woven), axis, 0, result_[axis]);
  }

 private:
  int64_t length(size_t i) const {
    return sluice::ceil_div(result_[i + 2].value(), window_.strides[i]);
  }

  // Output q * stride + phase takes tap j from input q + (phase + padding - j * dilation) / stride,
  // where that is whole. Null if no tap is.
  Value taps_of(size_t i, int64_t phase, Value weights) {
    const int64_t stride = window_.strides[i], dilation = window_.dilations[i];
    const auto shift = [&](int64_t tap) { return phase + window_.pad_before[i] - tap * dilation; };
    Ints taps;
    for (int64_t tap = window_.kernel[i] - 1; tap >= 0; --tap)
      if (shift(tap) % stride == 0) taps.push_back(tap);
    if (taps.empty()) return {};
    const int axis = static_cast<int>(i) + 2;
    plain_.kernel[i] = std::ssize(taps);
    plain_.dilations[i] = dilation / std::gcd(stride, dilation);
    plain_.pad_before[i] = -shift(taps.front()) / stride;
    plain_.pad_after[i] = length(i) + shift(taps.back()) / stride - x_.size(axis).value();
    return slice(weights, axis, taps.front(), std::ssize(taps),
                 -stride / std::gcd(stride, dilation));
  }

  // Padding that is negative crops. If it would leave nothing, the rest is spelled out too.
  Value convolved(Value weights) const {
    Window window = plain_;
    Shape before(x_.rank(), 0), after(x_.rank(), 0);
    for (int i = 0; i < std::ssize(window.kernel); ++i) {
      const int64_t first = window.pad_before[i], last = window.pad_after[i];
      const bool empties = std::min(first, last) <= -x_.size(i + 2).value();
      window.pad_before[i] = empties ? 0 : std::max<int64_t>(first, 0);
      window.pad_after[i] = empties ? 0 : std::max<int64_t>(last, 0);
      before[i + 2] = first - window.pad_before[i];
      after[i + 2] = last - window.pad_after[i];
    }
    return conv(pad(x_, before, after), weights, bias_, window);
  }

  Value bias_alone() const {
    Shape shape = result_;
    for (size_t i = 0; i < window_.kernel.size(); ++i) shape[i + 2] = length(i);
    return bias_ ? broadcast_along(bias_, shape, 1) : full(x_.graph(), {x_.dtype(), shape}, 0);
  }

  const Window& window_;
  const Shape& result_;
  Value x_, bias_;
  Window plain_;  // Of the phase at hand.
};

}  // namespace

Value on_one_row(const Node& node, std::span<const Value> in) {
  Window window = node.get<Window>();
  for (Ints* ones : {&window.kernel, &window.strides, &window.dilations})
    ones->insert(ones->begin(), 1);
  for (Ints* zeros : {&window.pad_before, &window.pad_after}) zeros->insert(zeros->begin(), 0);
  std::vector<Value> operands(in.begin(), in.end());
  for (size_t i = 0; i < std::min<size_t>(2, in.size()); ++i) operands[i] = unsqueeze(in[i], 2);
  Type type = node.type;
  type.shape.insert(type.shape.begin() + 2, 1);
  return squeeze(in[0].graph().add(node.op, operands, window, type), {2});
}

Value with_depth_in_batch(const Node& node, std::span<const Value> in) {
  const Window& window = node.get<Window>();
  Window planar = window;
  for (const auto list : kAxisLists) (planar.*list).erase((planar.*list).begin());
  return node.op == Op::kConv ? convolved_in_planes(in, window, planar, node.type.shape)
                              : pooled_in_planes(node, in[0], planar);
}

Value transposed_by_phases(const Node& node, std::span<const Value> in) {
  const Window& window = node.get<Window>();
  if (npu::product(window.strides) > kMostPhases) return {};
  const Value weights = in[1];
  const Size inputs = floor_div(weights.size(0), window.groups);
  const Value grouped = reshape(weights, taken_shape(weights.shape(), {window.groups, inputs}, 0));
  const Shape swapped = with_size(with_size(weights.shape(), 1, inputs), 0, node.type.shape[1]);
  return Phases(node, in).from_axis(0, reshape(transpose(grouped, 1, 2), swapped));
}

}  // namespace sluice::npu
