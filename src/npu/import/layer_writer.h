#pragma once

#include <set>
#include <unordered_map>

#include "graph/graph.h"
#include "npu/ir.h"

namespace sluice::npu {

// Appends layers to an IR, and picks the order in which each one's output lies in memory: that of
// its input, so that a chain of layers needs no transposition. Refs in and out have the model's
// order of axes.
class LayerWriter {
 public:
  explicit LayerWriter(Ir& ir) : ir_(ir) {}

  // What the layers that follow are named after, and what is known of their result.
  void begin_node(std::string name, std::string statistic, bool integral);

  // A layer of `kVector` whose inputs have one shape. Its opcode and parameters are set.
  Ref elementwise(Layer layer);
  // The same, where these axes make a row. A reduction leaves each with size 1.
  Ref along_axes(Layer layer, const std::vector<int>& axes, bool keeps_order);
  // x, cos and sin [B, H, T, D].
  Ref rotary(const Ref& x, const Ref& cos, const Ref& sin);
  // A copy that is row-major in the model's order of axes, as an output is.
  Ref dense_copy(const Ref& x);
  // A copy in which these axes lie innermost.
  Ref copy_with_last(const Ref& x, Range axes);
  // For a reshape that no view can express.
  Ref reshaped_copy(const Ref& x, const Ints& shape);
  Ref concat(std::vector<Ref> parts, int axis);
  Ref take(const Ref& x, const Ref& indices, int axis);
  // For indices that are known and follow a pattern, as a resize's do: copies inside SPM, where a
  // gather would go through DRAM. Null if they follow none.
  Ref take_by_copies(const Ref& x, const Ints& indices, int axis);
  Ref matmul(const Ref& a, const Ref& b, const Ref& bias);
  // A convolution if there are weights, else the pooling that `opcode` names.
  Ref windowed(cmdq::Opcode opcode, const Ref& x, const Ref& weights, const Ref& bias,
               const graph::Window& window, const Ints& result);
  Ref attention(std::vector<Ref> inputs, float scale, Attention attention);
  Ref host_call(cmdq::HostCall call, std::vector<Ref> inputs);

  // The layer that writes a tensor, or null.
  Layer* producer_of(TensorId tensor);

 private:
  // The output has `stored` as its shape, whose axis i is the model's axis `order[i]`.
  Ref add(Layer layer, const Ints& stored, const std::vector<int>& order, int column_axes);
  const Ref& leader(const std::vector<Ref>& inputs) const;
  int column_axes_like(const Ref& leader, const std::vector<int>& order) const;

  Ir& ir_;
  std::string name_, statistic_;
  bool integral_ = false;
  std::set<std::string> names_;
  std::unordered_map<std::string, int> repeats_;
  std::unordered_map<TensorId, size_t> producers_;
};

}  // namespace sluice::npu
