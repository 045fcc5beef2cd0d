#include "npu/quantize/number_types.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "support/error.h"
#include "support/text.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using Kind = Layer::Kind;

constexpr float kLargestHalf = 65504, kSmallestNormalHalf = 0x1p-14;

// A tiny change to what these read can flip their result.
bool is_discontinuous(const Layer& layer) {
  return layer.kind == Kind::kVector &&
         (layer.opcode == Opcode::kFloor || layer.opcode == Opcode::kRound ||
          layer.opcode == Opcode::kRem ||
          (layer.opcode >= Opcode::kEqual && layer.opcode <= Opcode::kGreaterEqual));
}

bool slides(const Layer& layer) {
  return layer.kind == Kind::kWindow || layer.op_type == "CONV_2D";
}

void check_widths(const Widths& widths, const cmdq::Hardware& hardware, bool has_cache,
                  const std::string& where) {
  if (widths.weight) check_width(*widths.weight, hardware.widths.weight, where + ": weight");
  if (widths.activation)
    check_width(*widths.activation, hardware.widths.activation, where + ": activation");
  if (widths.kv && has_cache) check_width(*widths.kv, hardware.widths.kv, where + ": kv");
}

// How a tensor is read.
struct Readers {
  std::set<cmdq::Type> multiplied_as;
  bool others = false;
  bool discontinuous = false;
};

class TypeAssigner {
 public:
  TypeAssigner(Ir& ir, const QConfig& qconfig, const Calibration& calibration,
               const std::vector<Parts>& parts)
      : ir_(ir),
        qconfig_(qconfig),
        calibration_(calibration),
        parts_(parts),
        producers_(find_producers(ir)),
        is_data_(ir.tensors.size()),
        is_feature_map_(ir.tensors.size()),
        readers_(ir.tensors.size()),
        // A QDQ model has said which activations to round. It needs no calibration.
        rounds_its_own_(calibration.empty() &&
                        std::ranges::any_of(ir.tensors, [](const IrTensor& t) {
                          return t.given_format.has_value();
                        })) {}

  void run() {
    for (const IrPort& input : ir_.inputs) is_data_[input.tensor] = is_floating(input.dtype);
    mark_shared_weights();
    for (Layer& layer : ir_.layers) visit(layer);
    keep_maps_between_windows();
    for (size_t id = 0; id < ir_.tensors.size(); ++id) {
      IrTensor& tensor = ir_.tensors[id];
      tensor.format = tensor.given_format.value_or(Format{type_of(static_cast<TensorId>(id))});
    }
    // The host writes an input that is only rearranged in the type that it is wanted in.
    const std::vector<std::vector<int>> consumers = ir_.consumers();
    for (const IrPort& input : ir_.inputs) {
      if (consumers[input.tensor].size() != 1 || ir_.tensors[input.tensor].given_format) continue;
      const Layer& reader = ir_.layers[consumers[input.tensor][0]];
      if (reader.op_type == "COPY" && !ir_.tensors[reader.output].given_format)
        ir_.tensors[input.tensor].format = ir_.tensors[reader.output].format;
    }
  }

 private:
  void mark_shared_weights() {
    std::map<std::pair<TensorId, View>, Layer*> first_users;
    for (Layer& layer : ir_.layers) {
      if (layer.kind != Kind::kGemm) continue;
      const auto [user, is_new] =
          first_users.try_emplace({layer.inputs[1].tensor, layer.inputs[1].view}, &layer);
      if (!is_new) layer.shares_weights = user->second->shares_weights = true;
    }
  }

  void visit(Layer& layer) {
    const std::optional<int> weights = ir_.weights_of(layer);
    // An outer product with a constant makes angles from positions. It is no layer of weights.
    bool data = weights && layer.inputs[*weights].view.at(0, 0).numel() > 1;
    bool all_maps = true;
    for (const Ref& input : layer.inputs) {
      data = data || is_data_[input.tensor];
      if (is_data_[input.tensor]) all_maps = all_maps && is_feature_map_[input.tensor];
    }
    const Widths widths = qconfig_.widths_of(layer.name);
    layer.weight_bits = data && weights ? *widths.weight : 32;
    layer.activation_bits = data && !rounds_its_own_ ? *widths.activation : 32;

    const bool passes_on = (layer.kind == Kind::kVector || layer.kind == Kind::kCopy) && all_maps;
    is_data_[layer.output] = data && !ir_.tensors[layer.output].integral;
    is_feature_map_[layer.output] = slides(layer) || passes_on;

    for (size_t i = 0; i < layer.inputs.size(); ++i) {
      Readers& readers = readers_[layer.inputs[i].tensor];
      if (is_multiplied(layer, i) && !wants_smoothing(ir_, layer, producers_)) {
        readers.multiplied_as.insert(type_of_width(layer.activation_bits));
      } else {
        readers.others = true;
      }
      readers.discontinuous |= is_discontinuous(layer) || ir_.tensors[layer.output].integral ||
                               layer.kind == Kind::kHost;
    }
  }

  // What a convolution makes stays a feature map only on its way to another, or to pooling. It is
  // none in a head that leads to the outputs, nor once it starts a transformer's residual stream.
  void keep_maps_between_windows() {
    const std::vector<bool> from_window = is_feature_map_;
    std::vector<bool> to_window(ir_.tensors.size()), starts_stream(ir_.tensors.size());
    for (auto layer = ir_.layers.rbegin(); layer != ir_.layers.rend(); ++layer) {
      const TensorId output = layer->output;
      const bool on_ve = layer->kind == Kind::kVector;
      const bool pools = on_ve && cmdq::info(layer->opcode).form == cmdq::Form::kReduce;
      const bool adds = on_ve && layer->opcode == Opcode::kAdd;
      const bool passes_on = on_ve || layer->kind == Kind::kCopy || layer->kind == Kind::kGather;
      const bool goes_on = to_window[output] && !starts_stream[output];
      is_feature_map_[output] = from_window[output] && goes_on;
      for (const Ref& input : layer->inputs) {
        if (slides(*layer) || pools || (passes_on && goes_on)) to_window[input.tensor] = true;
        if (adds && !from_window[output]) starts_stream[input.tensor] = true;
      }
    }
  }

  cmdq::Type type_of(TensorId id) const {
    const IrTensor& tensor = ir_.tensors[id];
    const Readers& readers = readers_[id];
    const Layer* producer = producers_[id];
    if (tensor.integral) return cmdq::Type::kInt32;
    if (tensor.is_constant() || tensor.is_output || readers.discontinuous ||
        (producer && producer->kind == Kind::kHost))
      return cmdq::Type::kFloat32;
    const bool one_scale_fits = !parts_[id].are_unlike();
    if (one_scale_fits && !readers.others && readers.multiplied_as.size() == 1)
      return *readers.multiplied_as.begin();

    const Widths widths = producer ? qconfig_.widths_of(producer->name) : qconfig_.defaults;
    if (!is_data_[id] || rounds_its_own_ || outgrows_half(id)) return cmdq::Type::kFloat32;
    if (one_scale_fits && is_feature_map_[id] && !widths.vector)
      return type_of_width(*widths.activation);
    const int bits = widths.vector.value_or(*widths.activation == 32 ? 32 : 16);
    return bits == 16 ? cmdq::Type::kFloat16 : type_of_width(bits);
  }

  // Such as an additive mask, or a sum of squares.
  bool outgrows_half(TensorId id) const {
    const Statistics* seen = calibration_.find(ir_.tensors[id].statistic);
    const float reach = seen ? seen->values.reach() : 0;
    return reach > kLargestHalf / 4 || (reach > 0 && reach < kSmallestNormalHalf);
  }

  Ir& ir_;
  const QConfig& qconfig_;
  const Calibration& calibration_;
  // By tensor.
  const std::vector<Parts>& parts_;
  std::vector<const Layer*> producers_;
  std::vector<bool> is_data_, is_feature_map_;
  std::vector<Readers> readers_;
  bool rounds_its_own_;
};

}  // namespace

cmdq::Type type_of_width(int bits) {
  return bits == 32 ? cmdq::Type::kFloat32 : cmdq::integer_type(bits);
}

void check_width(int bits, const std::vector<int>& offered, const std::string& what) {
  if (bits == 32 || std::ranges::count(offered, bits) > 0) return;
  fail("{} is {} bits, a width that the hardware lacks: it has {}", what, bits,
       fmt::join(offered, ", "));
}

void check_qconfig(const QConfig& qconfig, const Ir& ir, const cmdq::Hardware& hardware) {
  const bool has_cache = ir.cache_tokens > 0;
  check_widths(qconfig.defaults, hardware, has_cache || qconfig.defaults.kv == 16, qconfig.origin);
  for (const QConfig::Override& each : qconfig.overrides) {
    const std::string where = fmt::format("{}: layer '{}'", qconfig.origin, each.layers);
    std::optional<int64_t> heads;  // Once some layer is covered.
    std::vector<std::string_view> names;
    for (const Layer& layer : ir.layers) {
      names.push_back(layer.name);
      if (!each.covers(layer.name)) continue;
      const bool attends = layer.kind == Kind::kAttention;
      heads = std::max(heads.value_or(0), attends ? layer.inputs[0].view.shape[1] : 0);
    }
    if (!heads) {
      fail("{} is not in the model{}; --dump lists the layers in ir.json", where,
           suggestion(each.layers, names));
    }
    check_widths(each.widths, hardware, true, where);
    for (const auto& [head, widths] : each.heads) {
      if (head >= *heads)
        fail("{} has no head {}: it has {} heads of attention", where, head, *heads);
      check_widths(widths, hardware, true, fmt::format("{}, head {}", where, head));
    }
  }
}

bool is_multiplied(const Layer& layer, size_t input) {
  switch (layer.kind) {
    case Kind::kGemm:
    case Kind::kConv: return input == 0;
    case Kind::kMatMul: return input < 2;
    case Kind::kAttention: return input < (layer.attention.cache_tokens > 0 ? 1 : 3);
    default: return false;
  }
}

bool wants_smoothing(const Ir& ir, const Layer& layer, const std::vector<const Layer*>& producers) {
  if (layer.op_type != "GEMM" || layer.activation_bits >= 16) return false;
  const Ref& input = layer.inputs[0];
  const IrTensor& tensor = ir.tensors[input.tensor];
  if (tensor.given_format || ir.tensors[layer.inputs[1].tensor].given_scales) return false;
  if (layer.shares_weights) return false;  // Each step of a recurrence would need its own copy.
  if (layer.inputs.size() > 2 && !ir.tensors[layer.inputs[2].tensor].is_constant()) return false;
  const Layer* source = producers[input.tensor];
  if (source && source->kind == Kind::kGather) source = producers[source->inputs[0].tensor];
  return source && (source->kind == Kind::kVector || source->kind == Kind::kAttention) &&
         input.view.shape.back() == tensor.cols && input.view.strides.back() == 1;
}

std::vector<const Layer*> find_producers(const Ir& ir) {
  std::vector<const Layer*> producers(ir.tensors.size());
  for (const Layer& layer : ir.layers) producers[layer.output] = &layer;
  return producers;
}

void assign_types(Ir& ir, const QConfig& qconfig, const Calibration& calibration,
                  const std::vector<Parts>& parts) {
  TypeAssigner(ir, qconfig, calibration, parts).run();
}

}  // namespace sluice::npu
