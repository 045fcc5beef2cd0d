#include "npu/view.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "support/rounding.h"

namespace sluice::npu {
namespace {

void collect_boxes(const View& view, Range positions, std::vector<View>& boxes) {
  const int64_t inner = product(std::span(view.shape).subspan(1));
  const auto descend = [&](Range part) {
    const int64_t index = part.begin / inner;
    if (part.size() > 0) collect_boxes(view.at(0, index), part.shifted(-index * inner), boxes);
  };
  const Range whole{ceil_div(positions.begin, inner), positions.end / inner};
  if (whole.size() < 0) return descend(positions);
  descend({positions.begin, whole.begin * inner});
  if (whole.size() > 0) boxes.push_back(view.sliced(0, whole).coalesced());
  descend({whole.end * inner, positions.end});
}

}  // namespace

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

std::vector<Range> split(Range whole, int64_t step) {
  std::vector<Range> pieces;
  for (int64_t begin = whole.begin; begin < whole.end; begin += step) {
    pieces.push_back({begin, std::min(begin + step, whole.end)});
  }
  return pieces;
}

View View::dense(Ints shape) {
  Ints strides(shape.size(), 1);
  for (int axis = static_cast<int>(shape.size()) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return {0, std::move(shape), std::move(strides)};
}

bool View::is_dense() const { return coalesced().strides == Ints{1}; }

bool View::repeats() const {
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] == 0) return true;
  }
  return false;
}

int64_t View::disorder() const {
  int64_t widest = 0, reach = 1, wandered = 0;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    reach += (shape[axis] - 1) * strides[axis];
    if (strides[axis] < widest) wandered = reach;
    widest = std::max(widest, strides[axis]);
  }
  return wandered;
}

int64_t View::locate(int64_t position) const {
  int64_t place = offset;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    place += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return place;
}

View View::permuted(std::span<const int> axes) const {
  View view{offset, {}, {}};
  for (const int axis : axes) {
    view.shape.push_back(shape[axis]);
    view.strides.push_back(strides[axis]);
  }
  return view;
}

View View::sliced(int axis, Range range) const {
  View view = *this;
  view.offset += range.begin * strides[axis];
  view.shape[axis] = range.size();
  return view;
}

View View::at(int axis, int64_t index) const {
  View view = sliced(axis, {index, index + 1});
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

View View::axes(int begin, int end) const {
  return {offset,
          {shape.begin() + begin, shape.begin() + end},
          {strides.begin() + begin, strides.begin() + end}};
}

View View::coalesced() const {
  View view{offset, {}, {}};
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 1) continue;
    if (view.rank() > 0 && view.strides.back() == strides[axis] * shape[axis]) {
      view.shape.back() *= shape[axis];
      view.strides.back() = strides[axis];
    } else {
      view.shape.push_back(shape[axis]);
      view.strides.push_back(strides[axis]);
    }
  }
  return view.rank() > 0 ? view : View{offset, {1}, {1}};
}

std::optional<View> View::reshaped(const Ints& new_shape) const {
  View view = dense(new_shape);
  view.offset = offset;
  if (numel() == 0) return view;
  View left = coalesced();
  int from = left.rank() - 1;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    if (left.shape[from] == 1 && from > 0) --from;
    if (left.shape[from] % new_shape[axis] != 0) return std::nullopt;
    view.strides[axis] = left.strides[from];
    left.shape[from] /= new_shape[axis];
    left.strides[from] *= new_shape[axis];
  }
  return view;
}

std::vector<int> View::storage_order() const {
  std::vector<int> order(rank());
  std::iota(order.begin(), order.end(), 0);
  if (repeats()) return order;
  // The stride of an axis of size 1 means nothing, so those go first.
  const auto weight = [&](int axis) { return shape[axis] == 1 ? INT64_MAX : strides[axis]; };
  std::ranges::stable_sort(order, std::greater(), weight);
  return order;
}

int View::axes_within(int64_t row) const {
  int count = std::min(1, rank());
  for (int axis = rank() - 2; axis >= 0 && !repeats(); --axis, ++count) {
    if (shape[axis] == 1 || strides[axis] >= row) break;
  }
  return count;
}

std::vector<View> View::boxes(Range positions) const {
  std::vector<View> result;
  collect_boxes(coalesced(), positions, result);
  return result;
}

View broadcast_view(View view, const Ints& shape) {
  view.shape.insert(view.shape.begin(), shape.size() - view.shape.size(), 1);
  view.strides.insert(view.strides.begin(), shape.size() - view.strides.size(), 0);
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] != shape[axis]) view.strides[axis] = 0;
  }
  view.shape = shape;
  return view;
}

std::vector<int> inverse_permutation(std::span<const int> axes) {
  std::vector<int> inverse(axes.size());
  for (size_t i = 0; i < axes.size(); ++i) inverse[axes[i]] = static_cast<int>(i);
  return inverse;
}

}  // namespace sluice::npu
