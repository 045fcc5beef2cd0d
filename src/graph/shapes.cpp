#include "graph/shapes.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace sluice::graph {
namespace {

void check_window(Op op, const Shape& x, const Window& window) {
  if (x.size() < 3) fail("{}: wants [batch, channels, spatial...], not {}", op, to_string(x));
  for (const Ints* list : {&window.kernel, &window.strides, &window.dilations, &window.pad_before,
                           &window.pad_after}) {
    if (list->size() != x.size() - 2) {
      fail("{}: a window of {} axes doesn't fit {}", op, list->size(), to_string(x));
    }
  }
  for (const Ints* list : {&window.kernel, &window.strides, &window.dilations}) {
    if (std::ranges::min(*list) < 1) fail("{}: kernel, strides and dilations must be positive", op);
  }
  if (op != Op::kConvTranspose &&
      std::min(std::ranges::min(window.pad_before), std::ranges::min(window.pad_after)) < 0) {
    fail("{}: padding can't be negative", op);
  }
}

}  // namespace

Size window_span(const Window& window, size_t i) {
  return Size(window.kernel[i] - 1) * window.dilations[i] + 1;
}

Shape windowed_shape(Op op, const Shape& x, const Size& channels, const Window& window) {
  check_window(op, x, window);
  Shape shape = {x[0], channels};
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    const Size& size = x[i + 2];
    const Size padding = Size(window.pad_before[i]) + window.pad_after[i];
    const Size slack = size + padding - window_span(window, i);
    const int64_t stride = window.strides[i];
    if (op == Op::kConvTranspose) {
      shape.push_back((size - 1) * stride + window_span(window, i) - padding);
    } else if (window.ceil_mode) {
      // No window starts in the padding after the input.
      shape.push_back(
          min(ceil_div(slack, stride) + 1, ceil_div(size + window.pad_before[i], stride)));
    } else {
      shape.push_back(floor_div(slack, stride) + 1);
    }
  }
  return shape;
}

Shape with_size(Shape shape, int axis, Size size) {
  shape.at(axis) = std::move(size);
  return shape;
}

Shape reduced_shape(Shape shape, const std::vector<int>& axes) {
  for (const int axis : axes) shape.at(axis) = 1;
  return shape;
}

Shape taken_shape(Shape x, const Shape& indices, int axis) {
  x.insert(x.erase(x.begin() + axis), indices.begin(), indices.end());
  return x;
}

std::vector<int> axis_range(int first, int last) {
  std::vector<int> axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace sluice::graph
