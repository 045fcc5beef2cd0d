#include "cmdq/reports/summary_text.h"

#include <fmt/format.h>

#include <cmath>

namespace sluice::cmdq {
namespace {

double fraction(double part, double whole) { return whole > 0 ? part / whole : 0; }

double tokens_per_second(const Summary& summary, const Hardware& hardware) {
  return fraction(1e3 * summary.decode_steps * summary.batch,
                  hardware.milliseconds(summary.decode.cycles));
}

Json totals_json(const Totals& totals) {
  return {{"cycles_total", totals.cycles},
          {"roofline_cycles",
           totals.roofline_cycles ? Json(std::llround(*totals.roofline_cycles)) : Json()},
          {"macs", totals.macs},
          {"commands", totals.commands},
          {"dram_bytes_read", totals.dram_bytes_read},
          {"dram_bytes_write", totals.dram_bytes_write},
          {"dram_bytes_aligned", totals.dram_bytes_aligned},
          {"kv_cache",
           {{"bytes_read", totals.kv_bytes_read}, {"bytes_written", totals.kv_bytes_written}}},
          {"energy_joules", totals.energy.total() / 1e6},
          {"energy_uj", totals.energy.total()},
          {"energy",
           {{"te_uj", totals.energy.te},
            {"ve_uj", totals.energy.ve},
            {"spm_uj", totals.energy.spm},
            {"dram_uj", totals.energy.dram},
            {"leakage_uj", totals.energy.leakage}}}};
}

Json layers_figures(const Summary& summary, const Hardware& hardware) {
  Json layers = Json::array();
  for (const auto& [layer, totals] : summary.layers) {
    Json& fields = layers.emplace_back(Json{{"name", layer ? Json(layer->name) : Json()},
                                            {"op_type", layer ? layer->op_type : ""},
                                            {"te_cycles", totals.te_cycles},
                                            {"ve_cycles", totals.ve_cycles},
                                            {"bound", totals.bound(hardware)}});
    fields.update(totals_json(totals));
  }
  return layers;
}

Json engines_json(const std::vector<int64_t>& busy, int64_t cycles) {
  Json engines;
  for (size_t id = 0; id < busy.size(); ++id) {
    engines.push_back(
        {{"id", id}, {"utilization", fraction(busy[id], cycles)}, {"active_cycles", busy[id]}});
  }
  return {{"per_engine", engines}};
}

Json generation_json(const Summary& summary, const Hardware& hardware) {
  return {{"tokens",
           {{"prefill_tokens", summary.prompt_tokens},
            {"decode_tokens", summary.decode_steps},
            {"prefill_latency_cycles", summary.prefill.cycles},
            {"avg_decode_latency_cycles", fraction(summary.decode.cycles, summary.decode_steps)}}},
          {"time_to_first_token_ms", hardware.milliseconds(summary.prefill.cycles)},
          {"tokens_per_second",
           summary.decode_steps ? Json(tokens_per_second(summary, hardware)) : Json()},
          {"prefill", totals_json(summary.prefill)},
          {"decode", totals_json(summary.decode)}};
}

std::string with_commas(int64_t number) {
  std::string digits = fmt::to_string(number);
  for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

std::string over_roofline(const Totals& totals) {
  if (!totals.roofline_cycles || *totals.roofline_cycles <= 0) return {};
  return fmt::format(", {:.3f}x the roofline", totals.cycles / *totals.roofline_cycles);
}

}  // namespace

Json summary_fields(const Summary& summary, const Workload& workload) {
  const Hardware& hardware = workload.hardware();
  const Totals& total = summary.total;
  Json fields = totals_json(total);
  fields["hardware"] = hardware.name;
  fields["milliseconds"] = hardware.milliseconds(total.cycles);
  const Area area = area_of(hardware);
  fields["area_mm2"] = area.total();
  fields["area"] = {{"te_mm2", area.te}, {"ve_mm2", area.ve}, {"spm_mm2", area.spm}};
  fields["bound"] = total.bound(hardware);
  fields["bank_conflict_cycles"] = summary.bank_conflict_cycles;
  fields["host"] = {{"calls", total.host_calls},
                    {"bytes", total.host_bytes},
                    {"active_cycles", total.host_cycles}};
  fields["dma"] = {{"utilization", fraction(summary.dma_cycles, total.cycles)},
                   {"bandwidth_utilization", fraction(total.dram_cycles, total.cycles)},
                   {"max_concurrent_transfers", summary.max_concurrent_transfers}};
  fields["te"] = engines_json(summary.te_cycles, total.cycles);
  fields["ve"] = engines_json(summary.ve_cycles, total.cycles);
  fields["move"] = engines_json({total.move_cycles}, total.cycles);
  if (workload.generates()) fields.update(generation_json(summary, hardware));
  return fields;
}

std::string summary_json(const Summary& summary, const Workload& workload,
                         const std::vector<Tokens>& tokens) {
  Json fields = summary_fields(summary, workload);
  if (workload.generates())
    fields["generated_tokens"] = tokens.empty()       ? Json()
                                 : tokens.size() == 1 ? Json(tokens[0])
                                                      : Json(tokens);
  fields["layers"] = layers_figures(summary, workload.hardware());
  return json_text(fields) + "\n";
}

std::string summary_text(const Summary& summary, const Workload& workload) {
  const Hardware& hardware = workload.hardware();
  const Totals& total = summary.total;
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<12} {}\n", label, value);
  };
  const auto percent = [&](int64_t busy, int64_t engines) {
    return 100 * fraction(busy, double(engines) * total.cycles);
  };
  line("cycles", fmt::format("{} on {} ({:.4g} ms){}", with_commas(total.cycles), hardware.name,
                             hardware.milliseconds(total.cycles), over_roofline(total)));
  line("MACs", with_commas(total.macs));
  line("DRAM", fmt::format("{} bytes read, {} written", with_commas(total.dram_bytes_read),
                           with_commas(total.dram_bytes_write)));
  line("busy", fmt::format("TE {:.1f}%, VE {:.1f}%, moves {:.1f}%, DRAM {:.1f}%",
                           percent(total.te_cycles, hardware.num_te),
                           percent(total.ve_cycles, hardware.num_ve), percent(total.move_cycles, 1),
                           percent(total.dram_cycles, 1)));
  const Energy& energy = total.energy;
  const auto share = [&](double part) { return 100 * fraction(part, energy.total()); };
  line("energy",
       fmt::format("{:.5g} uJ: TE {:.1f}%, VE {:.1f}%, SPM {:.1f}%, DRAM {:.1f}%", energy.total(),
                   share(energy.te), share(energy.ve), share(energy.spm), share(energy.dram)));
  line("area", fmt::format("{:.4g} mm2", area_of(hardware).total()));
  if (total.host_calls) {
    line("host", fmt::format("{} calls move {} bytes in {} cycles; their arithmetic is not timed",
                             total.host_calls, with_commas(total.host_bytes),
                             with_commas(total.host_cycles)));
  }
  if (total.kv_bytes_read || total.kv_bytes_written) {
    line("KV cache", fmt::format("{} bytes read, {} written", with_commas(total.kv_bytes_read),
                                 with_commas(total.kv_bytes_written)));
  }
  if (!workload.generates()) return text;
  line("first token",
       fmt::format("{:.4g} ms for a prompt of {}{}", hardware.milliseconds(summary.prefill.cycles),
                   summary.prompt_tokens, over_roofline(summary.prefill)));
  if (summary.decode_steps) {
    line("decode",
         fmt::format("{:.1f} tokens a second over {} steps{}", tokens_per_second(summary, hardware),
                     summary.decode_steps, over_roofline(summary.decode)));
  }
  return text;
}

}  // namespace sluice::cmdq
