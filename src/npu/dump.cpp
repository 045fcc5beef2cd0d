#include "npu/dump.h"

#include <cmath>

#include "cmdq/format/access.h"
#include "support/json.h"

namespace sluice::npu {
namespace {

// A JSON object with a version, the model's name, and lists with an item to a line.
class Listing {
 public:
  explicit Listing(const Ir& ir, const Json& more = Json::object())
      : json_([this](std::string_view piece) { text_ += piece; }) {
    json_.members({{"version", 1}, {"model_name", ir.name}});
    json_.members(more);
  }

  // `describe(index)` gives an item, or null to leave it out.
  void list(std::string_view key, size_t size, const std::function<Json(size_t)>& describe) {
    json_.list(key, [&](const JsonStream::Add& add) {
      for (size_t index = 0; index < size; ++index)
        if (const Json item = describe(index); !item.is_null()) add(item);
    });
  }

  std::string finish() && {
    json_.finish();
    return std::move(text_);
  }

 private:
  std::string text_;
  JsonStream json_;
};

Json index_or_null(int64_t index) { return index < 0 ? Json() : Json(index); }

Json describe_tensor(const IrTensor& tensor, size_t id) {
  if (tensor.is_constant() && tensor.address < 0) return {};  // Its packed form took its place.
  const char* role = tensor.is_constant()                    ? "weight"
                     : tensor.is_output                      ? "output"
                     : tensor.kind == IrTensor::Kind::kInput ? "activation"
                                                             : "intermediate";
  Json item{{"id", id},
            {"name", tensor.name},
            {"role", role},
            {"shape", {tensor.rows, tensor.cols}},
            {"dtype", cmdq::name_of(tensor.format.type)},
            {"qbits", tensor.format.bits()}};
  if (tensor.is_constant()) {
    item["dram_addr"] = tensor.address;
  } else if (!tensor.format.is_float() && !tensor.integral) {
    item["scale"] = json_real(tensor.format.scale);
    item["zero_point"] = tensor.format.zero_point;
  }
  return item;
}

Json describe_attributes(const Layer& layer) {
  Json members = Json::object();
  const auto add_real = [&](const char* key, float value, float usual) {
    if (value != usual && std::isfinite(value)) members[key] = json_real(value);
  };
  const auto add_whole = [&](const char* key, int64_t value, int64_t usual) {
    if (value != usual) members[key] = value;
  };
  add_real("alpha", layer.alpha, 1);
  add_real("beta", layer.beta, 0);
  add_real("eps", layer.eps, 0);
  add_real("clamp_low", layer.clamp.low, NAN);
  add_real("clamp_high", layer.clamp.high, NAN);
  add_whole("groups", layer.groups, 1);
  add_whole("group_size", layer.group_size, 0);
  add_whole("scales", layer.scales, kNoTensor);
  add_whole("zero_points", layer.zero_points, kNoTensor);
  add_whole("cache_tokens", layer.attention.cache_tokens, 0);
  add_whole("window", layer.attention.traits.window, 0);
  add_real("cap", layer.attention.traits.cap, 0);
  if (layer.kind == Layer::Kind::kHost) members["function"] = layer.host.function;
  if (layer.attention.causal) members["causal"] = true;
  if (const cmdq::Window& w = layer.window;
      layer.kind == Layer::Kind::kConv || layer.kind == Layer::Kind::kWindow) {
    members["kernel"] = {w.kernel_h, w.kernel_w};
    members["strides"] = {w.stride_h, w.stride_w};
    members["dilations"] = {w.dilation_h, w.dilation_w};
    members["pads"] = {w.pad_top, w.pad_left};
  }
  return members;
}

Json describe_layer(const Ir& ir, const Layer& layer) {
  Json inputs = Json::array(), kv_bits;
  for (const auto& [tensor, view, statistic] : layer.inputs) {
    inputs.push_back({{"tensor", tensor},
                      {"offset", view.offset},
                      {"shape", view.shape},
                      {"strides", view.strides}});
  }
  for (const CachedHead& head : layer.attention.cache) kv_bits.push_back(head.key.bits());
  return {{"id", layer.name},
          {"op_type", layer.op_type},
          {"inputs", inputs},
          {"outputs", Json::array({layer.output})},
          {"attributes", describe_attributes(layer)},
          {"qbits_weight", ir.weights_of(layer) ? Json(layer.weight_bits) : Json()},
          {"qbits_activation", layer.activation_bits},
          {"qbits_kv", kv_bits}};
}

Json describe_tile(const Ir& ir, const cmdq::Entry& tile, size_t id) {
  cmdq::Dims shape;
  Json buffers = Json::object();
  for (const cmdq::Access& access : cmdq::accesses_of(tile)) {
    if (shape.empty() || access.writes) shape = access.shape;
    if (access.operand.bank >= 0) buffers[access.name] = access.operand.bank;
  }
  if (const auto* te = std::get_if<cmdq::Product>(&tile.command)) shape = {te->m, te->n, te->k};
  return {{"id", id},
          {"parent_layer_id", tile.layer < 0 ? Json() : Json(ir.layers[tile.layer].name)},
          {"op_type", cmdq::info(tile.opcode).name},
          {"tile_shape", Ints(shape.begin(), shape.end())},
          {"buffers", buffers},
          {"deps", tile.deps}};
}

}  // namespace

std::string dump_ir(const Ir& ir) {
  Listing listing(ir);
  for (const auto& [key, ports] :
       {std::pair("inputs", &ir.inputs), std::pair("outputs", &ir.outputs)}) {
    listing.list(key, ports->size(), [ports](size_t index) -> Json {
      const IrPort& port = (*ports)[index];
      return {{"name", port.name}, {"shape", port.shape}, {"tensor", port.tensor}};
    });
  }
  listing.list("tensors", ir.tensors.size(),
               [&](size_t id) { return describe_tensor(ir.tensors[id], id); });
  listing.list("nodes", ir.layers.size(),
               [&](size_t id) { return describe_layer(ir, ir.layers[id]); });
  return std::move(listing).finish();
}

std::string dump_tile_graph(const Ir& ir, const TileGraph& graph) {
  Listing listing(ir);
  listing.list("buffers", graph.buffers.size(), [&](size_t id) -> Json {
    const Buffer& buffer = graph.buffers[id];
    return {{"id", id},
            {"tensor", index_or_null(buffer.tensor)},
            {"dtype", cmdq::name_of(buffer.type)},
            {"bytes", buffer.bytes()}};
  });
  listing.list("nodes", graph.tiles.size(),
               [&](size_t id) { return describe_tile(ir, graph.tiles[id], id); });
  return std::move(listing).finish();
}

std::string dump_allocation(const Ir& ir, const Plan& plan) {
  const int64_t spills = std::ssize(plan.allocation.entries) - std::ssize(plan.tiles.tiles);
  Listing listing(ir, {{"spill_transfers", spills}});
  listing.list("placements", plan.allocation.placements.size(), [&](size_t index) -> Json {
    const Placement& p = plan.allocation.placements[index];
    return {{"buffer", p.buffer}, {"bank", p.bank},         {"offset", p.offset},
            {"bytes", p.bytes},   {"first_entry", p.first}, {"last_entry", p.last}};
  });
  return std::move(listing).finish();
}

std::string dump_schedule(const Ir& ir, const Plan& plan) {
  Listing listing(ir, {{"expected_cycles", plan.schedule.cycles}});
  listing.list("entries", plan.schedule.slots.size(), [&](size_t id) -> Json {
    const cmdq::Entry& entry = plan.allocation.entries[id];
    const Schedule::Slot& slot = plan.schedule.slots[id];
    return {{"id", id},
            {"tile_id", index_or_null(entry.tile)},
            {"op_class", cmdq::info(entry.opcode).name},
            {"engine_type", cmdq::name_of(cmdq::engine_of(entry.opcode))},
            {"engine_index", slot.unit},
            {"deps_before", slot.deps},
            {"expected_start", slot.start},
            {"expected_end", slot.end}};
  });
  return std::move(listing).finish();
}

}  // namespace sluice::npu
