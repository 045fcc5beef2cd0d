#include "npu/tiling_planner.h"

#include <algorithm>
#include <map>

#include "npu/dependencies.h"
#include "npu/interleaver.h"
#include "npu/tiling/templates.h"

namespace sluice::npu {
namespace {

constexpr int kMostFusedLayers = 24;
constexpr double kFullest = 0.75;  // The share of SPM past which one tensor crowds out all else.

void lower_layer(TileBuilder& builder) {
  switch (builder.layer().kind) {
    case Layer::Kind::kGemm: return lower_gemm(builder);
    case Layer::Kind::kConv: return lower_conv(builder);
    case Layer::Kind::kWindow: return lower_window(builder);
    case Layer::Kind::kMatMul: return lower_matmul(builder);
    case Layer::Kind::kAttention: return lower_attention(builder);
    case Layer::Kind::kVector: return lower_vector(builder);
    case Layer::Kind::kCopy: return lower_copy(builder);
    case Layer::Kind::kGather: return lower_gather(builder);
    case Layer::Kind::kHost: return lower_host_call(builder);
  }
}

bool is_orderly(const Ir& ir, const Ref& input, int64_t room) {
  return ir.tensors[input.tensor].format.bytes(input.view.disorder()) <= room / 4;
}

// Whether the layer is done with each part of the tensor soon after it starts on it.
bool reads_in_order(const Ir& ir, const Layer& layer, TensorId tensor, int64_t room) {
  if (layer.kind == Layer::Kind::kAttention || layer.kind == Layer::Kind::kGather) return false;
  const bool reduces =
      layer.kind == Layer::Kind::kVector && cmdq::info(layer.opcode).form == cmdq::Form::kReduce;
  return reduces || turns_into_output(layer, ir.tensors[layer.output]) ||
         std::ranges::all_of(layer.inputs, [&](const Ref& input) {
           return input.tensor != tensor || is_orderly(ir, input, room);
         });
}

// The bytes of input that a window must have at hand to read none twice. 0 if windows don't
// overlap.
int64_t bytes_under_window(const Ir& ir, const Layer& layer) {
  if (layer.kind != Layer::Kind::kConv && layer.kind != Layer::Kind::kWindow) return 0;
  const cmdq::Window& w = layer.window;
  const int64_t down = (w.kernel_h - 1) * w.dilation_h + 1,
                across = (w.kernel_w - 1) * w.dilation_w + 1;
  if (down <= w.stride_h && across <= w.stride_w) return 0;
  const Ref& input = layer.inputs[0];
  const int64_t pixels = (std::min<int64_t>(down, w.in_h) - 1) * w.in_w + across;
  return ir.tensors[input.tensor].format.bytes(pixels * input.view.shape[3]);
}

// The tensors in DRAM that some layers would load more than once, though they could keep them.
std::vector<TensorId> worth_staging(const Ir& ir, std::span<const Layer> layers,
                                    const std::vector<bool>& through_dram, int64_t room) {
  std::map<TensorId, std::pair<double, bool>> passes;  // Over it, and whether all are in order.
  for (const Layer& layer : layers) {
    for (const Ref& input : layer.inputs) {
      const IrTensor& tensor = ir.tensors[input.tensor];
      if (!through_dram[input.tensor] || tensor.is_constant() || layer.kind == Layer::Kind::kHost)
        continue;
      const int64_t window = &input == layer.inputs.data() ? bytes_under_window(ir, layer) : 0;
      auto& [count, in_order] = passes.try_emplace(input.tensor, 0, true).first->second;
      count += (window > 0 ? 2. : 1.) * input.view.numel() / tensor.numel();
      in_order &=
          is_orderly(ir, input, room) && layer.kind != Layer::Kind::kGather && window <= room;
    }
  }
  std::vector<TensorId> staged;
  for (const auto& [id, each] : passes)
    if (each.first > 1.25 && each.second) staged.push_back(id);
  return staged;
}

// By tensor: the most bytes of it that are in SPM at once.
Ints peak_bytes(const Ir& ir, const TileGraph& graph) {
  std::vector<int> uses(graph.buffers.size());
  for (const cmdq::Entry& tile : graph.tiles)
    for_each_spm_operand(tile, [&](const cmdq::Operand& operand, bool) { ++uses[operand.bank]; });
  std::vector<bool> is_live(graph.buffers.size());
  Ints live(ir.tensors.size()), peak(live);
  for (const cmdq::Entry& tile : graph.tiles) {
    for_each_spm_operand(tile, [&](const cmdq::Operand& operand, bool) {
      const Buffer& buffer = graph.buffers[operand.bank];
      if (buffer.tensor == kNoTensor) return;
      if (!is_live[operand.bank]) live[buffer.tensor] += buffer.bytes();
      is_live[operand.bank] = true;
      peak[buffer.tensor] = std::max(peak[buffer.tensor], live[buffer.tensor]);
      if (--uses[operand.bank] == 0) live[buffer.tensor] -= buffer.bytes();
    });
  }
  return peak;
}

}  // namespace

// By layer: the first layer of its group. A group's weights are in SPM all at once.
std::vector<int> TilingPlanner::fusion_groups(const Ir& ir) const {
  const double room = strategy_.fusion * costs_.hardware().spm_bytes();
  std::vector<int> groups;
  int64_t weights = 0;
  for (int index = 0; index < std::ssize(ir.layers); ++index) {
    const int64_t own = ir.demand_of(ir.layers[index]).weight_bytes;
    const bool fits = own == 0 || weights + own <= room;
    const bool fused = index > 0 && !strategy_.layer_by_layer &&
                       index - groups.back() < kMostFusedLayers &&
                       fits != strategy_.tuning(index).other_fusion;
    weights = fused ? weights + own : own;
    groups.push_back(fused ? groups.back() : index);
  }
  return groups;
}

std::vector<bool> TilingPlanner::tensors_through_dram(const Ir& ir,
                                                      const std::vector<int>& groups) const {
  std::vector<bool> through_dram;
  through_dram.reserve(ir.tensors.size());
  for (const IrTensor& tensor : ir.tensors) {
    through_dram.push_back(tensor.kind != IrTensor::Kind::kIntermediate ||
                           strategy_.layer_by_layer);
  }
  const auto consumers = ir.consumers();
  for (int index = 0; index < std::ssize(ir.layers); ++index) {
    const TensorId output = ir.layers[index].output;
    if (ir.layers[index].kind == Layer::Kind::kHost) through_dram[output] = true;
    const bool large = ir.tensors[output].bytes() > most_resident_bytes();
    for (const int reader : consumers[output]) {
      const Layer& consumer = ir.layers[reader];
      const bool streams = groups[reader] == groups[index] &&
                           reads_in_order(ir, consumer, output, most_resident_bytes());
      const bool is_table =
          consumer.kind == Layer::Kind::kGather && consumer.inputs[0].tensor == output;
      if (is_table || consumer.kind == Layer::Kind::kHost || (large && !streams))
        through_dram[output] = true;
    }
  }
  return through_dram;
}

// More of one tensor would leave no room to load weights while the TEs work.
int64_t TilingPlanner::most_resident_bytes() const { return costs_.hardware().spm_bytes() / 2; }

// A large tensor stays in SPM on the guess that its readers keep up with its writer. Where the
// order shows that they don't, spills would come piecemeal and again and again, so it goes through
// DRAM.
TileGraph TilingPlanner::run(const Ir& ir, int64_t dram_base) const {
  constexpr int kMostRounds = 4;
  const std::vector<int> groups = fusion_groups(ir);
  std::vector<bool> through_dram = tensors_through_dram(ir, groups);
  for (int round = 1;; ++round) {
    TileGraph graph = cut_and_order(ir, groups, through_dram, dram_base);
    const Ints peaks = peak_bytes(ir, graph);
    bool changed = false;
    for (size_t id = 0; id < peaks.size(); ++id) {
      const int64_t held = std::min(peaks[id], ir.tensors[id].bytes());
      if (through_dram[id] || held <= most_resident_bytes() ||
          peaks[id] <= kFullest * costs_.hardware().spm_bytes())
        continue;
      through_dram[id] = changed = true;
    }
    if (!changed || round == kMostRounds) return graph;
  }
}

TileGraph TilingPlanner::cut_and_order(const Ir& ir, const std::vector<int>& groups,
                                       const std::vector<bool>& through_dram,
                                       int64_t dram_base) const {
  const int layers = static_cast<int>(ir.layers.size());
  TileBuilder builder(ir, costs_, strategy_, through_dram, dram_base);
  for (int index = 0; index < layers; ++index) {
    if (groups[index] == index && !strategy_.layer_by_layer) {
      const auto fused = std::span(ir.layers).subspan(
          index, std::ranges::upper_bound(groups, index) - groups.begin() - index);
      builder.end_staging();
      for (const TensorId id : worth_staging(ir, fused, through_dram, most_resident_bytes()))
        builder.stage(id);
    }
    builder.begin_layer(index);
    lower_layer(builder);
  }
  auto [graph, task_starts] = std::move(builder).finish();

  DependencyFinder finder(ir.max_position());
  cmdq::EntryId id = 0;
  for (cmdq::Entry& tile : graph.tiles) tile.deps = finder.add(id++, tile);

  Interleaver interleaver(graph, task_starts, layers, costs_, strategy_);
  for (int index = 0; index < layers; ++index) {
    if (index + 1 < layers && groups[index + 1] == groups[index]) continue;
    if (strategy_.layer_by_layer && index > 0) interleaver.add_barrier();
    interleaver.run_together(groups[index], index);
  }
  graph.tiles = std::move(interleaver).finish();
  return std::move(graph);
}

}  // namespace sluice::npu
