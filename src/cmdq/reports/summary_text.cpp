#include "cmdq/reports/summary_text.h"

#include <cmath>

#include "cmdq/format/json_writer.h"

namespace sluice::cmdq {
namespace {

double fraction(double part, double whole) { return whole > 0 ? part / whole : 0; }

double milliseconds(double cycles, const Hardware& hardware) {
  return cycles / (1e3 * hardware.clock_mhz);
}

double tokens_per_second(const Summary& summary, const Hardware& hardware) {
  return fraction(1e3 * summary.decode_steps, milliseconds(summary.decode.cycles, hardware));
}

void write_totals(JsonWriter& json, const Totals& totals) {
  json.field("cycles_total", totals.cycles).key("roofline_cycles");
  totals.roofline_cycles ? json.value(std::llround(*totals.roofline_cycles)) : json.value(nullptr);
  json.field("macs", totals.macs).field("commands", totals.commands);
  json.field("dram_bytes_read", totals.dram_bytes_read);
  json.field("dram_bytes_write", totals.dram_bytes_write);
  json.field("dram_bytes_aligned", totals.dram_bytes_aligned);
  json.key("kv_cache").object([&] {
    json.field("bytes_read", totals.kv_bytes_read).field("bytes_written", totals.kv_bytes_written);
  });
}

void write_engines(JsonWriter& json, const std::vector<int64_t>& busy, int64_t cycles) {
  json.object([&] {
    json.key("per_engine").array([&] {
      for (size_t id = 0; id < busy.size(); ++id) {
        json.object([&] {
          json.field("id", id)
              .field("utilization", fraction(busy[id], cycles))
              .field("active_cycles", busy[id]);
        });
      }
    });
  });
}

void write_generation(JsonWriter& json, const Summary& summary, const Hardware& hardware) {
  json.key("tokens").object([&] {
    json.field("prefill_tokens", summary.prompt_tokens)
        .field("decode_tokens", summary.decode_steps);
    json.field("prefill_latency_cycles", summary.prefill.cycles);
    json.field("avg_decode_latency_cycles", fraction(summary.decode.cycles, summary.decode_steps));
  });
  json.field("time_to_first_token_ms", milliseconds(summary.prefill.cycles, hardware));
  json.key("tokens_per_second");
  summary.decode_steps ? json.value(tokens_per_second(summary, hardware)) : json.value(nullptr);
  json.key("prefill").object([&] { write_totals(json, summary.prefill); });
  json.key("decode").object([&] { write_totals(json, summary.decode); });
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

void write_summary_fields(JsonWriter& json, const Summary& summary, const Workload& workload) {
  const Totals& total = summary.total;
  write_totals(json, total);
  json.field("hardware", workload.hardware().name);
  json.field("milliseconds", milliseconds(total.cycles, workload.hardware()));
  json.field("bound", total.bound(workload.hardware()));
  json.key("dma").object([&] {
    json.field("utilization", fraction(summary.dma_cycles, total.cycles));
    json.field("bandwidth_utilization", fraction(total.dram_cycles, total.cycles));
    json.field("max_concurrent_transfers", summary.max_concurrent_transfers);
  });
  write_engines(json.key("te"), summary.te_cycles, total.cycles);
  write_engines(json.key("ve"), summary.ve_cycles, total.cycles);
  write_engines(json.key("move"), {total.move_cycles}, total.cycles);
  if (workload.generates()) write_generation(json, summary, workload.hardware());
}

std::string summary_json(const Summary& summary, const Workload& workload,
                         const std::optional<std::vector<int64_t>>& tokens) {
  return json_text([&](JsonWriter& json) {
    json.object([&] {
      write_summary_fields(json, summary, workload);
      if (workload.generates()) json.field("generated_tokens", tokens);
    });
  });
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
                             milliseconds(total.cycles, hardware), over_roofline(total)));
  line("MACs", with_commas(total.macs));
  line("DRAM", fmt::format("{} bytes read, {} written", with_commas(total.dram_bytes_read),
                           with_commas(total.dram_bytes_write)));
  line("busy", fmt::format("TE {:.1f}%, VE {:.1f}%, moves {:.1f}%, DRAM {:.1f}%",
                           percent(total.te_cycles, hardware.num_te),
                           percent(total.ve_cycles, hardware.num_ve), percent(total.move_cycles, 1),
                           percent(total.dram_cycles, 1)));
  if (total.kv_bytes_read || total.kv_bytes_written) {
    line("KV cache", fmt::format("{} bytes read, {} written", with_commas(total.kv_bytes_read),
                                 with_commas(total.kv_bytes_written)));
  }
  if (!workload.generates()) return text;
  line("first token",
       fmt::format("{:.4g} ms for a prompt of {}{}", milliseconds(summary.prefill.cycles, hardware),
                   summary.prompt_tokens, over_roofline(summary.prefill)));
  if (summary.decode_steps) {
    line("decode",
         fmt::format("{:.1f} tokens a second over {} steps{}", tokens_per_second(summary, hardware),
                     summary.decode_steps, over_roofline(summary.decode)));
  }
  return text;
}

}  // namespace sluice::cmdq
