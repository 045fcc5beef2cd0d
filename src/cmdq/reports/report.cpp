#include "cmdq/reports/report.h"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "cmdq/reports/occupancy.h"
#include "cmdq/reports/summary_text.h"

// Gathers the data. report.js draws it.
namespace sluice::cmdq {
namespace {

constexpr std::string_view kReportPage =
#include "report.html.inc"
    ;
constexpr std::string_view kReportScript =
#include "report.js.inc"
    ;

constexpr int64_t kReportWindows = 2000;
// A run with more commands than this has its short neighbours drawn as one bar.
constexpr int64_t kMostBars = 100'000;

struct Bar {
  int64_t start, end;
  int32_t layer;
  Opcode opcode;
  EntryId id;
  int64_t commands = 1;
};

using Tracks = std::map<std::pair<int, int32_t>, std::vector<Bar>>;  // By engine and lane.

constexpr Engine kTrackOrder[] = {Engine::kTensor, Engine::kVector, Engine::kMove, Engine::kDma,
                                  Engine::kHost};

Tracks tracks_of(const TimedRun& run) {
  const Hardware& hardware = *run.hardware;
  Tracks tracks;
  for (int32_t te = 0; te < hardware.num_te; ++te) tracks[{0, te}];
  for (int32_t ve = 0; ve < hardware.num_ve; ++ve) tracks[{1, ve}];
  const int64_t lanes = hardware.num_te + hardware.num_ve + hardware.transfers_in_flight();
  const int64_t grain =
      std::ssize(run.queue->entries) > kMostBars ? run.timeline.cycles / (kMostBars / lanes) : 0;
  run.for_each_event([&](const Event& event) {
    const auto kind = int(std::ranges::find(kTrackOrder, event.engine()) - kTrackOrder);
    std::vector<Bar>& bars = tracks[{kind, event.interval.lane}];
    const int64_t start = event.interval.start - run.start, end = event.interval.end - run.start;
    if (!bars.empty() && end - bars.back().start <= grain) {
      bars.back().end = end;
      ++bars.back().commands;
    } else {
      bars.push_back({start, end, event.entry.layer, event.entry.opcode, event.id});
    }
  });
  return tracks;
}

Json tracks_json(const TimedRun& run) {
  Json tracks = Json::array();
  for (const auto& [key, track] : tracks_of(run)) {
    Json bars = Json::array();
    for (const Bar& bar : track)
      bars.push_back({bar.start, bar.end - bar.start, bar.layer, bar.opcode, bar.id, bar.commands});
    tracks.push_back({{"engine", name_of(kTrackOrder[key.first])},
                      {"lane", key.second},
                      {"bars", std::move(bars)}});
  }
  return tracks;
}

// The mean level in each window, times `unit`, as whole numbers.
std::vector<int64_t> levels_in(const Histogram& histogram, int64_t cycles, double unit) {
  std::vector<int64_t> levels;
  for (const double sum : histogram.sums()) {
    const int64_t start = std::ssize(levels) * histogram.window();
    levels.push_back(std::llround(sum * unit / std::min(histogram.window(), cycles - start)));
  }
  return levels;
}

Json memory_json(const TimedRun& run) {
  const int64_t cycles = run.timeline.cycles;
  Histogram dram(cycles, kReportWindows);
  run.for_each_event([&](const Event& event) {
    if (event.engine() != Engine::kDma) return;
    const int64_t streams = event.interval.start + event.cost.setup_cycles;
    dram.add(streams - run.start, event.interval.end - run.start, event.cost.bytes);
  });
  Json banks = Json::array();
  for (const Histogram& bank : spm_occupancy(run, kReportWindows))
    banks.push_back(levels_in(bank, cycles, 1));
  return {{"window", dram.window()},
          {"dram_bytes_per_kilocycle", levels_in(dram, cycles, 1000)},
          {"spm_bytes", std::move(banks)}};
}

Json layers_json(const TimedRun& run) {
  const std::vector<Totals> totals = layer_totals(run);
  const Layer none{.name = "(no layer)"};
  Json layers;
  for (size_t i = 0; i < totals.size(); ++i) {
    const Layer& layer = i < run.queue->layers.size() ? run.queue->layers[i] : none;
    const Totals& total = totals[i];
    layers.push_back({{"name", layer.name},
                      {"op", layer.op_type},
                      {"commands", total.commands},
                      {"cycles", total.cycles},
                      {"roofline", json_or_null(total.roofline_cycles)},
                      {"bound", total.bound(*run.hardware)},
                      {"macs", total.macs},
                      {"busy", total.busiest(*run.hardware).first},
                      {"read", total.dram_bytes_read},
                      {"written", total.dram_bytes_write},
                      {"energy", total.energy.total()},
                      {"weight_error", json_or_null(layer.weight_error)},
                      {"activation_error", json_or_null(layer.activation_error)}});
  }
  return layers;
}

std::string title_of(const Run& run) {
  if (run.step.tokens == 0) return "Run";
  if (run.decode) return fmt::format("Decode at position {}", run.step.position);
  return fmt::format("Prefill of tokens {} to {}", run.step.position, run.step.context() - 1);
}

Json run_json(const TimedRun& run) {
  Json fields = memory_json(run);
  fields["title"] = title_of(run);
  fields["cycles"] = run.timeline.cycles;
  fields["layers"] = layers_json(run);
  fields["tracks"] = tracks_json(run);
  return fields;
}

// The highest roof of any layer that multiplies.
double peak_rate(const Workload& workload) {
  double peak = 0;
  for (const Layer& layer : workload.program().main.queue.layers) {
    if (layer.macs == 0) continue;
    peak = std::max(
        peak, peak_macs_per_cycle(layer.qbits_weight, layer.qbits_activation, workload.hardware()));
  }
  return peak > 0 ? peak : peak_macs_per_cycle(8, 8, workload.hardware());
}

Json report_data(const Workload& workload, const Summary& summary) {
#define SLUICE_NAME(enumerator, name, ...) name,
  constexpr std::array kOpcodeNames{SLUICE_CMDQ_OPCODES(SLUICE_NAME)};
#undef SLUICE_NAME
  Json data{{"model", workload.program().main.queue.graph_name},
            {"hardware", hardware_json(workload.hardware())},
            {"peak_macs", peak_rate(workload)},
            {"peak_bytes", dram_bytes_per_cycle(workload.hardware())},
            {"summary", summary_fields(summary, workload)},
            {"opcodes", kOpcodeNames}};
  const std::vector<Run>& runs = workload.runs();
  data["runs"].push_back(run_json(workload.time(runs.front())));
  if (runs.size() > 1) data["runs"].push_back(run_json(workload.time(runs.back())));
  return data;
}

}  // namespace

std::string report_html(const Workload& workload, const Summary& summary) {
  std::string page(kReportPage);
  page += "<script id=\"data\" type=\"application/json\">";
  // So that no layer's name can close the element.
  for (const char letter : json_text(report_data(workload, summary)))
    letter == '<' ? page += "\\u003c" : page += letter;
  return page + fmt::format("</script>\n<script>\n{}</script>\n", kReportScript);
}

}  // namespace sluice::cmdq
