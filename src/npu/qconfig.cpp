#include "npu/qconfig.h"

#include <fnmatch.h>

#include <algorithm>
#include <bit>
#include <filesystem>

#include "support/document.h"
#include "support/error.h"
#include "support/json.h"
#include "support/text.h"

namespace sluice::npu {
namespace {

constexpr int kQConfigVersion = 1;

constexpr std::string_view kLeafNames[] = {"weight", "activation", "kv", "vector", "group_size"};
constexpr std::optional<int> Widths::* kLeaves[] = {
    &Widths::weight, &Widths::activation, &Widths::kv, &Widths::vector, &Widths::group_size};

void read_leaves(const sluice::Value& object, Widths& widths) {
  for (size_t i = 0; i < std::size(kLeaves); ++i) {
    const sluice::Value leaf = object[kLeafNames[i]];
    if (!leaf) continue;
    const int value = static_cast<int>(leaf.integer(0, 1 << 20));
    const bool is_width = value >= 2 && value <= 32 && std::has_single_bit(unsigned(value));
    if (kLeaves[i] != &Widths::group_size && !is_width) {
      leaf.refuse(fmt::format("a width is 2, 4, 8, 16 or 32 bits, not {}", value));
    }
    widths.*kLeaves[i] = value;
  }
}

// "3" or "head_3".
std::optional<int> head_index(std::string_view key) {
  if (key.starts_with("head_")) key.remove_prefix(5);
  const std::optional<int> index = parse_number<int>(key);
  return index >= 0 ? index : std::nullopt;
}

QConfig::Override read_override(const sluice::Value& layer) {
  layer.allow_keys({"weight", "activation", "kv", "vector", "group_size", "heads"});
  QConfig::Override result{std::string(layer.key())};
  read_leaves(layer, result.widths);
  for (const sluice::Value& head : layer["heads"].members()) {
    const std::optional<int> index = head_index(head.key());
    if (!index) head.refuse("a head is named by its number");
    head.allow_keys({"activation", "kv"});
    read_leaves(head, result.heads[*index]);
  }
  return result;
}

QConfig read_qconfig(const Document& document, const std::string& origin) {
  sluice::Value root = document.root();
  root["version"].refuse_newer_than(kQConfigVersion);
  if (root["quantization"]) {
    root.allow_keys({"version", "quantization"});
    root = root["quantization"];
    root["version"].refuse_newer_than(kQConfigVersion);
    if (root["quantization"]) root["quantization"].refuse("it is wrapped twice");
  }
  root.allow_keys(
      {"version", "default", "defaults", "override", "overrides", "layers", "quantization"});

  QConfig qconfig{.origin = origin};
  for (const char* key : {"default", "defaults"}) {
    if (!root[key]) continue;
    root[key].allow_keys(kLeafNames);
    read_leaves(root[key], qconfig.defaults);
  }
  for (const char* key : {"override", "overrides", "layers"}) {
    for (const sluice::Value& layer : root[key].members())
      qconfig.overrides.push_back(read_override(layer));
  }
  return qconfig;
}

bool names_layer(const std::string& pattern, const std::string& layer) {
  if (layer.starts_with(pattern)) {
    const bool at_boundary =
        layer.size() == pattern.size() || pattern.ends_with('/') ||
        std::string_view("/.#").find(layer[pattern.size()]) != std::string_view::npos;
    if (at_boundary) return true;
  }
  return fnmatch(pattern.c_str(), layer.c_str(), 0) == 0;
}

Json leaves_json(const Widths& widths) {
  Json leaves = Json::object();
  for (size_t i = 0; i < std::size(kLeaves); ++i)
    if (const std::optional<int> leaf = widths.*kLeaves[i])
      leaves[std::string(kLeafNames[i])] = *leaf;
  return leaves;
}

std::string_view leaf_name(std::string_view key) {
  return key.starts_with("qconfig.") ? key.substr(8) : key;
}

}  // namespace

void Widths::override_with(const Widths& other) {
  for (const auto leaf : kLeaves) {
    if (other.*leaf) this->*leaf = other.*leaf;
  }
}

bool QConfig::Override::covers(const std::string& layer) const {
  return names_layer(layers, layer) ||
         (layers.starts_with("layer.") && names_layer(layers.substr(6), layer));
}

std::vector<const QConfig::Override*> QConfig::overrides_of(const std::string& layer) const {
  std::vector<const Override*> covering;
  for (const Override& candidate : overrides) {
    if (candidate.covers(layer)) covering.push_back(&candidate);
  }
  std::ranges::stable_sort(covering, {}, [&](const Override* o) {
    return std::pair(o->layers.ends_with(layer), o->layers.size());
  });
  return covering;
}

Widths QConfig::widths_of(const std::string& layer, std::optional<int> head) const {
  Widths widths = defaults;
  const std::vector<const Override*> covering = overrides_of(layer);
  for (const Override* each : covering) widths.override_with(each->widths);
  for (const Override* each : covering) {
    if (head && each->heads.contains(*head)) widths.override_with(each->heads.at(*head));
  }
  return widths;
}

bool QConfig::has_narrow_weights() const {
  const auto is_narrow = [](const Widths& widths) { return widths.weight.value_or(8) < 8; };
  return is_narrow(defaults) || std::ranges::any_of(overrides, is_narrow, &Override::widths);
}

std::string to_json(const QConfig& qconfig) {
  Json layers = Json::object();
  for (const QConfig::Override& each : qconfig.overrides) {
    Json& own = layers[each.layers];
    own.update(leaves_json(each.widths));
    for (const auto& [head, widths] : each.heads)
      own["heads"][std::to_string(head)] = leaves_json(widths);
  }
  const Json file{{"version", kQConfigVersion},
                  {"defaults", leaves_json(qconfig.defaults)},
                  {"layers", layers}};
  return json_text(file, 1) + "\n";
}

QConfig load_qconfig(const std::string& preset_or_path) {
  const std::map<std::string, Widths> presets{
      {"w8a8", {8, 8, 8}}, {"w4a8", {4, 8, 4}}, {"fp32", {32, 32, 32}}};
  std::error_code unknown;
  if (presets.contains(preset_or_path) || !std::filesystem::exists(preset_or_path, unknown)) {
    const auto preset = presets.find(lowercase(preset_or_path));
    if (preset != presets.end()) return {preset->first, preset->second};
    fail("the QConfig '{}' is neither a file nor one of w8a8, w4a8 and fp32", preset_or_path);
  }
  return read_qconfig(Document::read(preset_or_path), preset_or_path);
}

QConfig parse_qconfig(std::string_view text, const std::string& origin) {
  return read_qconfig(Document::parse(text, origin), origin);
}

bool is_qconfig_key(std::string_view key) {
  return std::ranges::count(kLeafNames, leaf_name(key)) > 0;
}

void set_qconfig_key(QConfig& qconfig, std::string_view key, std::string_view value) {
  const std::string text = json_text(Json::object({{leaf_name(key), value}}));
  const Document document = Document::parse_json(text, qconfig.origin);
  document.root().allow_keys(kLeafNames);
  read_leaves(document.root(), qconfig.defaults);
}

}  // namespace sluice::npu
