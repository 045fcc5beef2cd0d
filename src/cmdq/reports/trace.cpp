#include "cmdq/reports/trace.h"

#include <fmt/chrono.h>

#include <cmath>
#include <ctime>
#include <utility>

#include "cmdq/format/entry_json.h"
#include "cmdq/reports/histogram.h"
#include "cmdq/reports/summary_text.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kBandwidthSamples = 1000;

Json layer_id_of(const TimedRun& run, const Entry& entry) {
  return entry.layer < 0 ? Json() : Json(run.queue->layers[entry.layer].name);
}

const char* direction_of(const Event& event) { return event.writes_dram() ? "write" : "read"; }

void add_work(Json& fields, const Event& event) {
  if (event.cost.macs) fields["macs"] = event.cost.macs;
  if (event.cost.bytes) fields["bytes"] = event.cost.bytes;
  if (event.engine() != Engine::kDma) return;
  fields["direction"] = direction_of(event);
  fields["bytes_aligned"] = event.cost.aligned_bytes;
}

class PerfettoTrace {
 public:
  PerfettoTrace(const Workload& workload, const JsonStream::Add& add)
      : workload_(workload), add_(add) {}

  void write() const {
    const Hardware& hardware = workload_.hardware();
    write_name("process_name", 0, "NPU " + hardware.name);
    name_tracks(Engine::kTensor, hardware.num_te);
    name_tracks(Engine::kVector, hardware.num_ve);
    name_tracks(Engine::kMove, 1);
    name_tracks(Engine::kHost, 1);
    name_tracks(Engine::kDma, hardware.transfers_in_flight());
    if (workload_.generates()) write_name("thread_name", kTokenTrack, "tokens");
    workload_.for_each_run([&](const TimedRun& run) { write_run(run); });
  }

 private:
  static constexpr int64_t kTokenTrack = 2;

  static int64_t track_of(Engine engine, int64_t lane) { return 10000 * int(engine) + lane; }

  void write_name(std::string_view kind, int64_t track, const std::string& name) const {
    add_({{"name", kind}, {"ph", "M"}, {"pid", 1}, {"tid", track}, {"args", {{"name", name}}}});
  }

  void name_tracks(Engine engine, int64_t count) const {
    for (int64_t lane = 0; lane < count; ++lane)
      write_name("thread_name", track_of(engine, lane),
                 fmt::format("{} {}", name_of(engine), lane));
  }

  void write_slice(std::string_view name, int64_t track, int64_t start, int64_t end,
                   Json args) const {
    add_({{"name", name},
          {"ph", "X"},
          {"pid", 1},
          {"tid", track},
          {"ts", start},
          {"dur", end - start},
          {"args", std::move(args)}});
  }

  void write_run(const TimedRun& run) const {
    if (workload_.generates()) {
      write_slice(run.in_prompt ? "prefill" : "decode", kTokenTrack, run.start, run.end(),
                  {{"position", run.step.position}, {"tokens", run.step.tokens}});
    }
    run.for_each_event([&](const Event& event) {
      const auto [start, end, lane] = event.interval;
      const std::string_view op = info(event.entry.opcode).name;
      Json args{{"op", op}, {"cmdq_id", event.id}, {"layer_id", layer_id_of(run, event.entry)}};
      if (run.decode) args["queue"] = "decode";
      add_work(args, event);
      // Perfetto colours a slice by its name, so a layer's commands look alike.
      const std::string_view name =
          event.entry.layer < 0 ? op : run.queue->layers[event.entry.layer].name;
      write_slice(name, track_of(event.engine(), lane), start, end, std::move(args));
    });
  }

  const Workload& workload_;
  const JsonStream::Add& add_;
};

class CmdqTrace {
 public:
  CmdqTrace(const Workload& workload, const Summary& summary, std::string_view source)
      : workload_(workload),
        summary_(summary),
        source_(source),
        reads_(summary.total.cycles, kBandwidthSamples),
        writes_(reads_) {}

  void write(JsonStream& json) {
    json.members(header());
    json.list("timeline_events", [&](const JsonStream::Add& add) { write_events(add); });
    json.list("bandwidth_samples", [&](const JsonStream::Add& add) { write_samples(add, {}); });
    json.members(footer());
  }

  void write_lines(const Sink& sink) {
    constexpr size_t kPieceBytes = 1 << 18;
    std::string lines;
    const auto add = [&](const Json& record) {
      lines.append(json_text(record)).push_back('\n');
      if (lines.size() >= kPieceBytes) sink(std::exchange(lines, {}));
    };
    add(header());
    write_events(add);
    write_samples(add, {{"type", "BANDWIDTH_SAMPLE"}});
    add(footer());
    sink(lines);
  }

 private:
  Json header() const {
    return {{"version", "1.0"}, {"run_metadata", run_metadata()}, {"config_snapshot", snapshot()}};
  }

  Json footer() const { return {{"summary_metrics", summary_fields(summary_, workload_)}}; }

  Json run_metadata() const {
    const Program& program = workload_.program();
    const std::tm now = fmt::gmtime(std::time(nullptr));
    Json fields{{"run_id", fmt::format("{}-{:%Y%m%d-%H%M%S}", program.hardware.name, now)},
                {"timestamp", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", now)},
                {"model_name", program.main.queue.graph_name},
                {"workload_type", summary_.decode_steps ? "LLM_DECODE"
                                  : program.decoder     ? "LLM_PREFILL"
                                                        : "CUSTOM"},
                {"cmdq_file", source_}};
    if (program.decoder) {
      fields["tokens"] = {{"prefill_tokens", summary_.prompt_tokens},
                          {"decode_tokens", summary_.decode_steps}};
    }
    return fields;
  }

  Json snapshot() const {
    const Hardware& hardware = workload_.hardware();
    const Queue& queue = workload_.program().main.queue;
    const auto known = [](int bits) { return bits ? Json(bits) : Json(); };
    return {
        {"npu",
         {{"num_te", hardware.num_te}, {"num_ve", hardware.num_ve}, {"num_dma", hardware.num_dma}}},
        {"timing",
         {{"dma_model", kContentionNames[int(hardware.dma.contention)]},
          {"te_model", fmt::format("array_{}x{}", hardware.te.array_k, hardware.te.array_n)},
          {"ve_model", hardware.ve.pipelined_rows ? "pipelined_rows" : "row_by_row"}}},
        {"quantization",
         {{"default_weight_qbits", known(queue.qbits_weight)},
          {"default_activation_qbits", known(queue.qbits_activation)},
          {"default_kv_qbits", known(queue.qbits_kv)}}},
        {"memory",
         {{"dram_peak_bw_bytes_per_cycle", hardware.dma.peak_bw_bytes_per_cycle},
          {"spm_banks", hardware.spm.num_banks},
          {"spm_bank_size_bytes", hardware.spm.bank_size_bytes}}}};
  }

  static void add_token(Json& fields, const TimedRun& run) {
    fields["phase"] = run.in_prompt ? "PREFILL" : "DECODE";
    fields["token_index"] = run.step.position;
  }

  void write_events(const JsonStream::Add& add) {
    workload_.for_each_run([&](const TimedRun& run) {
      if (run.step.tokens > 0) {
        Json token{{"type", "TOKEN_EVENT"}, {"start_cycle", run.start}, {"end_cycle", run.end()}};
        add_token(token, run);
        add(token);
      }
      run.for_each_event([&](const Event& event) {
        add(engine_event(run, event));
        if (event.engine() != Engine::kDma) return;
        add(dram_access(event));
        (event.writes_dram() ? writes_ : reads_)
            .add(event.interval.start, event.interval.end, event.cost.bytes);
      });
    });
    add({{"type", "MARKER_EVENT"}, {"name", "END"}, {"cycle", summary_.total.cycles}});
  }

  Json engine_event(const TimedRun& run, const Event& event) const {
    const Entry& entry = event.entry;
    Json fields{{"type", "ENGINE_EVENT"},
                {"engine", event.engine() == Engine::kMove ? "OTHER" : name_of(event.engine())},
                {"engine_id", engine_id(event)},
                {"cmdq_id", event.id},
                {"layer_id", layer_id_of(run, entry)},
                {"tile_id", entry.tile < 0 ? Json() : Json(entry.tile)},
                {"op", info(entry.opcode).name},
                {"start_cycle", event.interval.start},
                {"end_cycle", event.interval.end}};
    if (run.step.tokens > 0) add_token(fields, run);
    if (run.decode) fields["queue"] = "decode";
    Json& details = fields["details"] = Json::object();
    write_command(details, entry);
    add_work(details, event);
    return fields;
  }

  Json dram_access(const Event& event) const {
    const auto* transfer = std::get_if<Transfer>(&event.entry.command);
    return {{"type", "MEM_ACCESS_EVENT"},
            {"mem_type", "DRAM"},
            {"cycle", event.interval.start},
            {"direction", direction_of(event)},
            {"bytes", event.cost.bytes},
            {"addr", transfer ? transfer->dram.offset : as_transfer(event.entry).dram.offset},
            {"source_engine", "DMA"},
            {"source_engine_id", engine_id(event)},
            {"cmdq_id", event.id}};
  }

  int64_t engine_id(const Event& event) const {
    const int32_t lane = event.interval.lane;
    return event.engine() == Engine::kDma ? lane % workload_.hardware().num_dma : lane;
  }

  // Rounds the running totals, so that the samples add up to the traffic.
  void write_samples(const JsonStream::Add& add, Json sample) const {
    double read = 0, written = 0;
    const auto step = [](double& total, double more) {
      const int64_t before = std::llround(total);
      return std::llround(total += more) - before;
    };
    for (size_t i = 0; i < reads_.sums().size(); ++i) {
      const int64_t cycle = i * reads_.window();
      sample["cycle"] = cycle;
      sample["window_cycles"] = std::min(reads_.window(), summary_.total.cycles - cycle);
      sample["dram_read_bytes"] = step(read, reads_.sums()[i]);
      sample["dram_write_bytes"] = step(written, writes_.sums()[i]);
      add(sample);
    }
  }

  const Workload& workload_;
  const Summary& summary_;
  std::string_view source_;
  Histogram reads_, writes_;
};

}  // namespace

void write_trace(const Workload& workload, const Summary& summary, TraceFormat format,
                 std::string_view source, const std::function<void(std::string_view)>& sink) {
  CmdqTrace own(workload, summary, source);
  if (format == TraceFormat::kCmdqLines) return own.write_lines(sink);
  JsonStream json(sink);
  // Perfetto may stop at the first key that it doesn't know, so its own comes first.
  if (format != TraceFormat::kCmdq) {
    json.list("traceEvents",
              [&](const JsonStream::Add& add) { PerfettoTrace(workload, add).write(); });
  }
  if (format != TraceFormat::kPerfetto) own.write(json);
  json.finish();
}

}  // namespace sluice::cmdq
