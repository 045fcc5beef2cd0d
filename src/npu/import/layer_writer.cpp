#include "npu/import/layer_writer.h"

#include <algorithm>

#include "graph/shapes.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using graph::axis_range;

const std::vector<int> kChannelsLast{0, 2, 3, 1}, kTokensBeforeHeads{0, 2, 1, 3};

void permute_all(std::vector<Ref>& refs, const std::vector<int>& order) {
  for (Ref& ref : refs) ref.view = ref.view.permuted(order);
}

// "VE_ADD_TILE" is an ADD layer.
std::string op_type_of(Opcode opcode) {
  if (opcode == Opcode::kLayerNorm) return "LAYER_NORM";
  if (opcode == Opcode::kRmsNorm) return "RMS_NORM";
  if (opcode == Opcode::kDepthwise) return "DEPTHWISE_CONV";
  const std::string_view name = cmdq::info(opcode).name;
  return std::string(name.substr(3, name.rfind('_') - 3));
}

cmdq::Window window_over(const View& image, const graph::Window& window) {
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  const auto counted = [&](int64_t padding) { return window.count_padding ? narrow(padding) : 0; };
  return {
      narrow(image.shape[1]),       narrow(image.shape[2]),        narrow(window.kernel[0]),
      narrow(window.kernel[1]),     narrow(window.strides[0]),     narrow(window.strides[1]),
      narrow(window.dilations[0]),  narrow(window.dilations[1]),   narrow(window.pad_before[0]),
      narrow(window.pad_before[1]), counted(window.pad_before[0]), counted(window.pad_before[1]),
      counted(window.pad_after[0]), counted(window.pad_after[1])};
}

// Cuts indices into stretches that are each a box of two axes, greedily.
std::vector<View> strided_pieces(const Ints& indices, size_t most) {
  constexpr int64_t kLongestPeriod = 64;
  std::vector<View> pieces;
  for (int64_t at = 0; at < std::ssize(indices) && pieces.size() <= most;
       at += pieces.back().numel()) {
    const std::span<const int64_t> rest = std::span(indices).subspan(at);
    const auto step = [&](int64_t to) { return to < std::ssize(rest) ? rest[to] - rest[0] : 0; };
    View best{rest[0], {1, 1}, {0, 0}};
    for (int64_t period = 1; period <= std::min(kLongestPeriod, std::ssize(rest)); ++period) {
      View box{rest[0], {std::ssize(rest), period}, {step(period), period > 1 ? step(1) : 0}};
      if (std::ranges::min(box.strides) < 0) continue;
      int64_t matched = 0;
      while (matched < std::ssize(rest) && rest[matched] == box.locate(matched)) ++matched;
      box.shape[0] = matched / period;
      if (box.numel() > best.numel()) best = box;
    }
    pieces.push_back(best);
  }
  return pieces;
}

// The runs of axes of two shapes that hold the same elements.
std::vector<std::pair<Range, Range>> reshape_groups(const Ints& from, const Ints& to) {
  std::vector<std::pair<Range, Range>> groups;
  for (int64_t i = 0, j = 0; i < std::ssize(from) && j < std::ssize(to);) {
    const int64_t first_i = i, first_j = j;
    for (int64_t a = from[i++], b = to[j++]; a != b;) a < b ? a *= from[i++] : b *= to[j++];
    groups.push_back({{first_i, i}, {first_j, j}});
  }
  return groups;
}

std::vector<int> order_with_last(int rank, Range axes) {
  std::vector<int> order = axis_range(0, rank);
  std::rotate(order.begin() + axes.begin, order.begin() + axes.end, order.end());
  return order;
}

}  // namespace

void LayerWriter::begin_node(std::string name, std::string statistic, bool integral) {
  name_ = std::move(name);
  statistic_ = std::move(statistic);
  integral_ = integral;
}

Layer* LayerWriter::producer_of(TensorId tensor) {
  const auto found = producers_.find(tensor);
  return found == producers_.end() ? nullptr : &ir_.layers[found->second];
}

Ref LayerWriter::add(Layer layer, const Ints& stored, const std::vector<int>& order,
                     int column_axes) {
  if (layer.op_type.empty()) layer.op_type = op_type_of(layer.opcode);
  const std::string& stem = name_.empty() ? layer.op_type : name_;
  for (layer.name = stem; !names_.insert(layer.name).second;) {
    layer.name = fmt::format("{}#{}", stem, ++repeats_[stem] + 1);
  }
  const int64_t cols = product(std::span(stored).last(column_axes));
  if (product(stored) > std::numeric_limits<int32_t>::max()) {
    fail<UnsupportedError>("layer '{}' gives {} elements, over 2^31 - 1", layer.name,
                           product(stored));
  }
  layer.output = ir_.add({.name = layer.name,
                          .rows = product(stored) / cols,
                          .cols = cols,
                          .integral = integral_,
                          .statistic = statistic_});
  std::erase_if(layer.inputs, [](const Ref& input) { return !input; });
  layer.statistic = statistic_;
  producers_[layer.output] = ir_.layers.size();
  ir_.layers.push_back(std::move(layer));
  return {ir_.layers.back().output, View::dense(stored).permuted(inverse_permutation(order)),
          statistic_};
}

const Ref& LayerWriter::leader(const std::vector<Ref>& inputs) const {
  return *std::ranges::min_element(inputs, {}, [&](const Ref& input) {
    return std::pair(input.view.repeats(), ir_.tensors[input.tensor].is_constant());
  });
}

// The axes that lie within one row of the leader's tensor.
int LayerWriter::column_axes_like(const Ref& leader, const std::vector<int>& order) const {
  return leader.view.permuted(order).axes_within(ir_.tensors[leader.tensor].cols);
}

Ref LayerWriter::elementwise(Layer layer) {
  const std::vector<int> order = leader(layer.inputs).view.storage_order();
  const int column_axes = layer.column_axes = column_axes_like(leader(layer.inputs), order);
  permute_all(layer.inputs, order);
  const Ints stored = layer.inputs[0].view.shape;
  return add(std::move(layer), stored, order, column_axes);
}

Ref LayerWriter::along_axes(Layer layer, const std::vector<int>& axes, bool keeps_order) {
  std::vector<int> order = layer.inputs[0].view.storage_order();
  const auto in_row = std::ranges::stable_partition(
      order, [&](int axis) { return std::ranges::count(axes, axis) == 0; });
  if (keeps_order) std::ranges::sort(in_row);
  permute_all(layer.inputs, order);
  const int column_axes = layer.column_axes = static_cast<int>(axes.size());
  Ints stored = layer.inputs[0].view.shape;
  if (cmdq::info(layer.opcode).form == cmdq::Form::kReduce) {
    std::fill(stored.end() - column_axes, stored.end(), 1);
  }
  return add(std::move(layer), stored, order, column_axes);
}

Ref LayerWriter::rotary(const Ref& x, const Ref& cos, const Ref& sin) {
  Layer layer{.inputs = {x, cos, sin}, .opcode = Opcode::kRotary, .column_axes = 2};
  permute_all(layer.inputs, kTokensBeforeHeads);
  const Ints stored = layer.inputs[0].view.shape;
  return add(std::move(layer), stored, kTokensBeforeHeads, 2);
}

// If it transposes, its rows end with the axis that was innermost. So a tile of few columns comes
// from one part of the source.
Ref LayerWriter::dense_copy(const Ref& x) {
  const int rank = x.view.rank();
  const int innermost = rank > 0 ? x.view.storage_order().back() : 0;
  return copy_with_last(x, {std::max(0, std::min(innermost + 1, rank - 1)), rank});
}

Ref LayerWriter::copy_with_last(const Ref& x, Range axes) {
  const std::vector<int> order = order_with_last(x.view.rank(), axes);
  const View stored = x.view.permuted(order);
  const int column_axes = static_cast<int>(axes.size());
  return add({.op_type = "COPY",
              .kind = Layer::Kind::kCopy,
              .inputs = {x.with(stored)},
              .column_axes = column_axes},
             stored.shape, order, column_axes);
}

// The axes that lie within a row of the source stay innermost, as a feature map's channels do.
Ref LayerWriter::reshaped_copy(const Ref& x, const Ints& shape) {
  const auto groups = reshape_groups(x.view.shape, shape);
  const auto is_within_row = [&](const std::pair<Range, Range>& group) {
    const View part = x.view.axes(int(group.first.begin), int(group.first.end));
    const int64_t reach = part.locate(part.numel() - 1) - part.offset;
    return reach > 0 && reach < ir_.tensors[x.tensor].cols;
  };
  const auto inner = std::find_if(groups.rbegin(), groups.rend(), is_within_row);
  if (inner != groups.rend() && inner != groups.rbegin()) {
    const Ref copy = copy_with_last(x, inner->first);
    return copy.with(*copy.view.reshaped(shape));
  }
  int64_t first = std::max(0, x.view.rank() - 1);
  while (first > 0 && product(std::span(x.view.shape).subspan(first)) < shape.back()) --first;
  return copy_with_last(x, {first, x.view.rank()}).with(View::dense(shape));
}

Ref LayerWriter::concat(std::vector<Ref> parts, int axis) {
  std::erase_if(parts, [](const Ref& part) { return !part || part.view.numel() == 0; });
  if (parts.size() == 1) return parts[0];
  // The largest part leads, since a single token or channel says nothing about the order.
  const Ref lead = *std::ranges::max_element(parts, {}, [&](const Ref& part) {
    return std::pair(!ir_.tensors[part.tensor].is_constant(), part.view.shape[axis]);
  });
  std::vector<int> order = lead.view.storage_order();
  int before = axis - 1;
  while (before >= 0 && lead.view.shape[before] == 1) --before;
  if (lead.view.shape[axis] == 1 && before >= 0) {  // A new axis: the two may merge afterwards.
    std::erase(order, axis);
    order.insert(std::ranges::find(order, before) + 1, axis);
  }
  permute_all(parts, order);
  const int place = inverse_permutation(order)[axis];
  Ints stored = parts[0].view.shape;
  stored[place] = 0;
  for (const Ref& part : parts) stored[place] += part.view.shape[place];

  const int from_axis_on = lead.view.rank() - place;
  return add({.op_type = "CONCAT",
              .kind = Layer::Kind::kCopy,
              .inputs = std::move(parts),
              .column_axes = from_axis_on},
             stored, order, std::min(from_axis_on, column_axes_like(lead, order)));
}

Ref LayerWriter::take_by_copies(const Ref& x, const Ints& indices, int axis) {
  constexpr size_t kMostPieces = 512;
  const std::vector<View> pieces = strided_pieces(indices, kMostPieces);
  if (pieces.size() > kMostPieces) return {};
  const std::vector<int> order = x.view.storage_order();
  const View source = x.view.permuted(order);
  const int place = inverse_permutation(order)[axis], from_axis_on = source.rank() - place;
  Layer layer{.op_type = "GATHER", .kind = Layer::Kind::kCopy, .column_axes = from_axis_on + 1};
  for (const View& piece : pieces) {
    const int64_t stride = source.strides[place];
    View part = source.at(place, piece.offset);
    part.shape.insert(part.shape.begin() + place, piece.shape.begin(), piece.shape.end());
    part.strides.insert(part.strides.begin() + place,
                        {piece.strides[0] * stride, piece.strides[1] * stride});
    layer.inputs.push_back(x.with(part));
  }
  Ints stored = source.shape;
  stored[place] = std::ssize(indices);
  return add(std::move(layer), stored, order, std::min(from_axis_on, column_axes_like(x, order)));
}

Ref LayerWriter::take(const Ref& x, const Ref& indices, int axis) {
  std::vector<int> rest = x.view.storage_order();
  std::erase(rest, axis);
  std::vector<int> table_order{axis};
  table_order.insert(table_order.end(), rest.begin(), rest.end());

  const int index_rank = indices.view.rank();
  std::vector<int> order = axis_range(axis, axis + index_rank);
  Ints stored = indices.view.shape;
  for (const int other : rest) {
    order.push_back(other < axis ? other : other + index_rank - 1);
    stored.push_back(x.view.shape[other]);
  }
  const IrTensor& table = ir_.tensors[x.tensor];
  const bool embeds = table.is_constant() && !table.integral && x.view.rank() == 2 &&
                      !ir_.tensors[indices.tensor].is_constant() && x.view.shape[1 - axis] > 1;
  return add({.op_type = embeds ? "EMBEDDING_LOOKUP" : "GATHER",
              .kind = Layer::Kind::kGather,
              .inputs = {x.with(x.view.permuted(table_order)), indices}},
             stored, order, static_cast<int>(rest.size()));
}

Ref LayerWriter::matmul(const Ref& a, const Ref& b, const Ref& bias) {
  const int rank = a.view.rank();
  Ints stored = a.view.shape;
  stored.back() = b.view.shape.back();
  const View batches = b.view.axes(0, b.view.rank() - 2);
  const View matrix = b.view.axes(b.view.rank() - 2, b.view.rank());
  const bool one_matrix = batches.numel() == 1 || batches.coalesced().strides == Ints{0};

  Layer layer{.op_type = "MATMUL", .kind = Layer::Kind::kMatMul, .inputs = {a, b, bias}};
  if (one_matrix && ir_.tensors[b.tensor].is_constant()) {
    layer.op_type = "GEMM";
    layer.kind = Layer::Kind::kGemm;
    layer.inputs[1].view = matrix.permuted(std::array{1, 0});
  } else if (b.view.rank() < rank) {
    View& view = layer.inputs[1].view;
    view.shape.insert(view.shape.begin(), stored.begin(), stored.end() - 2);
    view.strides.insert(view.strides.begin(), rank - 2, 0);
  }
  return add(std::move(layer), stored, axis_range(0, rank), 1);
}

Ref LayerWriter::windowed(Opcode opcode, const Ref& x, const Ref& weights, const Ref& bias,
                          const graph::Window& window, const Ints& result) {
  const Ints stored{result[0], result[2], result[3], result[1]};
  Layer layer{.kind = Layer::Kind::kWindow, .inputs = {x, weights, bias}, .opcode = opcode};
  View& image = layer.inputs[0].view;
  image = image.permuted(kChannelsLast);
  layer.window = window_over(image, window);
  layer.out_h = stored[1];
  layer.out_w = stored[2];
  layer.groups = window.groups;
  if (!weights) return add(std::move(layer), stored, kChannelsLast, 1);

  layer.inputs[1].view = weights.view.permuted(kChannelsLast);
  const auto reaches_past_padding = [&](int i) {
    return std::max(window.pad_before[i], window.pad_after[i]) <
           graph::window_span(window, i).value();
  };
  const bool always_sees_input = reaches_past_padding(0) && reaches_past_padding(1);
  const bool depthwise = window.groups > 1 && window.groups == image.shape[3] &&
                         window.groups == stored[3] && always_sees_input;
  if (!depthwise) {
    layer.op_type = "CONV_2D";
    layer.kind = Layer::Kind::kConv;
  }
  if (window.groups == 1 && product(window.kernel) == 1 && always_sees_input) {  // No im2col.
    layer.kind = Layer::Kind::kGemm;
    for (const int axis : {1, 2}) {
      image.shape[axis] = stored[axis];
      image.strides[axis] *= window.strides[axis - 1];
    }
  }
  return add(std::move(layer), stored, kChannelsLast, 1);
}

Ref LayerWriter::host_call(cmdq::HostCall call, std::vector<Ref> inputs) {
  const Ints shape = call.outputs[0].shape;
  const int rank = static_cast<int>(shape.size());
  return add({.op_type = "HOST",
              .kind = Layer::Kind::kHost,
              .inputs = std::move(inputs),
              .host = std::move(call)},
             shape, axis_range(0, rank), std::min(rank, 1));
}

Ref LayerWriter::attention(std::vector<Ref> inputs, float scale, Attention attention) {
  const Ints query = inputs[0].view.shape;
  const Ints stored{query[0], query[2], query[1], inputs[2].view.shape[3]};
  return add({.op_type = "ATTENTION",
              .kind = Layer::Kind::kAttention,
              .inputs = std::move(inputs),
              .alpha = scale,
              .attention = std::move(attention)},
             stored, kTokensBeforeHeads, 2);
}

}  // namespace sluice::npu
