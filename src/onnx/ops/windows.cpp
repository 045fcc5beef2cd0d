// Convolutions and pools.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

std::string_view auto_pad(const Call& call) {
  return call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

// The odd element goes after for SAME_UPPER, and otherwise before.
void spread_padding(const Call& call, Window& window, int axis, const Size& total) {
  const Size before = auto_pad(call) == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
  window.pad_before[axis] = before.value();
  window.pad_after[axis] = (total - before).value();
}

Window declared_window(const Call& call, Ints kernel) {
  const size_t rank = kernel.size();
  const Ints pads =
      auto_pad(call) == "NOTSET" ? call.integers("pads", 2 * rank, 0) : Ints(2 * rank);
  return {.kernel = std::move(kernel),
          .strides = call.integers("strides", rank, 1),
          .dilations = call.integers("dilations", rank, 1),
          .pad_before = {pads.begin(), pads.begin() + rank},
          .pad_after = {pads.begin() + rank, pads.end()},
          .groups = call.integer("group", 1),
          .ceil_mode = call.flag("ceil_mode") && !auto_pad(call).starts_with("SAME"),
          .count_padding = call.flag("count_include_pad")};
}

Window sliding_window(const Call& call, Value x, Ints kernel) {
  if (x.rank() < 3 || std::ssize(kernel) != x.rank() - 2)
    fail("a kernel of {} axes does not fit {}", kernel.size(), x.type());
  Window window = declared_window(call, std::move(kernel));
  for (int axis = 0; auto_pad(call).starts_with("SAME") && axis < x.rank() - 2; ++axis) {
    const Size& size = x.size(axis + 2);
    const Size stride = window.strides[axis];
    const Size reach = (ceil_div(size, stride) - 1) * stride + window_span(window, axis);
    spread_padding(call, window, axis, max(reach - size, 0));
  }
  return window;
}

Ints kernel_of(Value weight) {
  if (weight.rank() < 3) fail("its weight {} has too few axes", weight.type());
  return evaluate(sub_shape(weight.shape(), 2, weight.rank()));
}

Window pool_window(const Call& call) {
  return sliding_window(call, call[0], call.integers("kernel_shape"));
}

Value convert_conv(Call& call) {
  return conv(call[0], call[1], call.optional(2), convolution_window(call, call[0], call[1]));
}

Value convert_conv_transpose(Call& call) {
  const Value x = call[0];
  Window window = declared_window(call, kernel_of(call[1]));
  const int rank = window.kernel.size();
  const Ints extra = call.integers("output_padding", rank, 0);
  const Ints target = call.integers("output_shape");
  if (!target.empty() && std::ssize(target) < rank) fail("its output_shape is too short");

  for (int axis = 0; axis < rank; ++axis) {
    const Size& size = x.size(axis + 2);
    const Size whole = (size - 1) * window.strides[axis] + window_span(window, axis) + extra[axis];
    if (!target.empty() || auto_pad(call).starts_with("SAME")) {
      const Size wanted = target.empty() ? size * window.strides[axis] : target.end()[axis - rank];
      spread_padding(call, window, axis, max(whole - wanted, 0));
      if (!target.empty())
        window.pad_after[axis] = (whole - wanted - window.pad_before[axis]).value();
    }
    window.pad_after[axis] = (Size(window.pad_after[axis]) - extra[axis]).value();
  }
  return conv_transpose(x, call[1], call.optional(2), window);
}

// [N, C, positions..., elements of a window], for a pool whose result has the shape `pooled`.
Value pool_patches(Value x, const Window& window, const Shape& pooled, const Scalar& filler) {
  const int rank = window.kernel.size();
  Shape before(2), after(2);
  for (int axis = 0; axis < rank; ++axis) {
    const Size reach = (pooled[axis + 2] - 1) * window.strides[axis] + window_span(window, axis);
    before.emplace_back(window.pad_before[axis]);
    after.push_back(reach - x.size(axis + 2) - before.back());
  }
  x = pad(x, before, after, filler);
  for (int axis = 0; axis < rank; ++axis)
    x = unfold(x, axis + 2, window.kernel[axis], window.strides[axis], window.dilations[axis]);
  return reshape(x, joined(pooled, {product(to_shape(window.kernel))}));
}

// Where in the flattened x each maximum first occurs.
Value max_pool_positions(const Call& call, Value x, const Window& window, Value maxima) {
  std::vector<int> order = axis_range(0, x.rank());
  if (call.flag("storage_order")) std::reverse(order.begin() + 2, order.end());
  const Value flat = iota(call.graph(), {product(x.shape())}, 0);
  const Value numbering = permute(reshape(flat, permute(x, order).shape()), order);

  const int last = x.rank();
  const Value positions = pool_patches(numbering, window, maxima.shape(), -1);
  const Value values = pool_patches(x, window, maxima.shape(), 0);
  const Value hits = (eq(values, unsqueeze(maxima, last)) | ne(values, values)) & le(0, positions);
  const Value first = reduce(Reducer::kArgMax, cast(hits, DType::kInt32), {last});
  return squeeze(gather_along(positions, first, last), {last});
}

Value convert_max_pool(Call& call) {
  const Window window = pool_window(call);
  const Value maxima = max_pool(call[0], window);
  if (call.wants(1)) call.set(1, max_pool_positions(call, call[0], window, maxima));
  return maxima;
}

Value convert_average_pool(Call& call) {
  Window window = pool_window(call);
  const Value averages = avg_pool(call[0], window);
  if (!window.count_padding || product(to_shape(window.dilations)) == 1) return averages;
  // The standard's test counts the overhang in the divisor here, and onnxruntime does not.
  window.ceil_mode = false;
  if (avg_pool(call[0], window).shape() != averages.shape())
    fail<UnsupportedError>("dilations with both ceil_mode and count_include_pad are ambiguous");
  return averages;
}

Value convert_max_unpool(Call& call) {
  const Value x = call[0];
  const Window window = pool_window(call);
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank() - 2; ++axis) {
    shape[axis + 2] = (shape[axis + 2] - 1) * window.strides[axis] + window.kernel[axis] -
                      window.pad_before[axis] - window.pad_after[axis];
  }
  if (call.optional(2)) shape = call.sizes(2);
  const Value zeros = full(call.graph(), {x.dtype(), {product(shape)}}, 0);
  const auto flat = [](Value tensor) { return reshape(tensor, {product(tensor.shape())}); };
  return reshape(scatter_along(zeros, flat(x), flat(call[1]), 0), shape);
}

Value lp_norm_over(const Call& call, Value x, const std::vector<int>& axes, bool keep_axes) {
  const auto p = static_cast<double>(call.integer("p", 2));
  const auto power = [](Value base, double by) {
    return elementwise(Op::kPow, {base, full_like(base, by)});
  };
  return cast(power(sum(power(map(Op::kAbs, widen(x)), p), axes, keep_axes), 1 / p), x.dtype());
}

Value convert_lp_pool(Call& call) {
  const Window window = pool_window(call);
  const Value patches = pool_patches(call[0], window, max_pool(call[0], window).shape(), 0);
  return lp_norm_over(call, patches, {call[0].rank()}, false);
}

std::vector<int> spatial_axes(const Call& call) { return axis_range(2, call[0].rank()); }

}  // namespace

Window convolution_window(const Call& call, Value x, Value weight) {
  return sliding_window(call, x, kernel_of(weight));
}

OpFamily window_ops() {
  return {"Convolutions and pools",
          {
              {"AveragePool", convert_average_pool,
               "Not dilations with both ceil_mode and count_include_pad."},
              {"Conv", convert_conv},
              {"ConvTranspose", convert_conv_transpose},
              {"GlobalAveragePool", [](Call& call) { return mean(call[0], spatial_axes(call)); }},
              {"GlobalLpPool",
               [](Call& call) { return lp_norm_over(call, call[0], spatial_axes(call), true); }},
              {"GlobalMaxPool",
               [](Call& call) { return reduce(Reducer::kMax, call[0], spatial_axes(call)); }},
              {"LpPool", convert_lp_pool},
              {"MaxPool", convert_max_pool},
              {"MaxUnpool", convert_max_unpool},
          }};
}

}  // namespace sluice::onnx
