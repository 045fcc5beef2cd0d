// Products and convolutions: fetch both operands, multiply, and accumulate over slices of K.

#include <algorithm>
#include <map>

#include "npu/tiling/patch.h"
#include "npu/tiling/product_tiling.h"
#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

// Gives the operand for some rows of the left matrix, or some columns of the right, and a slice of
// K.
using OperandSource = std::function<Operand(Range outer, Range depth)>;

// One product, in the coordinates of the layer's output.
struct ProductNest {
  std::vector<Range> rows, cols, slices;
  OperandSource left, right;
};

OperandSource remembered(OperandSource source) {
  return [source = std::move(source), known = std::map<std::pair<int64_t, int64_t>, Operand>()](
             Range outer, Range depth) mutable {
    const auto [place, is_new] = known.try_emplace({outer.begin, depth.begin});
    if (is_new) place->second = source(outer, depth);
    return place->second;
  };
}

// Scales or zero points for a tile.
Operand fetch_weight_table(TileBuilder& builder, TensorId table, Range cols, Range depth) {
  if (table == kNoTensor) return {};
  const int64_t size = builder.layer().group_size;
  const Range groups = size ? Range{depth.begin / size, ceil_div(depth.end, size)} : Range{0, 1};
  const View whole = View::dense({builder.tensor(table).rows, builder.tensor(table).cols});
  return builder.fetch_shared(table, whole.sliced(0, groups).sliced(1, cols));
}

// One command: adds a slice of K to a tile's sums, and gives them.
Operand emit_slice(TileBuilder& builder, const ProductNest& nest, Rect rect, Range depth,
                   cmdq::Product te) {
  const Layer& layer = builder.layer();
  const Ints shape{rect.rows.size(), rect.cols.size()};
  te.m = static_cast<int32_t>(shape[0]);
  te.n = static_cast<int32_t>(shape[1]);
  te.k = static_cast<int32_t>(depth.size());
  const bool last = depth.end == nest.slices.back().end;
  // Integer sums are exact, so the tiling changes no bit of the result.
  const bool exact = !format_of(te.ifm).is_float() && !format_of(te.wgt).is_float() &&
                     format_of(te.ifm).bits() + format_of(te.wgt).bits() <= 16 &&
                     nest.slices.back().end <= 1 << 15 && layer.group_size == 0;
  te.zero_points = fetch_weight_table(builder, layer.zero_points, rect.cols, depth);
  if (last || !exact) te.scales = fetch_weight_table(builder, layer.scales, rect.cols, depth);
  if ((last || !exact) && layer.inputs.size() > 3)
    te.row_scales =
        builder.fetch_shared(layer.inputs[3].tensor, layer.inputs[3].view.sliced(0, rect.rows));
  if (layer.group_size < depth.size()) te.group_size = static_cast<int32_t>(layer.group_size);
  te.ofm = te.partial;
  if (last) {
    if (layer.inputs.size() > 2) {
      te.bias =
          builder.fetch_shared(layer.inputs[2].tensor, layer.inputs[2].view.sliced(0, rect.cols));
    }
    te.clamp = layer.clamp;
    te.ofm = builder.allocate_output(shape);
  } else if (!te.partial) {
    te.ofm = builder.allocate({exact ? cmdq::Type::kInt32 : cmdq::Type::kFloat32}, shape);
  }
  builder.emit(Opcode::kGemm, te);
  return te.ofm;
}

// Some row tiles, one after another for each slice of the weights.
void emit_chain(TileBuilder& builder, const ProductNest& nest, std::span<const Range> rows,
                Range cols) {
  std::vector<Operand> sums(rows.size());
  for (const Range depth : nest.slices) {
    Operand weights;
    for (size_t i = 0; i < rows.size(); ++i) {
      const Operand left = nest.left(rows[i], depth);
      if (i == 0) weights = nest.right(cols, depth);
      sums[i] =
          emit_slice(builder, nest, {rows[i], cols}, depth,
                     {.ifm = left, .wgt = weights, .partial = sums[i], .same_weights = i > 0});
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) builder.commit({rows[i], cols}, sums[i]);
}

void emit_product(TileBuilder& builder, ProductNest nest, const ProductTiling& tiling) {
  if (tiling.keeps_left) nest.left = remembered(std::move(nest.left));
  if (tiling.keeps_right) nest.right = remembered(std::move(nest.right));
  const std::vector<Range> chains = split({0, std::ssize(nest.rows)}, tiling.chain);
  for (const Range outer : tiling.rows_outermost ? chains : nest.cols) {
    for (const Range inner : tiling.rows_outermost ? nest.cols : chains) {
      const auto [chain, cols] = tiling.rows_outermost ? Rect{outer, inner} : Rect{inner, outer};
      emit_chain(builder, nest, std::span(nest.rows).subspan(chain.begin, chain.size()), cols);
    }
  }
}

ProductProblem describe_product(const TileBuilder& builder, int64_t m, int64_t n, int64_t k) {
  const TensorId left = builder.layer().inputs[0].tensor, right = builder.layer().inputs[1].tensor;
  return {.m = m,
          .n = n,
          .k = k,
          .left = builder.tensor(left).format,
          .right = builder.tensor(right).format,
          .result = builder.output().format,
          .left_in_dram = builder.in_dram(left),
          .right_in_dram = builder.in_dram(right),
          .group_size = builder.layer().group_size};
}

// A slice holds whole groups of weights, or lies inside one.
Ints depth_steps(const TileBuilder& builder, int64_t k) {
  const int64_t group = builder.layer().group_size;
  if (group == 0) return tile_steps_down_to_one(k, builder.hardware().te.array_k);
  Ints steps = tile_steps(k, group);
  while (steps.back() % 2 == 0) steps.push_back(steps.back() / 2);
  return steps;
}

OperandSource weights_source(TileBuilder& builder) {
  return [&builder, weights = Matrix(builder.layer().inputs[1], 1)](Range cols, Range depth) {
    return transposed(builder.fetch(weights, {cols, depth}, Repeats::kNo));
  };
}

// K runs over kernel rows, kernel columns and channels. A slice is some whole kernel rows, some
// whole taps of one row, or some channels of one tap, so that one im2col makes it.
class KernelSlicer {
 public:
  KernelSlicer(const cmdq::Window& window, int64_t channels)
      : channels_(channels), row_(window.kernel_w * channels), k_(window.kernel_h * row_) {}

  int64_t k() const { return k_; }

  Ints steps(const Ints& within_tap) const {
    Ints all = tile_steps(k_, row_);
    for (const Ints& finer : {tile_steps(row_, channels_), within_tap}) {
      all.insert(all.end(), finer.begin() + 1, finer.end());
    }
    return all;
  }

  std::vector<Range> slices(int64_t step) const {
    std::vector<Range> all;
    for (const Range outer : split({0, k_}, step >= row_        ? k_
                                            : step >= channels_ ? row_
                                                                : channels_)) {
      for (const Range slice : split(outer, step)) all.push_back(slice);
    }
    return all;
  }

  Rect taps(Range slice) const {
    const int64_t last = slice.end - 1;
    return {{slice.begin / row_, last / row_ + 1},
            {slice.begin % row_ / channels_, last % row_ / channels_ + 1}};
  }

  Range channels(Range slice) const {
    return {slice.begin % channels_, (slice.end - 1) % channels_ + 1};
  }

 private:
  int64_t channels_, row_, k_;
};

Operand emit_im2col(TileBuilder& builder, Range pixels, Rect taps, Range channels) {
  const TensorId input = builder.layer().inputs[0].tensor;
  const int64_t depth = taps.numel() * channels.size();
  Operand matrix;
  for (const Range run : rectangular_runs(builder.layer(), pixels)) {
    const Patch patch = fetch_patch(builder, run, taps, channels);
    if (!matrix)
      matrix = builder.allocate(builder.tensor(input).format, {pixels.size(), depth}, input);
    Operand rows = matrix.advanced((run.begin - pixels.begin) * depth);
    if (patch.input) {
      rows.strides = {};
      builder.emit(
          Opcode::kIm2col,
          cmdq::Move{.shape = patch.shape, .in = patch.input, .out = rows, .window = patch.window});
    } else {
      builder.emit(Opcode::kFill, cmdq::Move{.shape = {run.size(), depth}, .out = rows});
    }
  }
  return matrix;
}

}  // namespace

void lower_gemm(TileBuilder& builder) {
  const Matrix input(builder.layer().inputs[0], 1);
  const int64_t m = builder.output().rows, n = builder.output().cols, k = input.cols.numel();
  ProductProblem problem = describe_product(builder, m, n, k);
  problem.row_steps = row_steps(m, 1, builder.hardware());
  problem.depth_steps = depth_steps(builder, k);
  if (const auto tiles = builder.tiles_of(input); !tiles.empty() && tiles[0].cols.size() == k) {
    problem.free_rows = tiles[0].rows.size();
    Ints& steps = problem.row_steps;
    const auto place = std::ranges::lower_bound(steps, problem.free_rows, std::greater());
    if (*place != problem.free_rows) steps.insert(place, problem.free_rows);
  }
  const ProductTiling tiling = choose_tiling(builder, problem);
  const auto left = [&](Range rows, Range depth) {
    return builder.fetch(input, {rows, depth}, Repeats::kNo);
  };
  emit_product(builder,
               {split({0, m}, tiling.rows), split({0, n}, tiling.cols), split({0, k}, tiling.depth),
                left, weights_source(builder)},
               tiling);
}

void lower_conv(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const int64_t channels = layer.inputs[0].view.shape[3] / layer.groups;
  const int64_t n = builder.output().cols / layer.groups;
  const KernelSlicer kernel(layer.window, channels);

  ProductProblem problem = describe_product(builder, builder.output().rows, n, kernel.k());
  // A real array wants tall tiles, or tiles of its own height, wherever the image's rows end.
  const bool follows_image = builder.hardware().te.dataflow == cmdq::Dataflow::kIdeal;
  problem.row_steps = row_steps(follows_image ? layer.out_h * layer.out_w : problem.m, layer.out_w,
                                builder.hardware());
  problem.depth_steps = kernel.steps(depth_steps(builder, channels));
  problem.patch_elements = [&](int64_t pixels, int64_t depth) {
    const Rect taps = kernel.taps({0, depth});
    const int64_t images = ceil_div(pixels, layer.out_h * layer.out_w);
    return images * patch_pixels(layer, pixels, taps.rows.size(), taps.cols.size()) *
           std::min(depth, channels);
  };
  const ProductTiling tiling = choose_tiling(builder, problem);

  const std::vector<Range> rows =
      follows_image ? split_pixels(layer, tiling.rows) : split({0, problem.m}, tiling.rows);
  // If all the weights can stay, every group takes its turn on the same pixels.
  const int64_t all_weights = builder.tensor(layer.inputs[1].tensor).bytes();
  const bool takes_turns = layer.groups > 1 && all_weights <= builder.hardware().spm_bytes() / 4;
  const OperandSource weights =
      takes_turns ? remembered(weights_source(builder)) : weights_source(builder);
  for (const Range some :
       split({0, std::ssize(rows)}, takes_turns ? tiling.chain : std::ssize(rows))) {
    for (int64_t group = 0; group < layer.groups; ++group) {
      const auto left = [&](Range pixels, Range depth) {
        return emit_im2col(builder, pixels, kernel.taps(depth),
                           kernel.channels(depth).shifted(group * channels));
      };
      emit_product(builder,
                   {{rows.begin() + some.begin, rows.begin() + some.end},
                    split(Range{0, n}.shifted(group * n), tiling.cols),
                    kernel.slices(tiling.depth),
                    left,
                    std::ref(weights)},
                   tiling);
    }
  }
}

void lower_matmul(TileBuilder& builder) {
  const Ref &a = builder.layer().inputs[0], &b = builder.layer().inputs[1];
  const int rank = b.view.rank();
  const int64_t m = a.view.shape[rank - 2], k = b.view.shape[rank - 2], n = b.view.shape[rank - 1];
  ProductProblem problem = describe_product(builder, m, n, k);
  problem.row_steps = row_steps(m, 1, builder.hardware());
  problem.depth_steps = depth_steps(builder, k);
  const ProductTiling tiling = choose_tiling(builder, problem);

  const Matrix all_left(a, 1);
  const View batches = b.view.axes(0, rank - 2);
  for (int64_t batch = 0; batch < batches.numel(); ++batch) {
    View matrix = b.view.axes(rank - 2, rank);
    matrix.offset = batches.locate(batch);
    const auto left = [&](Range rows, Range depth) {
      return builder.fetch(all_left, {rows, depth}, Repeats::kNo);
    };
    const auto right = [&](Range cols, Range depth) {  // A TE reads it either way round.
      const View box = matrix.sliced(0, depth).sliced(1, cols);
      if (box.strides[0] != 1) return builder.fetch(b.tensor, box, Repeats::kNo);
      return transposed(builder.fetch(b.tensor, box.permuted(std::array{1, 0}), Repeats::kNo));
    };
    emit_product(builder,
                 {split(Range{0, m}.shifted(batch * m), tiling.rows), split({0, n}, tiling.cols),
                  split({0, k}, tiling.depth), left, right},
                 tiling);
  }
}

}  // namespace sluice::npu
