#include "graph/builder.h"
#include "graph/transform.h"
#include "support/rounding.h"

namespace sluice::graph {
namespace {

constexpr int64_t kFewChannels = 4;
constexpr int64_t kChannelUnit = 8;  // Halves in 16 bytes.

// Each block of `strides` pixels becomes one pixel. The image is first padded, or cut, to `blocks`.
Value blocks_as_channels(Value image, const Ints& strides, const Ints& before,
                         const Shape& blocks) {
  Shape after = {0, 0};
  for (int i = 0; i < 2; ++i)
    after.push_back(blocks[i] * strides[i] - before[i] - image.size(i + 2));
  const Value split =
      reshape(pad(image, {0, 0, before[0], before[1]}, after),
              {image.size(0), image.size(1), blocks[0], strides[0], blocks[1], strides[1]});
  const int64_t channels = image.size(1).value() * strides[0] * strides[1];
  const Value folded =
      reshape(permute(split, {0, 1, 3, 5, 2, 4}), {image.size(0), channels, blocks[0], blocks[1]});
  return pad(folded, {0, 0, 0, 0},
             {0, (kChannelUnit - channels % kChannelUnit) % kChannelUnit, 0, 0});
}

Value with_folded_strides(Graph&, const Node& node, std::span<const Value> in) {
  if (node.op != Op::kConv || !is_half(node.type.dtype) || in[0].rank() != 4) return {};
  const Window& window = node.get<Window>();
  const Ints& strides = window.strides;
  if (window.groups != 1 || window.dilations != Ints{1, 1}) return {};
  if (in[0].size(1).constant().value_or(INT64_MAX) > kFewChannels) return {};
  Shape taps, blocks;
  for (int i = 0; i < 2; ++i) {
    if (strides[i] == 1 || strides[i] > window.kernel[i] || !in[0].size(i + 2).is_constant())
      return {};
    taps.emplace_back(ceil_div(window.kernel[i], strides[i]));
    blocks.push_back(node.type.shape[i + 2] - 1 + taps[i]);
  }
  return conv(blocks_as_channels(in[0], strides, window.pad_before, blocks),
              blocks_as_channels(in[1], strides, {0, 0}, taps), in.size() > 2 ? in[2] : Value(),
              {});
}

}  // namespace

Graph fold_strides(const Graph& graph) { return rebuild(graph, with_folded_strides); }

}  // namespace sluice::graph
