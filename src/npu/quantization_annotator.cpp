#include "npu/quantization_annotator.h"

#include <algorithm>
#include <cmath>

#include "npu/quantize/number_types.h"
#include "npu/spm_allocator.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

constexpr int kNarrowGroupSize = 64;  // For weights under 8 bits, unless the QConfig says.

bool needs_scale(const IrTensor& tensor) {
  return !tensor.format.is_float() && !tensor.integral && !tensor.given_format;
}

// The view's elements as a new tensor lays them out: in the order in which they lie now.
std::pair<View, View> stored_and_seen(const View& view) {
  const std::vector<int> order = view.storage_order();
  const View stored = view.permuted(order);
  return {stored, View::dense(stored.shape).permuted(inverse_permutation(order))};
}

}  // namespace

QuantizationAnnotator::QuantizationAnnotator(const cmdq::Hardware& hardware, const QConfig& qconfig,
                                             const Calibration& calibration)
    : hardware_(hardware),
      qconfig_(qconfig),
      calibration_(calibration),
      pool_(dram_alignment(hardware)) {}

void QuantizationAnnotator::run(Ir& ir) {
  if (!std::exchange(checked_qconfig_, true)) check_qconfig(qconfig_, ir, hardware_);
  assign_types(ir, qconfig_, calibration_);
  for (const IrPort& port : ir.inputs) {
    IrTensor& input = ir.tensors[port.tensor];
    if (needs_scale(input)) input.format = calibrated(ir, {port.tensor}, input.format.type);
  }

  conversions_.clear();
  names_.clear();
  int64_t weight_bytes = 0;
  for (const Layer& layer : ir.layers) {
    names_[layer.name] = 1;
    if (const auto index = ir.weights_of(layer)) {
      weight_bytes += layer.inputs[*index].view.numel() * std::max(layer.weight_bits, 8) / 8;
    }
  }
  pool_.reserve(weight_bytes + weight_bytes / 8);

  const std::vector<const Layer*> producers = find_producers(ir);
  const std::vector<Layer> originals = std::exchange(ir.layers, {});
  size_t caches = 0;
  for (Layer layer : originals) {
    const std::vector<float> smoothing = wants_smoothing(ir, layer, producers)
                                             ? smoothing_for(ir, layer.inputs[0])
                                             : std::vector<float>();
    for (size_t i = 0; i < layer.inputs.size(); ++i) {
      if (is_multiplied(layer, i))
        layer.inputs[i] = converted(ir, layer, layer.inputs[i], smoothing);
    }
    if (is_multiplied(layer, 0)) {
      layer.activation_bits = ir.tensors[layer.inputs[0].tensor].format.bits();
      check_width(layer.activation_bits, hardware_.widths.activation,
                  fmt::format("the input of layer '{}'", layer.name));
    }
    if (ir.weights_of(layer)) pack_weights(ir, layer, smoothing);
    if (layer.kind == Layer::Kind::kAttention) annotate_attention(ir, layer, caches++);
    scale_output(ir, layer);
    ir.layers.push_back(std::move(layer));
  }
  place_constants(ir);
}

const Statistics* QuantizationAnnotator::statistics_of(const Ir& ir, const Ref& ref) {
  const Statistics* seen = calibration_.find(ref.statistic);
  if (!seen) seen = calibration_.find(ir.tensors[ref.tensor].statistic);
  lacks_calibration_ |= !seen;
  return seen;
}

Format QuantizationAnnotator::calibrated(const Ir& ir, const Ref& ref, cmdq::Type type) {
  if (cmdq::is_float(type)) return {type};
  if (const IrTensor& tensor = ir.tensors[ref.tensor]; tensor.is_constant()) {
    Histogram values;
    values.add(tensor.data.to_vector<float>());
    return values.best_format(type);
  }
  const Statistics* seen = statistics_of(ir, ref);
  return seen ? seen->values.best_format(type) : format_covering(type, -1, 1);
}

void QuantizationAnnotator::scale_output(Ir& ir, Layer& layer) {
  IrTensor& output = ir.tensors[layer.output];
  if (!needs_scale(output)) return;
  const Format& input = ir.tensors[layer.inputs[0].tensor].format;
  const bool only_picks =
      (layer.kind == Layer::Kind::kCopy && layer.inputs.size() == 1) ||
      (layer.kind == Layer::Kind::kWindow && layer.opcode == cmdq::Opcode::kMaxPool);
  if (only_picks && input.type == output.format.type) {
    output.format = input;
    return;
  }
  const Statistics* seen = statistics_of(ir, {layer.output});
  // A made-up range keeps to the clamp as a real one would, since that decides what the clamp
  // costs.
  output.format = seen ? seen->values.best_format(output.format.type)
                       : format_covering(output.format.type, std::max(layer.clamp.low, -1.f),
                                         std::min(layer.clamp.high, 1.f));
  if (seen) layer.activation_error = seen->values.relative_error(output.format);
}

// Each channel is divided by the square root of its range, which leaves half of the unevenness to
// the activations and hands half to the weights.
std::vector<float> QuantizationAnnotator::smoothing_for(const Ir& ir, const Ref& input) {
  std::vector<float> factors(input.view.shape.back(), 1);
  const Statistics* seen = statistics_of(ir, {input.tensor});
  if (!seen || seen->channel_high.size() != factors.size()) return factors;
  const float floor = std::max({seen->values.high(), -seen->values.low(), 1e-20f}) / 1024;
  for (size_t i = 0; i < factors.size(); ++i) {
    factors[i] = std::sqrt(std::max({seen->channel_high[i], -seen->channel_low[i], floor}));
  }
  return factors;
}

Ref QuantizationAnnotator::converted(Ir& ir, const Layer& reader, const Ref& input,
                                     const std::vector<float>& smoothing) {
  const cmdq::Type type = type_of_width(reader.activation_bits);
  const IrTensor& source = ir.tensors[input.tensor];
  const bool usable =
      source.format.type == type || (cmdq::is_float(type) && source.format.is_float());
  if (source.given_format || (usable && smoothing.empty())) return input;
  const auto [known, is_new] =
      conversions_.try_emplace({input.tensor, input.view, type, smoothing.empty()});
  if (!is_new) return known->second;

  const auto [stored, seen] = smoothing.empty()
                                  ? stored_and_seen(input.view)
                                  : std::pair(input.view, View::dense(input.view.shape));
  Layer layer{
      .name = reader.name + "#quantize", .op_type = "QUANTIZE", .inputs = {input.with(stored)}};
  while (names_[layer.name]++ > 0) layer.name += '\'';
  while (layer.column_axes < stored.rank() && smoothing.empty() && !stored.repeats() &&
         stored.strides[stored.rank() - 1 - layer.column_axes] < source.cols) {
    ++layer.column_axes;
  }
  layer.activation_bits = reader.activation_bits;
  Format format = calibrated(ir, input, type);
  const Statistics* statistics =
      source.is_constant() || format.is_float() ? nullptr : statistics_of(ir, {input.tensor});
  if (statistics && smoothing.empty())
    layer.activation_error = statistics->values.relative_error(format);
  if (!smoothing.empty()) {
    std::vector<float> inverses;
    float low = 0, high = 0;
    const bool by_channel = statistics && statistics->channel_high.size() == smoothing.size();
    for (size_t i = 0; i < smoothing.size(); ++i) {
      inverses.push_back(1 / smoothing[i]);
      if (!by_channel) continue;
      low = std::min(low, statistics->channel_low[i] * inverses[i]);
      high = std::max(high, statistics->channel_high[i] * inverses[i]);
    }
    if (by_channel) format = format_covering(type, low, high);
    View along_rows{0, stored.shape, Ints(stored.rank())};
    along_rows.strides.back() = 1;
    layer.opcode = cmdq::Opcode::kMul;
    layer.inputs.push_back({ir.add({.name = layer.name + "#smoothing",
                                    .kind = IrTensor::Kind::kConstant,
                                    .cols = std::ssize(inverses),
                                    .data = Tensor::of({std::ssize(inverses)}, inverses)}),
                            along_rows});
  }
  const int64_t cols = product(std::span(stored.shape).last(layer.column_axes));
  layer.output =
      ir.add({.name = layer.name, .rows = stored.numel() / cols, .cols = cols, .format = format});
  ir.layers.push_back(layer);
  return known->second = {layer.output, seen, input.statistic};
}

void QuantizationAnnotator::pack_weights(Ir& ir, Layer& layer, std::vector<float> smoothing) {
  Ref& weights = layer.inputs[*ir.weights_of(layer)];
  const bool on_te = is_multiplied(layer, 0);
  const int64_t n = weights.view.shape[0], k = weights.view.numel() / n;
  // A lookup reads few rows, so narrowing its table saves no time. It takes an override of its own.
  const auto sets_weight = [](const QConfig::Override* each) {
    return each->widths.weight.has_value();
  };
  if (layer.kind == Layer::Kind::kGather &&
      std::ranges::none_of(qconfig_.overrides_of(layer.name), sets_weight)) {
    layer.weight_bits = std::max(layer.weight_bits, 8);
  }
  int64_t group = qconfig_.widths_of(layer.name)
                      .group_size.value_or(layer.weight_bits < 8 ? kNarrowGroupSize : 0);
  const int64_t channels = weights.view.shape.back();
  if (!on_te || (group > 0 && channels != k && channels % group != 0))
    group = 0;  // None spans two taps.

  const bool channels_last = layer.kind == Layer::Kind::kWindow;
  const PackedWeights packed =
      pool_.pack(ir.tensors[weights.tensor], {.view = weights.view,
                                              .type = type_of_width(layer.weight_bits),
                                              .group_size = group,
                                              .multipliers = std::move(smoothing),
                                              .channels_last = channels_last,
                                              .takes_zero_points = on_te});
  layer.weight_bits = cmdq::bits_of(packed.type);
  if (on_te)
    check_width(layer.weight_bits, hardware_.widths.weight,
                fmt::format("the weight of layer '{}'", layer.name));
  layer.group_size = packed.group_size;
  if (packed.scales >= 0) layer.weight_error = packed.relative_error;

  const auto add_matrix = [&](const char* part, int64_t rows, int64_t cols, Format format,
                              int64_t address) {
    if (address < 0) return kNoTensor;
    return ir.add({.name = layer.name + part,
                   .kind = IrTensor::Kind::kConstant,
                   .rows = rows,
                   .cols = cols,
                   .format = format,
                   .address = address});
  };
  const Ints shape = channels_last ? Ints{k, n} : Ints{n, k};
  weights = {add_matrix("#weight", shape[0], shape[1], {packed.type}, packed.address),
             View::dense(shape)};
  layer.scales = add_matrix("#scales", packed.groups, n, {}, packed.scales);
  layer.zero_points = add_matrix("#zero_points", packed.groups, n, {}, packed.zero_points);
}

void QuantizationAnnotator::annotate_attention(const Ir& ir, Layer& layer, size_t cache_index) {
  Attention& attention = layer.attention;
  const Widths widths = qconfig_.widths_of(layer.name);
  const bool exact = layer.activation_bits == 32;
  attention.scores = {exact || widths.vector == 32 ? cmdq::Type::kFloat32 : cmdq::Type::kFloat16};
  for (int head = 0; head < layer.inputs[0].view.shape[1]; ++head) {
    const cmdq::Type type =
        type_of_width(exact ? 32 : *qconfig_.widths_of(layer.name, head).activation);
    attention.probabilities.push_back(cmdq::is_float(type) ? Format{}
                                                           : format_covering(type, 0, 1));
  }
  layer.weight_bits = ir.tensors[layer.inputs[1].tensor].format.bits();
  if (attention.cache_tokens == 0) return;

  const int heads = static_cast<int>(layer.inputs[1].view.shape[1]);
  if (cache_index == caches_.size()) {
    for (const QConfig::Override* each : qconfig_.overrides_of(layer.name)) {
      for (const auto& [head, leaves] : each->heads) {
        if (leaves.kv && head >= heads) {
          fail("{}: layer '{}' has no head {} in its cache: it has {}", qconfig_.origin, layer.name,
               head, heads);
        }
      }
    }
    std::vector<CachedHead>& cache = caches_.emplace_back();
    for (int head = 0; head < heads; ++head) {
      const cmdq::Type type = type_of_width(*qconfig_.widths_of(layer.name, head).kv);
      const auto format_of = [&](const Ref& ref) {
        const Statistics* seen = cmdq::is_float(type) ? nullptr : statistics_of(ir, ref);
        const bool by_head = seen && std::ssize(seen->heads) == heads;
        return by_head ? seen->heads[head].best_format(type) : calibrated(ir, ref, type);
      };
      cache.push_back({format_of(layer.inputs[1]), format_of(layer.inputs[2])});
    }
  }
  attention.cache = caches_[cache_index];
  layer.weight_bits = attention.cache[0].key.bits();
}

void QuantizationAnnotator::place_constants(Ir& ir) {
  for (const Layer& layer : ir.layers) {
    for (const Ref& input : layer.inputs) {
      IrTensor& tensor = ir.tensors[input.tensor];
      if (tensor.is_constant() && tensor.address < 0)
        tensor.address = pool_.add(tensor.data, tensor.format.type);
    }
  }
  for (IrTensor& tensor : ir.tensors) tensor.data = {};
}

}  // namespace sluice::npu
