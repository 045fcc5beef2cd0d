#include "cmdq/profile.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cmdq/cost.h"
#include "cmdq/entry_json.h"
#include "support/document.h"
#include "support/error.h"
#include "support/files.h"

namespace sluice::cmdq {
namespace {

constexpr size_t kMaxTraceBytes = size_t{16} << 30;

constexpr int64_t kLatestCycle = int64_t{1} << 61;

struct Sighting {
  int64_t start, end;
  ProfileRow* row;
};

// The commands of one kind of trace.
class Sightings {
 public:
  bool empty() const { return rows_.empty(); }

  void add(const Value& layer, Opcode opcode, int64_t start, int64_t end, int64_t price) {
    const std::string name(layer ? layer.text() : "");
    const Engine engine = engine_of(opcode);
    ProfileRow& row = rows_.try_emplace({name, engine}, ProfileRow{name, engine}).first->second;
    row.predicted += price;
    if (engine == Engine::kDma) {
      transfers_.push_back({start, end, &row});
    } else {
      row.measured += end - start;
    }
  }

  std::vector<ProfileRow> rows() && {
    share_transfers();
    std::vector<ProfileRow> rows;
    for (auto& [key, row] : rows_) rows.push_back(std::move(row));
    return rows;
  }

 private:
  // On a clock that runs 1/n as fast while n transfers are in flight, a duration is a share.
  void share_transfers() {
    std::vector<std::tuple<int64_t, int, ProfileRow*>> edges;
    for (const auto& [start, end, row] : transfers_)
      edges.insert(edges.end(), {{start, 1, row}, {end, -1, row}});
    std::ranges::stable_sort(edges, {}, [](const auto& edge) { return std::get<0>(edge); });
    double clock = 0;
    int64_t previous = 0, active = 0;
    for (const auto& [time, change, row] : edges) {
      if (active > 0) clock += double(time - previous) / active;
      previous = time;
      active += change;
      row->measured -= change * clock;
    }
  }

  std::map<std::pair<std::string, Engine>, ProfileRow> rows_;
  std::vector<Sighting> transfers_;
};

// A trace with both kinds of event has each command twice.
class TraceReader {
 public:
  explicit TraceReader(const Hardware& hardware) : hardware_(hardware) {}

  void take(const Value& record) {
    if (const Value type = record["type"]; type && type.text() == "ENGINE_EVENT") {
      const std::optional<Opcode> opcode = find_opcode(record["op"].text());
      if (!opcode) return;  // Another simulator's host events, say.
      Entry entry{.opcode = *opcode};
      read_command(record["details"], entry);
      const int64_t start = record["start_cycle"].integer(0, kLatestCycle);
      own_.add(record["layer_id"], *opcode, start, record["end_cycle"].integer(start, kLatestCycle),
               cost_of(entry, hardware_).cycles);
    } else if (const Value args = record["args"]; args["cycles_alone"]) {
      const std::optional<Opcode> opcode = find_opcode(args["op"].text());
      if (!opcode) return;
      const int64_t start = record["ts"].integer(0, kLatestCycle);
      perfetto_.add(args["layer_id"], *opcode, start,
                    start + record["dur"].integer(0, kLatestCycle),
                    args["cycles_alone"].integer(0));
    }
  }

  std::vector<ProfileRow> rows() && { return std::move(own_.empty() ? perfetto_ : own_).rows(); }

 private:
  const Hardware& hardware_;
  Sightings own_, perfetto_;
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

std::vector<ProfileRow> read_profile(const std::filesystem::path& path, const Hardware& hardware) {
  const std::string contents = read_file(path, kMaxTraceBytes);
  TraceReader reader(hardware);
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
  std::vector<ProfileRow> rows = std::move(reader).rows();
  if (rows.empty())
    fail("{} has no commands: expected a trace from `sluice simulate --trace`", path.string());
  return rows;
}

}  // namespace sluice::cmdq
