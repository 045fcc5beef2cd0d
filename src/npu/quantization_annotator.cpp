#include "npu/quantization_annotator.h"

#include <algorithm>
#include <cmath>

#include "graph/shapes.h"
#include "npu/quantize/number_types.h"
#include "npu/spm_allocator.h"
#include "support/error.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

constexpr int kNarrowGroupSize = 64;  // For weights under 8 bits, unless the QConfig says.

bool needs_scale(const IrTensor& tensor) {
  return !tensor.format.is_float() && !tensor.integral && !tensor.given_format;
}

// A constant vector, repeated along the other axes of `shape`.
Ref add_vector(Ir& ir, std::string name, const std::vector<float>& values, const Ints& shape,
               Format format = {}) {
  const TensorId id = ir.add({.name = std::move(name),
                              .kind = IrTensor::Kind::kConstant,
                              .cols = std::ssize(values),
                              .data = Tensor::of({std::ssize(values)}, values),
                              .format = format});
  return {id, broadcast_view(View::dense({std::ssize(values)}), shape)};
}

void make_smoothing_layer(Ir& ir, Layer& layer, const Smoothing& smoothing) {
  const bool centers = !smoothing.centers.empty();
  std::vector<float> slopes, intercepts;
  for (size_t i = 0; i < smoothing.factors.size(); ++i) {
    slopes.push_back(1 / smoothing.factors[i]);
    if (centers) intercepts.push_back(-smoothing.centers[i] / smoothing.factors[i]);
  }
  const Ints shape = layer.inputs[0].view.shape;
  layer.opcode = centers ? cmdq::Opcode::kMulAdd : cmdq::Opcode::kMul;
  layer.inputs.push_back(
      add_vector(ir, layer.name + "#slopes", slopes, shape, {cmdq::Type::kFloat16}));
  if (!centers) return;
  layer.inputs.push_back(
      add_vector(ir, layer.name + "#intercepts", intercepts, shape, {cmdq::Type::kFloat16}));
}

void add_to_bias(Ir& ir, Layer& layer, std::vector<float> offsets) {
  layer.inputs.resize(3);
  if (const Ref& bias = layer.inputs[2]) {
    const std::vector<float> values = ir.tensors[bias.tensor].data.to_vector<float>();
    for (int64_t i = 0; i < std::ssize(offsets); ++i) offsets[i] += values[bias.view.locate(i)];
  }
  layer.inputs[2] = add_vector(ir, layer.name + "#bias", offsets, {std::ssize(offsets)});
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
  parts_ = compare_parts(ir, calibration_);
  assign_types(ir, qconfig_, calibration_, parts_);
  for (const IrPort& port : ir.inputs) {
    IrTensor& input = ir.tensors[port.tensor];
    if (needs_scale(input)) input.format = calibrated(ir, {port.tensor}, input.format.type);
  }

  conversions_.clear();
  scaled_by_row_.clear();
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
  Progress progress("quantizing", originals.size());
  for (Layer layer : originals) {
    const Smoothing smoothing = choose_smoothing(ir, layer, producers);
    widen_for_unlike_rows(ir, layer, smoothing);
    Ref row_scales;
    if (wants_row_scales(layer, smoothing))
      std::tie(layer.inputs[0], row_scales) = scaled_by_row(ir, layer, smoothing);
    for (size_t i = 0; i < layer.inputs.size() && !row_scales; ++i) {
      if (is_multiplied(layer, i))
        layer.inputs[i] = converted(ir, layer, layer.inputs[i], smoothing);
    }
    if (is_multiplied(layer, 0)) {
      layer.activation_bits = ir.tensors[layer.inputs[0].tensor].format.bits();
      check_width(layer.activation_bits, hardware_.widths.activation,
                  fmt::format("the input of layer '{}'", layer.name));
    }
    if (ir.weights_of(layer)) pack_weights(ir, layer, smoothing);
    if (row_scales) layer.inputs.push_back(row_scales);
    if (layer.kind == Layer::Kind::kAttention) annotate_attention(ir, layer, caches);
    caches += layer.attention.cache_tokens > 0;
    scale_output(ir, layer);
    ir.layers.push_back(std::move(layer));
    progress.advance();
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
    return values.best_format(type, calibration_.method());
  }
  const Statistics* seen = statistics_of(ir, ref);
  return seen ? seen->values.best_format(type, calibration_.method())
              : format_covering(type, -1, 1);
}

void QuantizationAnnotator::scale_output(Ir& ir, Layer& layer) {
  IrTensor& output = ir.tensors[layer.output];
  if (!needs_scale(output)) return;
  const Format& input = ir.tensors[layer.inputs[0].tensor].format;
  const bool only_picks =
      (layer.kind == Layer::Kind::kCopy && layer.op_type != "CONCAT") ||
      (layer.kind == Layer::Kind::kWindow && layer.opcode == cmdq::Opcode::kMaxPool);
  if (only_picks && input.type == output.format.type) {
    output.format = input;
    return;
  }
  const Statistics* seen = statistics_of(ir, {layer.output});
  // A made-up range keeps to the clamp as a real one would, since that decides what the clamp
  // costs.
  output.format = seen ? seen->values.best_format(output.format.type, calibration_.method())
                       : format_covering(output.format.type, std::max(layer.clamp.low, -1.f),
                                         std::min(layer.clamp.high, 1.f));
  if (seen) layer.activation_error = seen->values.relative_error(output.format);
}

Smoothing QuantizationAnnotator::choose_smoothing(const Ir& ir, const Layer& layer,
                                                  const std::vector<const Layer*>& producers) {
  const Ref& input = layer.inputs[0];
  const InputStatistics* seen = calibration_.input_of(layer.statistic);
  const bool has_weights = layer.kind == Layer::Kind::kGemm || layer.kind == Layer::Kind::kConv;
  if (has_weights && layer.activation_bits < 32 && parts_[input.tensor].are_joined_unlike() &&
      seen && std::ssize(seen->low) == input.view.shape.back() &&
      !ir.tensors[input.tensor].given_format && !ir.tensors[layer.inputs[1].tensor].given_scales) {
    return equalizing_for(*seen);
  }
  if (!wants_smoothing(ir, layer, producers)) return {};
  const Ref& weights = layer.inputs[1];
  return smoothing_for(statistics_of(ir, {input.tensor}), input.view.shape.back(),
                       seen && layer.weight_bits < 8
                           ? sizes_by_input(ir.tensors[weights.tensor], weights.view)
                           : std::vector<float>());
}

// A TE has one scale for all that it reads, and weights make up for unlike channels only. Parts
// that differ in some other way, such as the tokens of two sources, need more bits.
void QuantizationAnnotator::widen_for_unlike_rows(const Ir& ir, Layer& layer,
                                                  const Smoothing& smoothing) const {
  static constexpr int kWide = 16;
  constexpr float kMostSpread = 32;  // That leaves the small part three bits of eight.
  const auto offers = [](const std::vector<int>& widths) {
    return std::ranges::count(widths, kWide);
  };
  if (layer.activation_bits >= kWide || layer.kind == Layer::Kind::kAttention ||
      !offers(hardware_.widths.activation) ||
      (layer.kind == Layer::Kind::kMatMul && !offers(hardware_.widths.weight))) {
    return;
  }
  const float evened = smoothing ? 1 / std::ranges::min(smoothing.factors) : 1;
  for (size_t i = 0; is_multiplied(layer, i); ++i) {
    const Ref& input = layer.inputs[i];
    const bool reads_all = input.view.numel() >= ir.tensors[input.tensor].numel();
    if (reads_all && parts_[input.tensor].spread / evened > kMostSpread)
      layer.activation_bits = kWide;
  }
}

Ref QuantizationAnnotator::converted(Ir& ir, const Layer& reader, const Ref& input,
                                     const Smoothing& smoothing) {
  const cmdq::Type type = type_of_width(reader.activation_bits);
  const IrTensor& source = ir.tensors[input.tensor];
  const bool usable =
      source.format.type == type || (cmdq::is_float(type) && source.format.is_float());
  if (source.given_format || (usable && !smoothing)) return input;
  const auto [known, is_new] =
      conversions_.try_emplace({input.tensor, input.view, type, smoothing});
  if (!is_new) return known->second;

  // The result lies as its source does, so that the conversion reads it in place.
  const std::vector<int> order =
      smoothing ? graph::axis_range(0, input.view.rank()) : input.view.storage_order();
  const View stored = input.view.permuted(order);
  Layer layer{.name = reader.name + "#quantize",
              .op_type = "QUANTIZE",
              .inputs = {input.with(stored)},
              .column_axes = smoothing ? 1 : stored.axes_within(source.cols),
              .activation_bits = reader.activation_bits};
  const Format format = smoothing ? format_covering(type, smoothing.low, smoothing.high)
                                  : calibrated(ir, input, type);
  if (smoothing) {
    make_smoothing_layer(ir, layer, smoothing);
  } else if (const Statistics* seen = calibration_.find(input.statistic);
             seen && !format.is_float()) {
    layer.activation_error = seen->values.relative_error(format);
  }
  const Ref result = add_conversion(ir, std::move(layer), format, stored.shape);
  return known->second = {result.tensor, result.view.permuted(inverse_permutation(order)),
                          input.statistic};
}

Ref QuantizationAnnotator::add_conversion(Ir& ir, Layer layer, Format format, const Ints& shape) {
  while (names_[layer.name]++ > 0) layer.name += '\'';
  const int64_t cols = product(std::span(shape).last(layer.column_axes));
  layer.output =
      ir.add({.name = layer.name, .rows = product(shape) / cols, .cols = cols, .format = format});
  return {ir.layers.emplace_back(std::move(layer)).output, View::dense(shape)};
}

// In a trained transformer a few tokens are far larger than the rest, and would set the range. Once
// one layer shows that, later ones get the benefit of the doubt.
bool QuantizationAnnotator::wants_row_scales(const Layer& layer, const Smoothing& smoothing) const {
  const float least_share = scaled_by_row_.empty() ? 0.25f : 0.45f;
  const InputStatistics* seen = calibration_.input_of(layer.statistic);
  return !smoothing.centers.empty() && seen && share_of_usual_row(*seen, smoothing) < least_share;
}

// The smoothed input over the peak of each row, and those peaks.
std::pair<Ref, Ref> QuantizationAnnotator::scaled_by_row(Ir& ir, const Layer& reader,
                                                         const Smoothing& smoothing) {
  const Ref& input = reader.inputs[0];
  const cmdq::Type type = type_of_width(reader.activation_bits);
  const auto [known, is_new] =
      scaled_by_row_.try_emplace({input.tensor, input.view, type, smoothing});
  if (!is_new) return known->second;
  const auto step = [&](const char* name, cmdq::Opcode opcode, std::vector<Ref> inputs) {
    return Layer{.name = reader.name + name,
                 .op_type = "QUANTIZE",
                 .inputs = std::move(inputs),
                 .opcode = opcode,
                 .activation_bits = reader.activation_bits};
  };
  const Ints& shape = input.view.shape;
  Ints column = shape;
  column.back() = 1;
  Layer smooth = step("#smooth", cmdq::Opcode::kMulAdd, {input});
  make_smoothing_layer(ir, smooth, smoothing);
  const bool is_wide = ir.tensors[input.tensor].format.type == cmdq::Type::kFloat32;
  const Ref even = add_conversion(ir, std::move(smooth),
                                  {is_wide ? cmdq::Type::kFloat32 : cmdq::Type::kFloat16}, shape);
  const Ref peaks =
      add_conversion(ir, step("#peaks", cmdq::Opcode::kReduceAbsMax, {even}), {}, column);
  const Ref levels = add_conversion(
      ir,
      step("#quantize", cmdq::Opcode::kDiv, {even, peaks.with(broadcast_view(peaks.view, shape))}),
      {type, 1.f / cmdq::highest(type)}, shape);
  return known->second = {levels, peaks.with(View::dense({product(column)}))};
}

void QuantizationAnnotator::pack_weights(Ir& ir, Layer& layer, const Smoothing& smoothing) {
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

  const InputStatistics* seen = on_te ? calibration_.input_of(layer.statistic) : nullptr;
  const bool channels_last = layer.kind == Layer::Kind::kWindow;
  const PackedWeights packed = pool_.pack(ir.tensors[weights.tensor],
                                          {.view = weights.view,
                                           .type = type_of_width(layer.weight_bits),
                                           .group_size = group,
                                           .smoothing = smoothing,
                                           .channels_last = channels_last,
                                           .takes_zero_points = on_te},
                                          seen ? &seen->moments : nullptr);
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
  layer.zero_points =
      add_matrix("#zero_points", packed.groups, n, {packed.zero_point_type}, packed.zero_points);
  if (!smoothing.centers.empty()) add_to_bias(ir, layer, packed.offsets);
}

void QuantizationAnnotator::annotate_attention(Ir& ir, Layer& layer, size_t cache_index) {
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
    caches_.push_back(choose_cache(ir, layer));
  }
  const auto& [cached_heads, key_factors] = caches_[cache_index];
  attention.cache = cached_heads;
  if (key_factors.numel() > 0) {
    attention.key_factors = ir.add({.name = layer.name + "#key_factors",
                                    .kind = IrTensor::Kind::kConstant,
                                    .rows = heads,
                                    .cols = key_factors.shape()[1],
                                    .format = {cmdq::Type::kFloat16},
                                    .address = pool_.add(key_factors, cmdq::Type::kFloat16)});
  }
  layer.weight_bits = attention.cache[0].key.bits();
}

QuantizationAnnotator::Cache QuantizationAnnotator::choose_cache(const Ir& ir, const Layer& layer) {
  constexpr int64_t kLeastSizeForRanges = 32;  // In a shorter row, a range takes what is saved.
  const int64_t heads = layer.inputs[1].view.shape[1], size = layer.inputs[1].view.shape[3];
  const Format& query = ir.tensors[layer.inputs[0].tensor].format;
  Cache cache;
  std::vector<float> factors;
  for (int head = 0; head < heads; ++head) {
    const cmdq::Type type = type_of_width(*qconfig_.widths_of(layer.name, head).kv);
    const auto seen_in = [&](const Ref& ref) {
      const Statistics* seen = cmdq::is_float(type) ? nullptr : statistics_of(ir, ref);
      return seen && std::ssize(seen->heads) == heads ? &seen->heads[head] : nullptr;
    };
    const auto format_of = [&](const Ref& ref, cmdq::Type as) {
      const Statistics* seen = cmdq::is_float(as) ? nullptr : seen_in(ref);
      return seen ? seen->values.best_format(as, calibration_.method()) : calibrated(ir, ref, as);
    };
    const Smoothing evening = evening_for_keys(seen_in(layer.inputs[1]), size);
    factors.insert(factors.end(), evening.factors.begin(), evening.factors.end());
    if (cmdq::bits_of(type) >= 8 || size < kLeastSizeForRanges) {
      cache.heads.push_back({format_of(layer.inputs[1], type), format_of(layer.inputs[2], type)});
      continue;
    }
    const Format levels{type, 1, int32_t(cmdq::lowest(type))};
    cache.heads.push_back(
        {.key = levels,
         .value = levels,
         .restored = {
             {query.is_float() ? query : format_covering(query.type, evening.low, evening.high),
              format_of(layer.inputs[2], query.type)}}});
  }
  if (std::ranges::any_of(cache.heads,
                          [](const CachedHead& head) { return head.restored.has_value(); }))
    cache.key_factors = Tensor::of({heads, size}, factors);
  return cache;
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
