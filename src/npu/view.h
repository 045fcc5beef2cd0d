#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

// Index arithmetic. Reshapes, transposes, slices and broadcasts only change a view; no data moves
// until a command needs its operand in some other order.
namespace sluice::npu {

using Ints = std::vector<int64_t>;

int64_t product(std::span<const int64_t> sizes);

struct Range {
  int64_t begin = 0, end = 0;
  int64_t size() const { return end - begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
};

// Pieces of `step`, the last one perhaps shorter.
std::vector<Range> split(Range whole, int64_t step);

// Element (i, j, ...) is element `offset + i * strides[0] + j * strides[1]...` of some array.
struct View {
  int64_t offset = 0;
  Ints shape, strides;

  static View dense(Ints shape);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const { return product(shape); }
  bool is_dense() const;  // Row-major, without gaps.
  bool repeats() const;   // Some axis is broadcast.
  // How many elements it wanders among, where it does not simply ascend or repeat. Else 0.
  int64_t disorder() const;
  // Where the element at this row-major position lies.
  int64_t locate(int64_t position) const;

  View permuted(std::span<const int> axes) const;
  View sliced(int axis, Range range) const;
  View at(int axis, int64_t index) const;  // Without that axis.
  View axes(int begin, int end) const;     // Only those axes.
  // The same elements in the same order, on as few axes as possible, and at least one.
  View coalesced() const;
  // Nothing if no strides can express it.
  std::optional<View> reshaped(const Ints& new_shape) const;

  // Its axes from the widest stride to the narrowest: the order in which it lies in memory.
  std::vector<int> storage_order() const;
  // How many of its last axes, and at least one, stay within a row of this many elements.
  int axes_within(int64_t row) const;
  // Boxes that hold, one after another, the elements at these row-major positions.
  std::vector<View> boxes(Range positions) const;

  auto operator<=>(const View&) const = default;
};

// Adds leading axes if need be, and repeats along those of size 1.
View broadcast_view(View view, const Ints& shape);

std::vector<int> inverse_permutation(std::span<const int> axes);

}  // namespace sluice::npu
