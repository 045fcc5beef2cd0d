// Ops that rearrange elements in a way that does not depend on their values.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

// What -1 stands for. Sizes that both sides share cancel first, which keeps symbols simple.
Size inferred_size(Shape source, const Shape& others) {
  Size divisor = 1;
  for (const Size& size : others) {
    const auto shared = std::ranges::find(source, size);
    if (shared != source.end()) {
      source.erase(shared);
    } else {
      divisor = divisor * size;
    }
  }
  return floor_div(product(source), divisor);
}

Value convert_reshape(Call& call) {
  const Value x = call[0];
  Shape shape = call.sizes(1);
  for (int axis = 0; axis < std::ssize(shape) && !call.flag("allowzero"); ++axis) {
    const bool is_copy = axis < x.rank() && shape[axis] == x.size(axis);
    if (!is_copy && call.known().equal(shape[axis], 0)) shape[axis] = x.size(axis);
  }
  if (const auto open = std::ranges::find(shape, Size(-1)); open != shape.end()) {
    *open = 1;
    *open = inferred_size(x.shape(), shape);
  }
  return reshape(x, shape);
}

Value convert_flatten(Call& call) {
  const int rank = call[0].rank();
  return flatten(call[0], call.integer("axis", 1) == rank ? rank : call.axis(rank, 1));
}

Value convert_squeeze(Call& call) {
  const Value x = call[0];
  std::vector<int> axes = normalize_axes(call.list("axes", 1), x.rank());
  if (!axes.empty()) return squeeze(x, axes);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (call.known().equal(x.size(axis), 1)) axes.push_back(axis);
  }
  return squeeze(x, axes);
}

Value convert_unsqueeze(Call& call) {
  const Shape given = call.list("axes", 1);
  if (given.size() > kMaxRank) fail("its result has more than {} axes", kMaxRank);
  std::vector<int> axes = normalize_axes(given, call[0].rank() + given.size());
  std::ranges::sort(axes);
  Shape shape = call[0].shape();
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(call[0], shape);
}

Value convert_transpose(Call& call) {
  const int rank = call[0].rank();
  if (call.has("perm"))
    return permute(call[0], normalize_axes(to_shape(call.integers("perm")), rank));
  const std::vector<int> axes = axis_range(0, rank);
  return permute(call[0], {axes.rbegin(), axes.rend()});
}

Value convert_concat(Call& call) {
  std::vector<Value> parts = call.tensors();
  const int axis = call.axis(parts.front().rank());
  // An empty past need not agree with the present on its other axes.
  const auto is_empty = [](Value part) { return product(part.shape()) == 0; };
  if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);
  return concat(parts, axis);
}

Value convert_split(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), 0);
  const int count = call.output_count();
  Shape sizes = call.list("split", 1);
  if (sizes.empty()) {
    sizes.assign(count, ceil_div(x.size(axis), count));
    sizes.back() = x.size(axis) - sizes.back() * (count - 1);
  }
  if (std::ssize(sizes) != count) fail("it has {} sizes for {} outputs", sizes.size(), count);
  Size start = 0;
  for (int i = 0; i < count; ++i) {
    call.set(i, slice(x, axis, start, sizes[i]));
    start = start + sizes[i];
  }
  if (!call.known().equal(start, x.size(axis)))
    fail("the sizes {} don't add up to {}", to_string(sizes), x.size(axis));
  return {};
}

Value python_slice(KnownValues& known, Value x, int axis, Size start, Size end, int64_t step) {
  if (step == 0) fail("it has a step of 0");
  const auto tame = [](int64_t far) { return std::clamp(far, -kMaxElements, kMaxElements); };
  const Size size = x.size(axis);
  const auto bound = [&](Size at, const Size& low, const Size& high) {
    if (at.is_constant()) at = tame(at.value());
    return known.clamp(known.less(at, 0) ? at + size : at, low, high);
  };
  if (step > 0 ? size == 0 : known.equal(size, 0)) return x;
  step = tame(step);
  start = bound(start, 0, step > 0 ? size : size - 1);
  end = step > 0 ? bound(end, 0, size) : bound(end, -1, size - 1);
  const Size span = step > 0 ? end - start : start - end;
  if (span == 0 || known.less(span, 0)) return slice(x, axis, 0, 0);
  return slice(x, axis, start, ceil_div(span, std::abs(step)), step);
}

Value convert_slice(Call& call) {
  Value x = call[0];
  const Shape starts = call.list("starts", 1);
  const Shape ends = call.list("ends", 2);
  std::vector<int> axes = normalize_axes(call.list("axes", 3), x.rank());
  if (axes.empty()) axes = axis_range(0, starts.size());
  const Ints steps = call.optional(4) ? call.ints(4) : Ints(starts.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size())
    fail("its starts, ends, axes and steps differ in length");
  for (size_t i = 0; i < axes.size(); ++i)
    x = python_slice(call.known(), x, axes[i], starts[i], ends[i], steps[i]);
  return x;
}

Value convert_expand(Call& call) {
  return broadcast_to(call[0], broadcast_shapes(call[0].shape(), call.sizes(1)));
}

Value convert_tile(Call& call) {
  Value x = call[0];
  const Shape repeats = call.sizes(1);
  if (std::ssize(repeats) != x.rank()) fail("it has {} repeats for {}", repeats.size(), x.type());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    const Value one = unsqueeze(x, axis);
    x = reshape(broadcast_to(one, with_size(one.shape(), axis, repeats[axis])),
                with_size(x.shape(), axis, x.size(axis) * repeats[axis]));
  }
  return x;
}

// Padding that repeats elements of x. `at` counts from the first of them.
Value repeated_position(Value at, const Size& size, std::string_view mode) {
  const auto wrap = [&](const Size& period) {
    return elementwise(Op::kMod, {at, full_like(at, period)});
  };
  if (mode == "wrap") return wrap(size);
  if (mode == "edge" || size == 1) return minimum(maximum(at, 0), size - 1);
  const Value there_and_back = wrap(size * 2 - 2);
  return minimum(there_and_back, (size * 2 - 2) - there_and_back);
}

Value convert_pad(Call& call) {
  Value x = call[0];
  const Shape amounts = call.list("pads", 1);
  const std::vector<int> axes =
      call.optional(3) ? normalize_axes(call.sizes(3), x.rank()) : axis_range(0, x.rank());
  if (amounts.size() != 2 * axes.size())
    fail("it has {} pads for {} axes", amounts.size(), axes.size());
  Shape before(x.rank()), after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = amounts[i];
    after[axes[i]] = amounts[axes.size() + i];
  }

  const auto mode = call.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode == "constant") {
    if (!call.optional(2) || product(call[2].shape()) == 0)
      return pad(x, before, after, call.real("value", 0));
    if (const auto value = uniform_value(call[2])) return pad(x, before, after, *value);
    const Value inside = pad(full(call.graph(), {DType::kBool, x.shape()}, 1), before, after);
    return where(inside, pad(x, before, after), reshape(call[2], {}));
  }
  for (const int axis : axes) {
    if (before[axis] == 0 && after[axis] == 0) continue;
    const Value at = iota(call.graph(), {before[axis] + x.size(axis) + after[axis]}, 0);
    // Negative amounts crop first, so what they remove is not repeated.
    const Size cut = max(-before[axis], 0);
    x = slice(x, axis, cut, x.size(axis) - cut - max(-after[axis], 0));
    x = take(x, repeated_position(at - (before[axis] + cut), x.size(axis), mode), axis);
  }
  return x;
}

Value convert_center_crop_pad(Call& call) {
  const Value x = call[0];
  const Shape target = call.sizes(1);
  std::vector<int> axes = normalize_axes(to_shape(call.integers("axes")), x.rank());
  if (axes.empty()) axes = axis_range(0, x.rank());
  if (target.size() != axes.size()) fail("it has {} sizes for {} axes", target.size(), axes.size());
  Shape before(x.rank()), after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size growth = target[i] - x.size(axes[i]);
    before[axes[i]] = growth.value() / 2;
    after[axes[i]] = growth - before[axes[i]];
  }
  return pad(x, before, after);
}

Value convert_depth_to_space(Call& call) {
  const Value x = call.ranked(0, 4, 4);
  const Size block = call.integer("blocksize");
  const Size &n = x.size(0), &h = x.size(2), &w = x.size(3);
  const Size c = floor_div(x.size(1), block * block);
  const Value blocks = call.choice("mode", {"DCR", "CRD"}) == "DCR"
                           ? permute(reshape(x, {n, block, block, c, h, w}), {0, 3, 4, 1, 5, 2})
                           : permute(reshape(x, {n, c, block, block, h, w}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {n, c, h * block, w * block});
}

Value convert_space_to_depth(Call& call) {
  const Value x = call.ranked(0, 4, 4);
  const Size block = call.integer("blocksize");
  const Size &n = x.size(0), &c = x.size(1);
  const Size h = floor_div(x.size(2), block), w = floor_div(x.size(3), block);
  const Value blocks = reshape(x, {n, c, h, block, w, block});
  const bool depth_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  return reshape(
      depth_first ? permute(blocks, {0, 3, 5, 1, 2, 4}) : permute(blocks, {0, 1, 3, 5, 2, 4}),
      {n, c * block * block, h, w});
}

Value convert_trilu(Call& call) {
  const Value x = call.ranked(0, 2);
  const Shape plane = {x.size(-2), x.size(-1)};
  const Value diagonal = iota(call.graph(), plane, 1) - iota(call.graph(), plane, 0);
  const Value k = call.optional(1) ? reshape(call[1], {}) : full_like(diagonal, 0);
  return where(call.flag("upper", true) ? le(k, diagonal) : le(diagonal, k), x, full_like(x, 0));
}

Value convert_identity(Call& call) {
  if (call.items().empty()) fail("its input is missing");
  call.set(0, call.items().front());
  return {};
}

}  // namespace

OpFamily layout_ops() {
  return {"Layout",
          {
              {"CenterCropPad", convert_center_crop_pad},
              {"Concat", convert_concat},
              {"DepthToSpace", convert_depth_to_space},
              {"Expand", convert_expand},
              {"Flatten", convert_flatten},
              {"Identity", convert_identity},
              {"Pad", convert_pad},
              {"Reshape", convert_reshape},
              {"Slice", convert_slice},
              {"SpaceToDepth", convert_space_to_depth},
              {"Split", convert_split},
              {"Squeeze", convert_squeeze},
              {"Tile", convert_tile},
              {"Transpose", convert_transpose},
              {"Trilu", convert_trilu},
              {"Unsqueeze", convert_unsqueeze},
          }};
}

}  // namespace sluice::onnx
