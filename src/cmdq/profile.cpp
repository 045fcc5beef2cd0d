#include "cmdq/profile.h"

#include "support/document.h"
#include "support/error.h"
#include "support/files.h"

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
  const size_t end = text.find('\n');
  if (end == text.npos) return false;
  const size_t last = text.find_last_not_of(" \r\n", end),
               next = text.find_first_not_of(" \r\n", end);
  return last != text.npos && next != text.npos && text[last] == '}' && text[next] == '{';
}

}  // namespace

std::vector<TraceEvent> read_trace(const std::filesystem::path& path) {
  const std::string contents = read_file(path, kMaxTraceBytes);
  TraceReader reader;
  if (std::string_view rest = contents; is_json_lines(rest)) {
    for (int64_t number = 1; !rest.empty(); ++number) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      if (line.find_first_not_of(" \r") == line.npos) continue;
      reader.take(Document::parse_json(line, fmt::format("{}:{}", path.string(), number)).root());
    }
  } else {
    Document::stream_json(contents, path.string(), {"traceEvents", "timeline_events"},
                          [&](Value record) { reader.take(record); });
  }
  std::vector<TraceEvent> events = std::move(reader).events();
  if (events.empty())
    fail("{} has no commands: expected a trace from `sluice simulate --trace`", path.string());
  return events;
}

}  // namespace sluice::cmdq
