#include "runtime/library_layouts.h"

#include <algorithm>

namespace sluice::runtime {
namespace {

// The stride of an axis of one element means nothing.
MatmulLayout::Matrix matrix_layout(int64_t rows, int64_t columns, int64_t row_stride,
                                   int64_t column_stride) {
  if (rows == 1) row_stride = columns * column_stride;
  if (columns == 1 || column_stride == 1) return {true, std::max(row_stride, columns)};
  return {false, column_stride};
}

}  // namespace

MatmulLayout::MatmulLayout(const Call& call) {
  const TensorSpec& left = call.operands[0];
  const TensorSpec& right = call.operands[1];
  m = left.sizes.end()[-2];
  k = left.sizes.back();
  n = right.sizes.back();
  int64_t row_stride = left.strides.end()[-2];

  int64_t result_stride = m * n;
  for (int axis = std::ssize(left.sizes) - 3; axis >= 0; result_stride *= left.sizes[axis--]) {
    const int64_t size = left.sizes[axis];
    const Offsets strides = {left.strides[axis], right.sizes.size() > 2 ? right.strides[axis] : 0,
                             result_stride};
    if (size == 1) continue;
    const bool adds_rows = batch.empty() && strides.b == 0 && strides.a >= k &&
                           (k == 1 || left.strides.back() == 1) &&
                           (m == 1 || strides.a == m * row_stride);
    if (adds_rows) {
      row_stride = strides.a / m;
      m *= size;
    } else if (!batch.empty() && strides.a == batch.back().strides.a * batch.back().size &&
               strides.b == batch.back().strides.b * batch.back().size) {
      batch.back().size *= size;
    } else {
      batch.push_back({size, strides});
    }
  }
  a = matrix_layout(m, k, row_stride, left.strides.back());
  b = matrix_layout(k, n, right.strides.end()[-2], right.strides.back());
}

std::vector<MatmulLayout::Offsets> MatmulLayout::starts() const {
  std::vector<Offsets> all = {{}};
  for (const auto& [size, strides] : batch) {
    const size_t inner = all.size();
    for (size_t i = 0; i < inner * (size - 1); ++i)
      all.push_back({all[i].a + strides.a, all[i].b + strides.b, all[i].result + strides.result});
  }
  return all;
}

bool lies_as(const TensorSpec& spec, const Ints& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (spec.sizes[axis] > 1 && spec.strides[axis] != strides[axis]) return false;
  }
  return true;
}

bool is_channels_last(const Call& call) {
  const TensorSpec& x = call.operands[0];
  const TensorSpec& result = call.results[0];
  return lies_as(x, channels_last_strides(x.sizes)) &&
         lies_as(result, channels_last_strides(result.sizes));
}

Ints channels_last_strides(const Ints& sizes) {
  Ints strides(sizes.size(), 1);
  int64_t stride = sizes[1];
  for (size_t axis = sizes.size() - 1; axis > 1; stride *= sizes[axis--]) strides[axis] = stride;
  strides[0] = stride;
  return strides;
}

bool has_bias(const Call& call) { return call.operands.size() - call.epilogue.has_residual > 2; }

bool has_empty_operand(const graph::Node& node) {
  return std::ranges::any_of(node.operands, [](graph::Value x) { return product(x.shape()) == 0; });
}

}  // namespace sluice::runtime
