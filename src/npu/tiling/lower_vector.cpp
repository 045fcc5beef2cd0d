// Element-wise layers, norms, softmax and rotary embedding.

#include <algorithm>

#include "npu/tiling/templates.h"
#include "npu/tiling/vector_tiling.h"

namespace sluice::npu {
namespace {

using cmdq::Form;
using cmdq::Opcode;
using cmdq::Operand;

// Follows the tiles of an input where it can, so that they are read in place as soon as they exist.
std::vector<Rect> vector_tiles(const TileBuilder& builder, const std::vector<Matrix>& inputs,
                               bool whole_rows) {
  const Rect all{{0, inputs[0].rows.numel()}, {0, inputs[0].cols.numel()}};
  std::vector<Rect> followed{all};
  TensorId newest = kNoTensor;
  for (const Matrix& input : inputs) {
    if (input.tensor < newest) continue;
    std::vector<Rect> tiles = builder.tiles_of(input);
    if (tiles.empty() || (whole_rows && tiles[0].cols.size() < all.cols.size())) continue;
    followed = std::move(tiles);
    newest = input.tensor;
  }
  const int64_t elements = elements_per_tile(builder, all.numel());
  const int64_t widest =
      whole_rows ? all.cols.size() : elements_that_fit(builder, builder.buffer_limit());
  std::vector<Rect> tiles;
  for (const Rect rect : followed) cut_rect(rect, elements, widest, tiles);
  return tiles;
}

// Inputs are [B, T, H, D], and the command's vector is one head of one token.
void lower_rotary(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Ints& shape = layer.inputs[0].view.shape;
  const int64_t elements = elements_per_tile(builder, product(shape));
  const int64_t token_step = even_step(shape[1], elements / shape[3]);
  for (const Range heads :
       split({0, shape[2]}, even_step(shape[2], elements / shape[3] / token_step))) {
    for (int64_t batch = 0; batch < shape[0]; ++batch) {
      for (const Range tokens : split({0, shape[1]}, token_step)) {
        const auto box = [&](int i) {
          return layer.inputs[i].view.at(0, batch).sliced(0, tokens).sliced(1, heads);
        };
        const cmdq::Vector ve{.shape = cmdq::Dims(box(0).shape),
                              .in = builder.fetch(layer.inputs[0].tensor, box(0)),
                              .in2 = builder.fetch_shared(layer.inputs[1].tensor, box(1)),
                              .in3 = builder.fetch_shared(layer.inputs[2].tensor, box(2)),
                              .out = builder.allocate_output(box(0).shape),
                              .clamp = layer.clamp};
        builder.emit(Opcode::kRotary, ve);
        builder.commit(
            {tokens.shifted(batch * shape[1]), {heads.begin * shape[3], heads.end * shape[3]}},
            ve.out);
      }
    }
  }
}

}  // namespace

void lower_vector(TileBuilder& builder) {
  const Layer& layer = builder.layer();
  const Form form = cmdq::info(layer.opcode).form;
  if (form == Form::kRotary) return lower_rotary(builder);
  if (form == Form::kReduce) return lower_reduction(builder);
  std::vector<Matrix> inputs;
  inputs.reserve(layer.inputs.size());
  for (const Ref& input : layer.inputs) inputs.emplace_back(input, layer.column_axes);
  const bool whole_rows = form == Form::kNorm || form == Form::kSoftmax;
  if (whole_rows && inputs[0].cols.numel() > elements_that_fit(builder, builder.buffer_limit()))
    return lower_long_rows(builder);

  for (const Rect rect : vector_tiles(builder, inputs, whole_rows)) {
    cmdq::Vector ve{.shape = {rect.rows.size(), rect.cols.size()},
                    .alpha = layer.alpha,
                    .beta = layer.beta,
                    .clamp = layer.clamp};
    const std::array operands{&ve.in, &ve.in2, &ve.in3};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool same_in_every_row = inputs[i].rows.strides == Ints{0};
      *operands[i] = same_in_every_row ? builder.fetch_shared(inputs[i], rect)
                                       : builder.fetch(inputs[i], rect);
      if (form == Form::kNorm && i > 0) operands[i]->strides = {operands[i]->strides[1]};
    }
    if (form == Form::kNorm) ve.eps = layer.eps;
    ve.out = builder.allocate_output({rect.rows.size(), rect.cols.size()});
    builder.emit(layer.opcode, ve);
    builder.commit(rect, ve.out);
  }
}

}  // namespace sluice::npu
