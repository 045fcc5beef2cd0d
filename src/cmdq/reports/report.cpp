#include "cmdq/reports/report.h"

#include <cmath>
#include <map>

#include "cmdq/format/json_writer.h"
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

constexpr Engine kTrackOrder[] = {Engine::kTensor, Engine::kVector, Engine::kMove, Engine::kDma};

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

void write_tracks(JsonWriter& json, const TimedRun& run) {
  for (const auto& [key, track] : tracks_of(run)) {
    json.line().object([&, &key = key, &track = track] {
      json.field("engine", name_of(kTrackOrder[key.first])).field("lane", key.second);
      json.key("bars").array([&] {
        for (const Bar& bar : track)
          json.value(std::array<int64_t, 6>{bar.start, bar.end - bar.start, bar.layer,
                                            int(bar.opcode), bar.id, bar.commands});
      });
    });
  }
}

// The mean level in each window, times `unit`, as whole numbers.
void write_levels(JsonWriter& json, const Histogram& histogram, int64_t cycles, double unit) {
  json.array([&] {
    int64_t start = 0;
    for (const double sum : histogram.sums()) {
      json.value(std::llround(sum * unit / std::min(histogram.window(), cycles - start)));
      start += histogram.window();
    }
  });
}

void write_memory(JsonWriter& json, const TimedRun& run) {
  const int64_t cycles = run.timeline.cycles;
  Histogram dram(cycles, kReportWindows);
  run.for_each_event([&](const Event& event) {
    if (event.engine() != Engine::kDma) return;
    const int64_t streams = event.interval.start + event.cost.setup_cycles;
    dram.add(streams - run.start, event.interval.end - run.start, event.cost.bytes);
  });
  json.field("window", dram.window());
  write_levels(json.key("dram_bytes_per_kilocycle"), dram, cycles, 1000);
  json.key("spm_bytes").array([&] {
    for (const Histogram& bank : spm_occupancy(run, kReportWindows))
      write_levels(json.line(), bank, cycles, 1);
  });
}

void write_layers(JsonWriter& json, const TimedRun& run) {
  const std::vector<Totals> totals = layer_totals(run);
  const Layer none{.name = "(no layer)"};
  for (size_t i = 0; i < totals.size(); ++i) {
    const Layer& layer = i < run.queue->layers.size() ? run.queue->layers[i] : none;
    const Totals& total = totals[i];
    json.line().object([&] {
      json.field("name", layer.name).field("op", layer.op_type).field("commands", total.commands);
      json.field("cycles", total.cycles).field("roofline", total.roofline_cycles);
      json.field("bound", total.bound(*run.hardware)).field("macs", total.macs);
      json.field("busy", total.busiest(*run.hardware).first);
      json.field("read", total.dram_bytes_read).field("written", total.dram_bytes_write);
      json.field("weight_error", layer.weight_error)
          .field("activation_error", layer.activation_error);
    });
  }
}

std::string title_of(const Run& run) {
  if (run.step.tokens == 0) return "Run";
  if (run.decode) return fmt::format("Decode at position {}", run.step.position);
  return fmt::format("Prefill of tokens {} to {}", run.step.position, run.step.context() - 1);
}

void write_run(JsonWriter& json, const TimedRun& run) {
  json.field("title", title_of(run)).field("cycles", run.timeline.cycles);
  json.key("tracks").array([&] { write_tracks(json, run); });
  write_memory(json, run);
  json.key("layers").array([&] { write_layers(json, run); });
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

void write_report_data(JsonWriter& json, const Workload& workload, const Summary& summary) {
  json.field("model", workload.program().main.queue.graph_name);
  json.key("hardware").raw(to_json(workload.hardware()));
  json.field("peak_macs", peak_rate(workload))
      .field("peak_bytes", dram_bytes_per_cycle(workload.hardware()));
  json.key("summary").object([&] { write_summary_fields(json, summary, workload); });
  json.key("opcodes").array([&] {
#define SLUICE_NAME(enumerator, name, ...) json.value(name);
    SLUICE_CMDQ_OPCODES(SLUICE_NAME)
#undef SLUICE_NAME
  });
  const std::vector<Run>& runs = workload.runs();
  json.key("runs").array([&] {
    json.object([&] { write_run(json, workload.time(runs.front())); });
    if (runs.size() > 1) json.object([&] { write_run(json, workload.time(runs.back())); });
  });
}

}  // namespace

std::string report_html(const Workload& workload, const Summary& summary) {
  std::string page(kReportPage);
  page += "<script id=\"data\" type=\"application/json\">";
  JsonWriter json([&](std::string_view piece) {
    // So that no layer's name can close the element.
    for (const char letter : piece) letter == '<' ? page += "\\u003c" : page += letter;
  });
  json.object([&] { write_report_data(json, workload, summary); }).finish();
  return page + fmt::format("</script>\n<script>\n{}</script>\n", kReportScript);
}

}  // namespace sluice::cmdq
