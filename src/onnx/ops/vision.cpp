// Ops that sample images at computed places, or put patches back.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Value counting(Graph& graph, const Size& count, DType dtype) {
  return cast(iota(graph, {count}, 0), dtype);
}

Value convert_affine_grid(Call& call) {
  const Value theta = widen(call.ranked(0, 3, 3));
  const Shape size = call.sizes(1);
  const int rank = std::ssize(size) - 2;
  if (rank < 2 || rank > 3 || theta.size(1) != rank || theta.size(2) != rank + 1)
    fail("{} doesn't fit the size {}", theta.type(), to_string(size));
  const Shape grid = joined(joined({theta.size(0)}, sub_shape(size, 2, rank + 2)), {rank});
  const auto column = [&](int i) {
    return reshape(pick(theta, 2, i), joined(joined({theta.size(0)}, Shape(rank, 1)), {rank}));
  };
  Value y = column(rank);
  for (int axis = 1; axis <= rank; ++axis) {  // A point lists the last axis first.
    const Value i = counting(call.graph(), grid[axis], theta.dtype());
    const Value at = call.flag("align_corners") ? i * 2 / max(grid[axis] - 1, 1) - 1
                                                : (i * 2 + 1) / grid[axis] - 1;
    y = y + column(rank - axis) * broadcast_along(at, grid, axis);
  }
  return cast(y, call[0].dtype());
}

// The two neighbours of each coordinate, as positions in range and their weights.
using Neighbours = std::array<std::pair<Value, Value>, 2>;

Value nearest_inside(Value at, const Size& size) {
  return minimum(maximum(as_index(at), 0), size - 1);
}

// Joins the four weighted samples. `fetch` reads at a row and a column.
Value bilinear(const Neighbours& rows, const Neighbours& columns, Op join,
               const std::function<Value(Value, Value)>& fetch) {
  Value total;
  for (const auto& [row, row_weight] : rows) {
    for (const auto& [column, column_weight] : columns) {
      const Value term = fetch(row, column) * (row_weight * column_weight);
      total = total ? elementwise(join, {total, term}) : term;
    }
  }
  return total;
}

// Samples lie as [region, channel, row, column, row's sample, column's sample].
Value convert_roi_align(Call& call) {
  const Value x = widen(call.ranked(0, 4, 4));
  const bool is_shifted =
      call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                        {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Value corners =
      widen(call.ranked(1, 2, 2)) * call.real("spatial_scale", 1) - 0.5 * is_shifted;
  const auto by_region = [&](Value vector) {
    return reshape(vector, {corners.size(0), 1, 1, 1, 1, 1});
  };
  const int64_t ratio = call.integer("sampling_ratio", 0);

  Shape shape = {
      corners.size(0), x.size(1), call.integer("output_height", 1), call.integer("output_width", 1),
      ratio,           ratio};
  std::array<Neighbours, 2> neighbours;
  Value counted, samples;
  for (const int i : {0, 1}) {
    const Value start = by_region(pick(corners, 1, 1 - i));
    const Value extent = by_region(pick(corners, 1, 3 - i)) - start;
    const Value bin = (is_shifted ? extent : maximum(extent, 1)) / shape[2 + i];
    const Value count = ratio > 0 ? full_like(bin, ratio) : map(Op::kCeil, bin);
    if (ratio <= 0) {
      const Value most = reduce(Reducer::kMax, count, axis_range(0, 6), false);
      shape[4 + i] = call.known().sizes(as_index(maximum(most, 1))).front();
    }
    const auto along = [&](int axis) {
      return reshape(counting(call.graph(), shape[axis], x.dtype()),
                     with_size(Shape(6, 1), axis, shape[axis]));
    };
    const Size& size = x.size(2 + i);
    const Value wanted =
        start + along(2 + i) * bin + (along(4 + i) + 0.5) * bin / maximum(count, 1);
    const Value at = minimum(maximum(wanted, 0), size - 1);
    const Value below = map(Op::kFloor, at);
    const Value inside = cast(le(-1, wanted) & le(wanted, size), x.dtype());
    neighbours[i] = {{{nearest_inside(below, size), (1 - (at - below)) * inside},
                      {nearest_inside(below + 1, size), (at - below) * inside}}};
    counted = i == 0 ? lt(along(4), count) : counted & lt(along(5), count);
    samples = i == 0 ? count : samples * count;
  }

  const bool averages = call.choice("mode", {"avg", "max"}) == "avg";
  constexpr int kIndexed = Indexing::kIndexed;
  const Value values = bilinear(neighbours[0], neighbours[1], averages ? Op::kAdd : Op::kMaximum,
                                [&](Value row, Value column) {
                                  return gather(x, {by_region(call[2]), row, column},
                                                {kIndexed, 1, kIndexed, kIndexed}, shape);
                                });
  const Value kept = where(counted, values, full_like(values, averages ? 0 : -kInfinity));
  const Value pooled = reduce(averages ? Reducer::kSum : Reducer::kMax, kept, {4, 5});
  const Value y =
      averages ? pooled / maximum(samples, 1) : where(lt(0, samples), pooled, full_like(pooled, 0));
  return cast(squeeze(y, {4, 5}), call[0].dtype());
}

// Samples lie as [image, offset group, channel, kernel row, kernel column, row, column].
Value convert_deform_conv(Call& call) {
  const Value x = call.ranked(0, 4, 4), weight = call.ranked(1, 4, 4);
  const Window window = convolution_window(call, x, weight);
  const Shape result = conv(x, weight, {}, window).shape();
  const Size offset_groups = call.integer("offset_group", 1);
  const Shape shape = {x.size(0),      offset_groups,  floor_div(x.size(1), offset_groups),
                       weight.size(2), weight.size(3), result[2],
                       result[3]};
  const Shape shared = with_size(shape, 2, 1);
  const Value offsets = reshape(call[2], taken_shape(shared, {weight.size(3), 2}, 4));

  std::array<Neighbours, 2> neighbours;
  for (const int i : {0, 1}) {
    const Value grid = iota(call.graph(), shared, 3 + i) * window.dilations[i] +
                       iota(call.graph(), shared, 5 + i) * window.strides[i] - window.pad_before[i];
    const Value at = cast(grid, widen(x).dtype()) + widen(pick(offsets, 5, i));
    const Value below = map(Op::kFloor, at);
    const auto neighbour = [&](Value position, Value share) {
      const Value inside = le(0, position) & lt(position, x.size(2 + i));
      return std::pair(nearest_inside(position, x.size(2 + i)),
                       where(inside, share, full_like(share, 0)));
    };
    neighbours[i] = {neighbour(below, 1 - (at - below)), neighbour(below + 1, at - below)};
  }
  const Value grouped = reshape(widen(x), taken_shape(x.shape(), {shape[1], shape[2]}, 1));
  Value samples = bilinear(neighbours[0], neighbours[1], Op::kAdd, [&](Value row, Value column) {
    return gather(grouped, {row, column}, {0, 1, 2, Indexing::kIndexed, Indexing::kIndexed}, shape);
  });
  if (call.optional(4)) samples = samples * reshape(widen(call[4]), shared);

  const Size depth = product(sub_shape(weight.shape(), 1, 4));
  const Value columns =
      reshape(cast(samples, x.dtype()), {x.size(0), window.groups, depth, result[2] * result[3]});
  const Value rows = reshape(weight, {window.groups, floor_div(result[1], window.groups), depth});
  const Value y = reshape(matmul(rows, columns), result);
  return call.optional(3) ? y + per_channel(call[3], 4) : y;
}

// Adds each element of a patch to its place in the padded image, and crops that.
Value convert_col2im(Call& call) {
  const Value x = call.ranked(0, 3, 3);
  const Shape image = call.sizes(1), block = call.sizes(2);
  const int rank = std::ssize(image);
  if (std::ssize(block) != rank || rank > kMaxRank / 2 - 1) fail("its blocks don't fit its image");
  const Ints pads = call.integers("pads", 2 * image.size(), 0);
  const Ints strides = call.integers("strides", rank, 1);
  const Ints dilations = call.integers("dilations", rank, 1);

  Shape patches = joined({x.size(0), floor_div(x.size(1), product(block))}, block);
  Shape padded = sub_shape(patches, 0, 2);
  for (int i = 0; i < rank; ++i) {
    padded.push_back(image[i] + pads[i] + pads[rank + i]);
    patches.push_back(floor_div(padded.back() - (block[i] - 1) * dilations[i] - 1, strides[i]) + 1);
  }
  std::vector<Value> places;
  std::vector<int> follows = {0, 1};
  for (int i = 0; i < rank; ++i) {
    places.push_back(iota(call.graph(), patches, 2 + i) * dilations[i] +
                     iota(call.graph(), patches, 2 + rank + i) * strides[i]);
    follows.push_back(Indexing::kIndexed);
  }
  Value y = scatter(full(call.graph(), {x.dtype(), padded}, 0), reshape(x, patches), places,
                    {follows, Reducer::kSum});
  for (int i = 0; i < rank; ++i) y = slice(y, 2 + i, pads[i], image[i]);
  return y;
}

}  // namespace

OpFamily vision_ops() {
  return {"Regions and patches",
          {
              {"AffineGrid", convert_affine_grid},
              {"Col2Im", convert_col2im},
              {"DeformConv", convert_deform_conv, "Two spatial axes."},
              {"RoiAlign", convert_roi_align},
          }};
}

}  // namespace sluice::onnx
