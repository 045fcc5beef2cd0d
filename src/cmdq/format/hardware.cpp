#include "cmdq/format/hardware.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <variant>

#include "cmdq/format/operand.h"
#include "support/document.h"
#include "support/error.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kHardwareVersion = 1;
constexpr std::string_view kPresets[] = {"edge", "reference", "systolic-ws", "systolic-os"};
constexpr std::string_view kDataflows[] = {"ideal", "weight_stationary", "output_stationary"};
constexpr std::string_view kDmaRules[] = {"max", "sum", "bus"};
constexpr std::string_view kWidthNames[] = {"2", "4", "8", "16", "32"};

struct Setting {
  std::string_view section, name;
  std::variant<int64_t*, double*, bool*, DmaRule*, Contention*, Dataflow*, WidthFactors*,
               std::vector<int>*>
      value;
  double low = 0, high = 1 << 24;
};

constexpr double kSlowestRate = 1. / 1024;

// Every key of a hardware file, bound to its member.
std::vector<Setting> settings_of(Hardware& hardware) {
  auto& [name, num_te, num_ve, num_dma, clock_mhz, spm, dma, te, ve, widths, host, energy, area] =
      hardware;
  return {
      {"npu", "num_te", &num_te, 1, 1024},
      {"npu", "num_ve", &num_ve, 1, 1024},
      {"npu", "num_dma", &num_dma, 1, 64},
      {"npu", "clock_mhz", &clock_mhz, kSlowestRate},
      {"spm", "num_banks", &spm.num_banks, 1, 4096},
      {"spm", "bank_size_bytes", &spm.bank_size_bytes, 1, 1 << 28},
      {"spm", "spm_alignment_bytes", &spm.spm_alignment_bytes, 1},
      {"spm", "move_bytes_per_cycle", &spm.move_bytes_per_cycle, kSlowestRate},
      {"spm", "bank_bytes_per_cycle", &spm.bank_bytes_per_cycle},
      {"dma", "bus_width_bytes", &dma.bus_width_bytes, 1},
      {"dma", "dram_burst_cycles", &dma.dram_burst_cycles, 0, 4096},
      {"dma", "dram_burst_length", &dma.dram_burst_length, 1},
      {"dma", "peak_bw_bytes_per_cycle", &dma.peak_bw_bytes_per_cycle, kSlowestRate},
      {"dma", "dram_capacity_bytes", &dma.dram_capacity_bytes, 0, 0x1p56},
      {"dma", "alignment_bytes", &dma.alignment_bytes, 1, 1 << 16},
      {"dma", "spm_conflict_cycles", &dma.spm_conflict_cycles},
      {"dma", "t_setup", &dma.t_setup},
      {"dma", "max_in_flight", &dma.max_in_flight, 1, 64},
      {"dma", "hops", &dma.hops},
      {"dma", "hop_latency_cycles", &dma.hop_latency_cycles},
      {"dma", "rule", &dma.rule},
      {"dma", "contention", &dma.contention},
      {"te", "macs_per_cycle_base", &te.macs_per_cycle_base, kSlowestRate, 0x1p32},
      {"te", "init_latency_cycles", &te.init_latency_cycles},
      {"te", "finalize_latency_cycles", &te.finalize_latency_cycles},
      {"te", "array_k", &te.array_k, 1, 1 << 16},
      {"te", "array_n", &te.array_n, 1, 1 << 16},
      {"te", "dataflow", &te.dataflow},
      {"te", "double_buffered_weights", &te.double_buffered_weights},
      {"te", "weight_factor", &te.weight_factor, kSlowestRate},
      {"te", "activation_factor", &te.activation_factor, kSlowestRate},
      {"ve", "lanes", &ve.lanes, 1},
      {"ve", "ops_per_lane_factor", &ve.ops_per_lane_factor, kSlowestRate},
      {"ve", "init_cycles", &ve.init_cycles},
      {"ve", "finalize_cycles", &ve.finalize_cycles},
      {"ve", "reduction_pipeline_latency", &ve.reduction_pipeline_latency},
      {"ve", "sfu_latency_exp", &ve.sfu_latency_exp},
      {"ve", "sfu_latency_rsqrt", &ve.sfu_latency_rsqrt},
      {"ve", "sfu_latency_gelu", &ve.sfu_latency_gelu},
      {"ve", "pipelined_rows", &ve.pipelined_rows},
      {"ve", "width_factor", &ve.width_factor, kSlowestRate},
      {"widths", "weight", &widths.weight},
      {"widths", "activation", &widths.activation},
      {"widths", "kv", &widths.kv},
      {"host", "host_latency_cycles", &host.host_latency_cycles, 0, 1 << 30},
      {"host", "host_bytes_per_cycle", &host.host_bytes_per_cycle, kSlowestRate},
      {"energy", "multiply_pj", &energy.multiply_pj},
      {"energy", "accumulate_pj", &energy.accumulate_pj},
      {"energy", "float_mac_pj", &energy.float_mac_pj},
      {"energy", "vector_op_pj", &energy.vector_op_pj},
      {"energy", "spm_pj_per_byte", &energy.spm_pj_per_byte},
      {"energy", "dram_pj_per_byte", &energy.dram_pj_per_byte},
      {"energy", "leakage_mw_per_mm2", &energy.leakage_mw_per_mm2},
      {"area", "mac_um2", &area.mac_um2},
      {"area", "lane_um2", &area.lane_um2},
      {"area", "spm_um2_per_byte", &area.spm_um2_per_byte},
  };
}

// The names under `widths` are those of a QConfig too, so they alone need their section.
bool is_named(const Setting& setting, std::string_view key) {
  return (key == setting.name && setting.section != "widths") ||
         key == fmt::format("{}.{}", setting.section, setting.name);
}

struct SettingReader {
  const Setting& setting;
  Value given;

  void operator()(int64_t* value) const {
    *value = given.integer(int64_t(setting.low), int64_t(setting.high));
  }
  void operator()(double* value) const {
    *value = given.number();
    if (*value < setting.low || *value > setting.high)
      given.refuse(fmt::format("expected a number from {:g} to {:g}, not {}", setting.low,
                               setting.high, *value));
  }
  void operator()(Dataflow* value) const { *value = Dataflow(given.choice(kDataflows)); }
  void operator()(bool* value) const { *value = given.boolean(); }
  void operator()(DmaRule* value) const { *value = DmaRule(given.choice(kDmaRules)); }
  void operator()(Contention* value) const { *value = Contention(given.choice(kContentionNames)); }

  void operator()(WidthFactors* factors) const {
    given.allow_keys(kWidthNames);
    for (const Value& factor : given.members()) {
      if (factor.number() < setting.low || factor.number() > 1024)
        factor.refuse(fmt::format("expected a number from {:g} to 1024", setting.low));
      factors->values[std::ranges::find(kWidthNames, factor.key()) - kWidthNames] = factor.number();
    }
  }

  void operator()(std::vector<int>* widths) const {
    widths->clear();
    for (const Value& width : given.is_array() ? given.items() : std::vector{given}) {
      if (!std::has_single_bit(uint64_t(width.integer(2, 32))))
        width.refuse(fmt::format("{} is not one of 2, 4, 8, 16 and 32", width.integer()));
      widths->push_back(width.integer());
    }
    if (widths->empty()) given.refuse("expected at least one width");
  }
};

struct SettingWriter {
  Json operator()(auto* value) const { return *value; }
  Json operator()(double* value) const {
    return *value == std::trunc(*value) ? Json(int64_t(*value)) : Json(*value);
  }
  Json operator()(Dataflow* value) const { return kDataflows[int(*value)]; }
  Json operator()(DmaRule* value) const { return kDmaRules[int(*value)]; }
  Json operator()(Contention* value) const { return kContentionNames[int(*value)]; }
  Json operator()(WidthFactors* factors) const {
    Json by_width;
    for (size_t i = 0; i < factors->values.size(); ++i)
      by_width[std::string(kWidthNames[i])] = factors->values[i];
    return by_width;
  }
};

// An array of one row or one column, as `reference` has, stands for one of no shape.
void take_rate_from_array(Hardware::Te& te) {
  if (te.array_k > 1 && te.array_n > 1) te.macs_per_cycle_base = double(te.array_k * te.array_n);
}

// Sections may be left out, since no two keys share a name.
void read_settings(const Value& root, Hardware& hardware) {
  const std::vector<Setting> settings = settings_of(hardware);
  std::vector<std::string_view> top{"version", "name", "base", "stamp"};
  std::map<std::string_view, std::vector<std::string_view>> sections;
  for (const Setting& setting : settings) {
    if (!sections.contains(setting.section)) top.push_back(setting.section);
    sections[setting.section].push_back(setting.name);
    if (is_named(setting, setting.name)) top.push_back(setting.name);
  }
  root.allow_keys(top);
  for (const auto& [section, names] : sections) root[section].allow_keys(names);

  for (const Setting& setting : settings) {
    const Value inner = root[setting.section][setting.name], outer = root[setting.name];
    if (inner.exists() && outer.exists())
      outer.refuse(fmt::format("it is given under '{}' too", setting.section));
    const Value given = inner.exists() ? inner : outer;
    if (given.exists()) std::visit(SettingReader{setting, given}, setting.value);
  }
  if (!root["macs_per_cycle_base"] && !root["te"]["macs_per_cycle_base"])
    take_rate_from_array(hardware.te);
}

Hardware preset_named(std::string_view name) {
  if (name == "reference") return reference_hardware();
  Hardware hardware = edge_hardware();
  if (name == "edge") return hardware;
  hardware.name = name;
  hardware.num_te = 1;
  hardware.te.dataflow =
      name == "systolic-ws" ? Dataflow::kWeightStationary : Dataflow::kOutputStationary;
  hardware.te.init_latency_cycles = hardware.te.finalize_latency_cycles =
      0;  // It fills and drains.
  return hardware;
}

}  // namespace

void Hardware::check_dram_holds(int64_t bytes) const {
  if (dma.dram_capacity_bytes > 0 && bytes > dma.dram_capacity_bytes) {
    fail("the program needs {} bytes of DRAM, but the hardware's dram_capacity_bytes is {}", bytes,
         dma.dram_capacity_bytes);
  }
}

Hardware reference_hardware() { return {}; }

Hardware edge_hardware() {
  Hardware edge{.name = "edge"};
  edge.dma.dram_burst_cycles = 0;  // Only the peak bandwidth limits DRAM.
  edge.dma.spm_conflict_cycles = 0;
  edge.dma.t_setup = 40;
  edge.dma.max_in_flight = 4;
  edge.te.array_k = edge.te.array_n = 64;
  edge.ve.sfu_latency_exp = edge.ve.sfu_latency_rsqrt = edge.ve.sfu_latency_gelu = 8;
  edge.ve.pipelined_rows = true;
  return edge;
}

Hardware parse_hardware(std::string_view text, const std::string& origin) {
  const Document document = Document::parse(text, origin);
  const Value root = document.root();
  root["version"].refuse_newer_than(kHardwareVersion);
  Hardware hardware = preset_named(root["base"] ? kPresets[root["base"].choice(kPresets)] : "edge");
  hardware.name = root["name"] ? root["name"].text() : "custom";
  read_settings(root, hardware);
  return hardware;
}

Hardware load_hardware(const std::string& preset_or_path) {
  if (std::ranges::count(kPresets, preset_or_path)) return preset_named(preset_or_path);
  if (std::error_code ignored; !std::filesystem::exists(preset_or_path, ignored))
    fail("hardware '{}' is not {} or a file", preset_or_path, fmt::join(kPresets, ", "));
  return parse_hardware(read_file(preset_or_path, Document::kMaxBytes), preset_or_path);
}

Json hardware_json(const Hardware& hardware) {
  Hardware copy = hardware;
  Json file{{"version", kHardwareVersion}, {"name", hardware.name}};
  for (const Setting& setting : settings_of(copy))
    file[std::string(setting.section)][std::string(setting.name)] =
        std::visit(SettingWriter{}, setting.value);
  return file;
}

void set_hardware_key(Hardware& hardware, std::string_view key, std::string_view value) {
  std::vector<std::string_view> names;
  for (const Setting& setting : settings_of(hardware)) {
    names.push_back(setting.name);
    if (!is_named(setting, key)) continue;
    const Document document = Document::parse(value, std::string(key));
    Hardware::Te& te = hardware.te;
    const bool follows_array = te.macs_per_cycle_base == double(te.array_k * te.array_n);
    std::visit(SettingReader{setting, document.root()}, setting.value);
    if (follows_array && setting.name.starts_with("array_")) take_rate_from_array(te);
    return;
  }
  fail("unknown hardware key '{}'{}", key, suggestion(key.substr(key.find('.') + 1), names));
}

}  // namespace sluice::cmdq
