#include "cmdq/reports/profile.h"

#include "support/document.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace sluice::cmdq {
namespace {

constexpr size_t kMaxTraceBytes = size_t{16} << 30;

// Collects the commands of a trace. A trace that has both kinds of event has each command twice.
class TraceReader {
 public:
  void take(const Value& record) {
    if (const Value type = record["type"]; type && type.text() == "ENGINE_EVENT") {
      const int64_t start = record["start_cycle"].integer(0);
      add(own_, record, start, record["end_cycle"].integer(start));
    } else if (const Value phase = record["ph"];
               phase && phase.text() == "X" && record["args"]["op"]) {
      const int64_t start = record["ts"].integer(0, kLatest);
      add(perfetto_, record["args"], start, start + record["dur"].integer(0, kLatest));
    }
  }

  std::vector<TraceEvent> events() && { return std::move(own_.empty() ? perfetto_ : own_); }

 private:
  static constexpr int64_t kLatest = int64_t{1} << 61;

  static void add(std::vector<TraceEvent>& events, const Value& fields, int64_t start,
                  int64_t end) {
    const std::optional<Opcode> opcode = find_opcode(fields["op"].text());
    if (!opcode) return;  // Another simulator's host events, say.
    events.push_back({std::string(fields["layer_id"] ? fields["layer_id"].text() : ""), *opcode,
                      fields["cmdq_id"] ? fields["cmdq_id"].integer() : -1, start, end,
                      bool(fields["queue"])});
  }

  std::vector<TraceEvent> own_, perfetto_;
};

// In JSON Lines the first line is a whole object, and another starts on the next.
bool is_json_lines(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const size_t end = text.find_first_of("\r\n", text.find('{'));
  if (end == text.npos) return false;
  const size_t next = text.find_first_not_of(kBlanks, end);
  return next != text.npos && text[text.find_last_not_of(kBlanks, end)] == '}' && text[next] == '{';
}

void take_lines(std::string_view text, const std::string& origin, TraceReader& reader) {
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : !text.empty());
    if (line.find_first_not_of(" \t") == line.npos) continue;
    reader.take(Document::parse_json(line, fmt::format("{}:{}", origin, number)).root());
  }
}

}  // namespace

std::vector<TraceEvent> read_trace(const std::filesystem::path& path) {
  const std::string contents = read_file(path, kMaxTraceBytes);
  std::string storage;
  const std::string_view text = decode_text(contents, path.string(), storage);
  TraceReader reader;
  if (is_json_lines(text)) {
    take_lines(text, path.string(), reader);
  } else {
    Document::stream_json(text, path.string(), {"traceEvents", "timeline_events", ""},
                          [&](Value record) { reader.take(record); });
  }
  std::vector<TraceEvent> events = std::move(reader).events();
  if (events.empty())
    fail("{} has no commands: expected a trace from `sluice simulate --trace`", path.string());
  return events;
}

}  // namespace sluice::cmdq
