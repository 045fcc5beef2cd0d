#include "cmdq/reports/trace.h"

#include <fmt/chrono.h>

#include <cmath>
#include <ctime>

#include "cmdq/format/entry_json.h"
#include "cmdq/format/json_writer.h"
#include "cmdq/reports/histogram.h"
#include "cmdq/reports/summary_text.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kBandwidthSamples = 1000;

void write_layer_id(JsonWriter& json, const TimedRun& run, const Entry& entry) {
  json.key("layer_id");
  entry.layer < 0 ? json.value(nullptr) : json.value(run.queue->layers[entry.layer].name);
}

void write_work(JsonWriter& json, const Event& event) {
  if (event.cost.macs) json.field("macs", event.cost.macs);
  if (event.cost.bytes) json.field("bytes", event.cost.bytes);
  if (event.engine() != Engine::kDma) return;
  json.field("direction", event.writes_dram() ? "write" : "read");
  json.field("bytes_aligned", event.cost.aligned_bytes);
}

class PerfettoTrace {
 public:
  PerfettoTrace(JsonWriter& json, const Workload& workload) : json_(json), workload_(workload) {}

  void write() {
    json_.key("traceEvents").array([&] {
      const Hardware& hardware = workload_.hardware();
      write_name("process_name", 0, "NPU " + hardware.name);
      name_tracks(Engine::kTensor, hardware.num_te);
      name_tracks(Engine::kVector, hardware.num_ve);
      name_tracks(Engine::kMove, 1);
      name_tracks(Engine::kDma, hardware.transfers_in_flight());
      if (workload_.generates()) write_name("thread_name", kTokenTrack, "tokens");
      workload_.for_each_run([&](const TimedRun& run) { write_run(run); });
    });
  }

 private:
  static constexpr int64_t kTokenTrack = 2;

  static int64_t track_of(Engine engine, int64_t lane) { return 10000 * int(engine) + lane; }

  void write_name(std::string_view kind, int64_t track, const std::string& name) {
    json_.line().object([&] {
      json_.field("name", kind).field("ph", "M").field("pid", 1).field("tid", track);
      json_.key("args").object([&] { json_.field("name", name); });
    });
  }

  void name_tracks(Engine engine, int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane)
      write_name("thread_name", track_of(engine, lane),
                 fmt::format("{} {}", name_of(engine), lane));
  }

  void write_slice(std::string_view name, int64_t track, int64_t start, int64_t end,
                   const auto& args) {
    json_.line().object([&] {
      json_.field("name", name).field("ph", "X").field("pid", 1).field("tid", track);
      json_.field("ts", start).field("dur", end - start).key("args").object(args);
    });
  }

  void write_run(const TimedRun& run) {
    if (workload_.generates()) {
      write_slice(run.in_prompt ? "prefill" : "decode", kTokenTrack, run.start, run.end(), [&] {
        json_.field("position", run.step.position).field("tokens", run.step.tokens);
      });
    }
    run.for_each_event([&](const Event& event) {
      const auto [start, end, lane] = event.interval;
      const std::string_view op = info(event.entry.opcode).name;
      // Perfetto colours a slice by its name, so a layer's commands look alike.
      const std::string_view name =
          event.entry.layer < 0 ? op : run.queue->layers[event.entry.layer].name;
      write_slice(name, track_of(event.engine(), lane), start, end, [&] {
        json_.field("op", op).field("cmdq_id", event.id);
        write_layer_id(json_, run, event.entry);
        if (run.decode) json_.field("queue", "decode");
        write_work(json_, event);
      });
    });
  }

  JsonWriter& json_;
  const Workload& workload_;
};

class CmdqTrace {
 public:
  CmdqTrace(JsonWriter& json, const Workload& workload, const Summary& summary,
            std::string_view source)
      : json_(json),
        workload_(workload),
        summary_(summary),
        source_(source),
        reads_(summary.total.cycles, kBandwidthSamples),
        writes_(reads_) {}

  void write() {
    write_header();
    json_.line().key("timeline_events").array([&] { write_events(); });
    json_.line().key("bandwidth_samples").array([&] { write_samples(); });
    json_.line();
    write_summary();
  }

  void write_lines() {
    as_lines_ = true;
    record([&] { write_header(); });
    write_events();
    write_samples();
    record([&] { write_summary(); });
  }

 private:
  void record(const auto& fill) {
    as_lines_ ? json_.object(fill).finish() : void(json_.line().object(fill));
  }

  void write_header() {
    json_.field("version", "1.0");
    json_.key("run_metadata").object([&] { write_run_metadata(); });
    json_.key("config_snapshot").object([&] { write_configuration(); });
  }

  void write_run_metadata() {
    const Program& program = workload_.program();
    const std::tm now = fmt::gmtime(std::time(nullptr));
    json_.field("run_id", fmt::format("{}-{:%Y%m%d-%H%M%S}", program.hardware.name, now));
    json_.field("timestamp", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", now));
    json_.field("model_name", program.main.queue.graph_name);
    json_.field("workload_type", summary_.decode_steps ? "LLM_DECODE"
                                 : program.decoder     ? "LLM_PREFILL"
                                                       : "CUSTOM");
    json_.field("cmdq_file", source_);
    if (!program.decoder) return;
    json_.key("tokens").object([&] {
      json_.field("prefill_tokens", summary_.prompt_tokens)
          .field("decode_tokens", summary_.decode_steps);
    });
  }

  void write_configuration() {
    const Hardware& hardware = workload_.hardware();
    const Queue& queue = workload_.program().main.queue;
    const auto known = [](int bits) { return bits ? std::optional(bits) : std::nullopt; };
    json_.key("npu").object([&] {
      json_.field("num_te", hardware.num_te)
          .field("num_ve", hardware.num_ve)
          .field("num_dma", hardware.num_dma);
    });
    json_.key("timing").object([&] {
      json_.field("dma_model", kContentionNames[int(hardware.dma.contention)]);
      json_.field("te_model", fmt::format("array_{}x{}", hardware.te.array_k, hardware.te.array_n));
      json_.field("ve_model", hardware.ve.pipelined_rows ? "pipelined_rows" : "row_by_row");
    });
    json_.key("quantization").object([&] {
      json_.field("default_weight_qbits", known(queue.qbits_weight));
      json_.field("default_activation_qbits", known(queue.qbits_activation));
      json_.field("default_kv_qbits", known(queue.qbits_kv));
    });
    json_.key("memory").object([&] {
      json_.field("dram_peak_bw_bytes_per_cycle", hardware.dma.peak_bw_bytes_per_cycle);
      json_.field("spm_banks", hardware.spm.num_banks)
          .field("spm_bank_size_bytes", hardware.spm.bank_size_bytes);
    });
  }

  void write_token(const TimedRun& run) {
    json_.field("phase", run.in_prompt ? "PREFILL" : "DECODE")
        .field("token_index", run.step.position);
  }

  void write_events() {
    workload_.for_each_run([&](const TimedRun& run) {
      if (run.step.tokens > 0) {
        record([&] {
          json_.field("type", "TOKEN_EVENT")
              .field("start_cycle", run.start)
              .field("end_cycle", run.end());
          write_token(run);
        });
      }
      run.for_each_event([&](const Event& event) {
        record([&] { write_engine_event(run, event); });
        if (event.engine() != Engine::kDma) return;
        record([&] { write_dram_access(event); });
        (event.writes_dram() ? writes_ : reads_)
            .add(event.interval.start, event.interval.end, event.cost.bytes);
      });
    });
    record([&] {
      json_.field("type", "MARKER_EVENT")
          .field("name", "END")
          .field("cycle", summary_.total.cycles);
    });
  }

  void write_engine_event(const TimedRun& run, const Event& event) {
    const Entry& entry = event.entry;
    json_.field("type", "ENGINE_EVENT");
    json_.field("engine", event.engine() == Engine::kMove ? "OTHER" : name_of(event.engine()));
    json_.field("engine_id", engine_id(event)).field("cmdq_id", event.id);
    write_layer_id(json_, run, entry);
    json_.field("tile_id", entry.tile < 0 ? std::nullopt : std::optional(entry.tile));
    json_.field("op", info(entry.opcode).name);
    json_.field("start_cycle", event.interval.start).field("end_cycle", event.interval.end);
    if (run.step.tokens > 0) write_token(run);
    if (run.decode) json_.field("queue", "decode");
    json_.key("details").object([&] {
      write_command(json_, entry);
      write_work(json_, event);
    });
  }

  void write_dram_access(const Event& event) {
    const auto* transfer = std::get_if<Transfer>(&event.entry.command);
    json_.field("type", "MEM_ACCESS_EVENT")
        .field("mem_type", "DRAM")
        .field("cycle", event.interval.start);
    json_.field("direction", event.writes_dram() ? "write" : "read")
        .field("bytes", event.cost.bytes);
    json_.field("addr", transfer ? transfer->dram.offset : as_transfer(event.entry).dram.offset);
    json_.field("source_engine", "DMA")
        .field("source_engine_id", engine_id(event))
        .field("cmdq_id", event.id);
  }

  int64_t engine_id(const Event& event) const {
    const int32_t lane = event.interval.lane;
    return event.engine() == Engine::kDma ? lane % workload_.hardware().num_dma : lane;
  }

  // Rounds the running totals, so that the samples add up to the traffic.
  void write_samples() {
    double read = 0, written = 0;
    const auto step = [](double& total, double more) {
      const int64_t before = std::llround(total);
      return std::llround(total += more) - before;
    };
    for (size_t i = 0; i < reads_.sums().size(); ++i) {
      const int64_t cycle = i * reads_.window();
      record([&] {
        if (as_lines_) json_.field("type", "BANDWIDTH_SAMPLE");
        json_.field("cycle", cycle)
            .field("window_cycles", std::min(reads_.window(), summary_.total.cycles - cycle));
        json_.field("dram_read_bytes", step(read, reads_.sums()[i]));
        json_.field("dram_write_bytes", step(written, writes_.sums()[i]));
      });
    }
  }

  void write_summary() {
    json_.key("summary_metrics").object([&] { write_summary_fields(json_, summary_, workload_); });
  }

  JsonWriter& json_;
  const Workload& workload_;
  const Summary& summary_;
  std::string_view source_;
  Histogram reads_, writes_;
  bool as_lines_ = false;
};

}  // namespace

void write_trace(const Workload& workload, const Summary& summary, TraceFormat format,
                 std::string_view source, const std::function<void(std::string_view)>& sink) {
  JsonWriter json(sink);
  CmdqTrace own(json, workload, summary, source);
  if (format == TraceFormat::kCmdqLines) return own.write_lines();
  json.object([&] {
    // Perfetto may stop at the first key that it doesn't know, so its own comes first.
    if (format != TraceFormat::kCmdq) PerfettoTrace(json, workload).write();
    if (format != TraceFormat::kPerfetto) own.write();
  });
  json.finish();
}

}  // namespace sluice::cmdq
