#include "npu/ir.h"

namespace sluice::npu {
namespace {

void add_attention_demand(const Layer& layer, cmdq::Layer& demand) {
  const View& query = layer.inputs[0].view;
  const View& value = layer.inputs[2].view;
  const int64_t key_size = query.shape[3], value_size = value.shape[3];
  const int64_t macs_per_token = query.numel() / key_size * (key_size + value_size);
  if (layer.attention.cache.empty()) {
    demand.macs = macs_per_token * value.shape[2];
    return;
  }
  demand.macs_per_token = macs_per_token;
  for (const CachedHead& head : layer.attention.cache) {
    demand.kv_bytes_per_token +=
        query.shape[0] * (key_size * head.key.bits() + value_size * head.value.bits()) / 8.;
  }
}

}  // namespace

int64_t GivenScales::index_of(int64_t element) const {
  if (scales.size() == 1) return 0;
  const int64_t inner = product(std::span(shape).subspan(axis + 1));
  const int64_t along = element / inner % shape[axis];
  if (block_size == 0) return along;
  const int64_t outer = element / inner / shape[axis];
  const int64_t blocks = ceil_div(shape[axis], block_size);
  return (outer * blocks + along / block_size) * inner + element % inner;
}

TensorId Ir::add(IrTensor tensor) {
  tensors.push_back(std::move(tensor));
  return static_cast<TensorId>(tensors.size()) - 1;
}

std::optional<int> Ir::weights_of(const Layer& layer) const {
  using enum Layer::Kind;
  if (layer.kind == kGemm || layer.kind == kConv) return 1;
  if (layer.kind == kWindow && layer.opcode == cmdq::Opcode::kDepthwise) return 1;
  if (layer.kind == kGather && layer.op_type == "EMBEDDING_LOOKUP") return 0;
  return std::nullopt;
}

std::vector<std::vector<int>> Ir::consumers() const {
  std::vector<std::vector<int>> readers(tensors.size());
  for (size_t index = 0; index < layers.size(); ++index) {
    for (const Ref& input : layers[index].inputs) {
      if (input) readers[input.tensor].push_back(static_cast<int>(index));
    }
  }
  return readers;
}

cmdq::Layer Ir::demand_of(const Layer& layer) const {
  cmdq::Layer demand{.name = layer.name,
                     .op_type = layer.op_type,
                     .qbits_weight = layer.weight_bits,
                     .qbits_activation = layer.activation_bits,
                     .weight_error = layer.weight_error,
                     .activation_error = layer.activation_error};
  const IrTensor& output = tensors[layer.output];
  if (const std::optional<int> index = weights_of(layer)) {
    const IrTensor& weights = tensors[layer.inputs[*index].tensor];
    const bool looks_up = layer.kind == Layer::Kind::kGather;
    demand.weight_bytes = looks_up ? weights.format.bytes(output.numel()) : weights.bytes();
    demand.macs = looks_up ? 0 : output.rows * weights.numel();
  } else if (layer.kind == Layer::Kind::kMatMul) {
    demand.macs = output.numel() * layer.inputs[0].view.shape.back();
  } else if (layer.kind == Layer::Kind::kAttention) {
    add_attention_demand(layer, demand);
  }
  return demand;
}

}  // namespace sluice::npu
