#include <algorithm>
#include <cstring>

#include "graph/eval/kernels.h"
#include "support/error.h"

namespace sluice::graph::eval {
namespace {

struct CopyAxis {
  int64_t size, from_stride, to_stride;
};

template <class Word>
void copy_nest(std::span<const CopyAxis> axes, const Word* from, Word* to) {
  const auto [size, from_stride, to_stride] = axes.front();
  if (axes.size() > 1) {
    for (int64_t i = 0; i < size; ++i) {
      copy_nest(axes.subspan(1), from + i * from_stride, to + i * to_stride);
    }
  } else if (from_stride == 1 && to_stride == 1) {
    std::copy_n(from, size, to);
  } else {
    for (int64_t i = 0; i < size; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

int64_t wrapped_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is out of range for size {}", index, size);
  return index < 0 ? index + size : index;
}

// For each position of `shape`, the offset of the element of x that it maps to.
Ints indexed_offsets(const Tensor& x, std::span<const Tensor> indices, const Indexing& indexing,
                     const Ints& shape) {
  Ints offsets(checked_numel(shape));
  const Ints strides = row_major_strides(x.shape()), position_strides = row_major_strides(shape);
  auto next = indices.begin();
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int followed = indexing.follows[axis];
    const int64_t* given =
        followed == Indexing::kIndexed ? next++->values<int64_t>().data() : nullptr;
    for (int64_t p = 0; p < std::ssize(offsets); ++p) {
      const int64_t index = given ? given[p] : p / position_strides[followed] % shape[followed];
      offsets[p] += wrapped_index(index, x.shape()[axis]) * strides[axis];
    }
  }
  return offsets;
}

}  // namespace

Ints row_major_strides(const Ints& shape) { return evaluate(contiguous_strides(to_shape(shape))); }

void copy_strided(const Ints& shape, const Tensor& from, const Strided& source, Tensor& to,
                  const Strided& target) {
  if (checked_numel(shape) == 0) return;
  std::vector<CopyAxis> axes = {{1, 0, 0}};
  int64_t lowest = source.offset, highest = source.offset;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const CopyAxis axis{shape[i], source.strides[i], target.strides[i]};
    (axis.from_stride < 0 ? lowest : highest) += (axis.size - 1) * axis.from_stride;
    CopyAxis& outer = axes.back();
    if (outer.from_stride == axis.size * axis.from_stride &&
        outer.to_stride == axis.size * axis.to_stride) {
      outer = {outer.size * axis.size, axis.from_stride, axis.to_stride};
    } else {
      axes.push_back(axis);
    }
  }
  if (lowest < 0 || highest >= from.numel()) fail("a view reaches outside its tensor");
  visit_dtype(from.dtype(), [&]<class T>(T) {
    copy_nest(axes, from.values<T>().data() + source.offset, to.values<T>().data() + target.offset);
  });
}

Tensor strided(const Tensor& x, const Ints& shape, const Strided& view) {
  Tensor result(x.dtype(), shape);
  copy_strided(shape, x, view, result, {0, row_major_strides(shape)});
  return result;
}

Tensor permuted(const Tensor& x, const std::vector<int>& axes) {
  if (std::ranges::is_sorted(axes)) return x;
  const Ints strides = row_major_strides(x.shape());
  Ints shape;
  Strided view;
  for (const int axis : axes) {
    shape.push_back(x.shape()[axis]);
    view.strides.push_back(strides[axis]);
  }
  return strided(x, shape, view);
}

Tensor concatenated(std::span<const Tensor> parts, int axis, const Ints& shape) {
  Tensor result(parts[0].dtype(), shape);
  Strided target{0, row_major_strides(shape)};
  for (const Tensor& part : parts) {
    copy_strided(part.shape(), part, {0, row_major_strides(part.shape())}, result, target);
    target.offset += part.shape()[axis] * target.strides[axis];
  }
  return result;
}

Tensor padded(const Tensor& x, const Ints& before, Tensor background) {
  Strided source{0, row_major_strides(x.shape())}, target{0, row_major_strides(background.shape())};
  Ints overlap;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t first = std::max<int64_t>(before[axis], 0);
    const int64_t end = std::min(before[axis] + x.shape()[axis], background.shape()[axis]);
    if (end <= first) return background;
    overlap.push_back(end - first);
    source.offset += (first - before[axis]) * source.strides[axis];
    target.offset += first * target.strides[axis];
  }
  copy_strided(overlap, x, source, background, target);
  return background;
}

Tensor gathered(const Tensor& x, std::span<const Tensor> indices, const Indexing& indexing,
                const Ints& shape) {
  Tensor result(x.dtype(), shape);
  const size_t width = size_of(x.dtype());
  std::byte* out = result.data();
  for (const int64_t offset : indexed_offsets(x, indices, indexing, shape)) {
    out = std::copy_n(x.data() + offset * width, width, out);
  }
  return result;
}

Tensor taken(const Tensor& x, const Tensor& indices, int axis, const Ints& shape) {
  Tensor result(x.dtype(), shape);
  if (result.numel() == 0) return result;
  const int64_t size = x.shape()[axis];
  const size_t row = row_major_strides(x.shape())[axis] * size_of(x.dtype());
  std::byte* out = result.data();
  for (int64_t outer = 0; outer < checked_numel(std::span(x.shape()).first(axis)); ++outer) {
    for (const int64_t index : indices.values<int64_t>()) {
      out = std::copy_n(x.data() + (outer * size + wrapped_index(index, size)) * row, row, out);
    }
  }
  return result;
}

Tensor scattered(const Tensor& x, const Tensor& updates, std::span<const Tensor> indices,
                 const Indexing& indexing) {
  const Ints offsets = indexed_offsets(x, indices, indexing, updates.shape());
  if (indexing.combine) return combined(x, updates, offsets, *indexing.combine);
  Tensor result = x.clone();
  const size_t width = size_of(x.dtype());
  for (size_t i = 0; i < offsets.size(); ++i) {
    std::memcpy(result.data() + offsets[i] * width, updates.data() + i * width, width);
  }
  return result;
}

}  // namespace sluice::graph::eval
