#include "npu/dump.h"

#include <fmt/ranges.h>

#include <cmath>

#include "cmdq/format/access.h"
#include "support/document.h"

namespace sluice::npu {
namespace {

// A JSON object whose members are numbers, text, or arrays with an item to a line.
class Listing {
 public:
  explicit Listing(const Ir& ir)
      : text_(fmt::format(R"({{"version": 1, "model_name": {})", json_quoted(ir.name))) {}

  void number(std::string_view key, int64_t value) {
    text_ += fmt::format(R"(, "{}": {})", key, value);
  }

  // `describe(index)` gives the members of an item, or nothing to leave it out.
  void array(std::string_view key, size_t size, auto describe) {
    text_ += fmt::format(",\n\"{}\": [", key);
    const char* separator = "";
    for (size_t index = 0; index < size; ++index) {
      const std::string members = describe(index);
      if (!members.empty())
        text_ += fmt::format("{}\n {{{}}}", std::exchange(separator, ","), members);
    }
    text_ += "]";
  }

  std::string finish() && { return std::move(text_) + "}\n"; }

 private:
  std::string text_;
};

std::string json_list(const auto& items) { return fmt::format("[{}]", fmt::join(items, ", ")); }

std::string layer_id(const Ir& ir, const cmdq::Entry& entry) {
  return entry.layer < 0 ? "null" : json_quoted(ir.layers[entry.layer].name);
}

std::string describe_tensor(const IrTensor& tensor, size_t id) {
  if (tensor.is_constant() && tensor.address < 0)
    return {};  // Its packed form has taken its place.
  const char* role = tensor.is_constant()                    ? "weight"
                     : tensor.is_output                      ? "output"
                     : tensor.kind == IrTensor::Kind::kInput ? "activation"
                                                             : "intermediate";
  std::string text = fmt::format(
      R"("id": {}, "name": {}, "role": "{}", "shape": [{}, {}], "dtype": "{}", "qbits": {})", id,
      json_quoted(tensor.name), role, tensor.rows, tensor.cols, cmdq::name_of(tensor.format.type),
      tensor.format.bits());
  if (tensor.is_constant()) return text + fmt::format(R"(, "dram_addr": {})", tensor.address);
  if (tensor.format.is_float() || tensor.integral) return text;
  return text + fmt::format(R"(, "scale": {}, "zero_point": {})", tensor.format.scale,
                            tensor.format.zero_point);
}

std::string describe_attributes(const Layer& layer) {
  std::vector<std::string> members;
  const auto add = [&](const char* key, float value, float usual) {
    if (value != usual && std::isfinite(value))
      members.push_back(fmt::format(R"("{}": {})", key, value));
  };
  add("alpha", layer.alpha, 1);
  add("beta", layer.beta, 0);
  add("eps", layer.eps, 0);
  add("clamp_low", layer.clamp.low, NAN);
  add("clamp_high", layer.clamp.high, NAN);
  add("groups", layer.groups, 1);
  add("group_size", layer.group_size, 0);
  add("scales", layer.scales, kNoTensor);
  add("zero_points", layer.zero_points, kNoTensor);
  add("cache_tokens", layer.attention.cache_tokens, 0);
  if (layer.attention.causal) members.emplace_back(R"("causal": true)");
  if (const cmdq::Window& w = layer.window;
      layer.kind == Layer::Kind::kConv || layer.kind == Layer::Kind::kWindow) {
    members.push_back(fmt::format(
        R"("kernel": [{}, {}], "strides": [{}, {}], "dilations": [{}, {}], "pads": [{}, {}])",
        w.kernel_h, w.kernel_w, w.stride_h, w.stride_w, w.dilation_h, w.dilation_w, w.pad_top,
        w.pad_left));
  }
  return fmt::format("{{{}}}", fmt::join(members, ", "));
}

std::string describe_layer(const Ir& ir, const Layer& layer) {
  std::vector<std::string> inputs;
  inputs.reserve(layer.inputs.size());
  for (const auto& [tensor, view, statistic] : layer.inputs) {
    inputs.push_back(fmt::format(R"({{"tensor": {}, "offset": {}, "shape": {}, "strides": {}}})",
                                 tensor, view.offset, json_list(view.shape),
                                 json_list(view.strides)));
  }
  std::vector<int> kv_bits;
  kv_bits.reserve(layer.attention.cache.size());
  for (const CachedHead& head : layer.attention.cache) kv_bits.push_back(head.key.bits());
  return fmt::format(
      R"("id": {}, "op_type": "{}", "inputs": {}, "outputs": [{}], "attributes": {}, )"
      R"("qbits_weight": {}, "qbits_activation": {}, "qbits_kv": {})",
      json_quoted(layer.name), layer.op_type, json_list(inputs), layer.output,
      describe_attributes(layer), ir.weights_of(layer) ? std::to_string(layer.weight_bits) : "null",
      layer.activation_bits, kv_bits.empty() ? "null" : json_list(kv_bits));
}

std::string describe_tile(const Ir& ir, const cmdq::Entry& tile, size_t id) {
  cmdq::Dims shape;
  std::vector<std::string> buffers;
  for (const cmdq::Access& access : cmdq::accesses_of(tile)) {
    if (shape.empty() || access.writes) shape = access.shape;
    if (access.operand.bank >= 0)
      buffers.push_back(fmt::format(R"("{}": {})", access.name, access.operand.bank));
  }
  if (const auto* te = std::get_if<cmdq::Product>(&tile.command)) shape = {te->m, te->n, te->k};
  return fmt::format(
      R"("id": {}, "parent_layer_id": {}, "op_type": "{}", "tile_shape": {}, "buffers": {{{}}}, "deps": {})",
      id, layer_id(ir, tile), cmdq::info(tile.opcode).name, json_list(shape),
      fmt::join(buffers, ", "), json_list(tile.deps));
}

}  // namespace

std::string dump_ir(const Ir& ir) {
  Listing listing(ir);
  for (const auto& [key, ports] :
       {std::pair("inputs", &ir.inputs), std::pair("outputs", &ir.outputs)}) {
    listing.array(key, ports->size(), [ports](size_t index) {
      const IrPort& port = (*ports)[index];
      return fmt::format(R"("name": {}, "shape": {}, "tensor": {})", json_quoted(port.name),
                         json_list(port.shape), port.tensor);
    });
  }
  listing.array("tensors", ir.tensors.size(),
                [&](size_t id) { return describe_tensor(ir.tensors[id], id); });
  listing.array("nodes", ir.layers.size(),
                [&](size_t id) { return describe_layer(ir, ir.layers[id]); });
  return std::move(listing).finish();
}

std::string dump_tile_graph(const Ir& ir, const TileGraph& graph) {
  Listing listing(ir);
  listing.array("buffers", graph.buffers.size(), [&](size_t id) {
    const Buffer& buffer = graph.buffers[id];
    return fmt::format(R"("id": {}, "tensor": {}, "dtype": "{}", "bytes": {})", id,
                       buffer.tensor == kNoTensor ? "null" : std::to_string(buffer.tensor),
                       cmdq::name_of(buffer.type), buffer.bytes());
  });
  listing.array("nodes", graph.tiles.size(),
                [&](size_t id) { return describe_tile(ir, graph.tiles[id], id); });
  return std::move(listing).finish();
}

std::string dump_allocation(const Ir& ir, const Plan& plan) {
  Listing listing(ir);
  listing.number("spill_transfers",
                 std::ssize(plan.allocation.entries) - std::ssize(plan.tiles.tiles));
  listing.array("placements", plan.allocation.placements.size(), [&](size_t index) {
    const Placement& p = plan.allocation.placements[index];
    return fmt::format(
        R"("buffer": {}, "bank": {}, "offset": {}, "bytes": {}, "first_entry": {}, "last_entry": {})",
        p.buffer, p.bank, p.offset, p.bytes, p.first, p.last);
  });
  return std::move(listing).finish();
}

std::string dump_schedule(const Ir& ir, const Plan& plan) {
  Listing listing(ir);
  listing.number("expected_cycles", plan.schedule.cycles);
  listing.array("entries", plan.schedule.slots.size(), [&](size_t id) {
    const cmdq::Entry& entry = plan.allocation.entries[id];
    const Schedule::Slot& slot = plan.schedule.slots[id];
    return fmt::format(
        R"("id": {}, "tile_id": {}, "op_class": "{}", "engine_type": "{}", "engine_index": {}, )"
        R"("deps_before": {}, "expected_start": {}, "expected_end": {})",
        id, entry.tile < 0 ? "null" : std::to_string(entry.tile), cmdq::info(entry.opcode).name,
        cmdq::name_of(cmdq::engine_of(entry.opcode)), slot.unit, json_list(slot.deps), slot.start,
        slot.end);
  });
  return std::move(listing).finish();
}

}  // namespace sluice::npu
