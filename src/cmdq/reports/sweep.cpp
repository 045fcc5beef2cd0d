#include "cmdq/reports/sweep.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/error.h"

namespace sluice::cmdq {
namespace {

constexpr size_t kMaxSweepPoints = 100'000;

std::string trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == text.npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(" \t") - first + 1));
}

SweepAxis parse_axis(std::string_view assignment) {
  const size_t equals = assignment.find('=');
  SweepAxis axis{trimmed(assignment.substr(0, equals))};
  // A comma inside brackets belongs to a value, as in widths.kv=[4,8],[8].
  for (size_t start = equals + 1, at = start, depth = 0;
       equals != assignment.npos && at <= assignment.size(); ++at) {
    const char letter = at < assignment.size() ? assignment[at] : '\0';
    depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
    if (letter != '\0' && (letter != ',' || depth != 0)) continue;
    axis.values.push_back(trimmed(assignment.substr(start, at - start)));
    start = at + 1;
  }
  if (axis.key.empty() || axis.values.empty() || std::ranges::count(axis.values, std::string()))
    fail("--vary takes KEY=A,B,C, not '{}'", assignment);
  return axis;
}

std::string csv_cell(std::string_view text) {
  if (text.find_first_of(",\"\r\n") == text.npos) return std::string(text);
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string roofline_cell(const Totals& totals) {
  return totals.roofline_cycles ? fmt::to_string(std::llround(*totals.roofline_cycles)) : "";
}

}  // namespace

void SweepPoint::measure(const Program& program) {
  const Hardware& hardware = program.hardware;
  run = summarize(Workload(program)).total;
  const double cycles = std::max<int64_t>(run->cycles, 1);
  te_utilization = run->te_cycles / cycles / hardware.num_te;
  ve_utilization = run->ve_cycles / cycles / hardware.num_ve;
  bound = run->bound(hardware);
  milliseconds = hardware.milliseconds(run->cycles);
  area_mm2 = area_of(hardware).total();
  if (!program.decoder || program.decoder->max_tokens < 2) return;
  const std::vector<int64_t> prompt(
      std::clamp<int64_t>(program.main.queue.tokens, 1, program.decoder->max_tokens - 1));
  decode = summarize(Workload(program, {prompt}, 2)).decode;
}

Sweep::Sweep(const std::vector<std::string>& assignments) : points(1) {
  if (assignments.empty()) fail("nothing to sweep: give at least one --vary KEY=A,B,C");
  for (const std::string& assignment : assignments) {
    const SweepAxis axis = parse_axis(assignment);
    if (std::ranges::count(axes, axis.key, &SweepAxis::key))
      fail("--vary gives '{}' twice", axis.key);
    if (points.size() * axis.values.size() > kMaxSweepPoints)
      fail("the sweep is over the limit of {} points", kMaxSweepPoints);
    std::vector<SweepPoint> grown;
    for (const SweepPoint& point : points)
      for (const std::string& value : axis.values)
        grown.emplace_back(point).values.push_back(value);
    points = std::move(grown);
    axes.push_back(axis);
  }
}

std::string Sweep::label(const SweepPoint& point, size_t first_axis) const {
  std::vector<std::string> settings;
  for (size_t i = first_axis; i < axes.size(); ++i)
    settings.push_back(axes[i].key + "=" + point.values[i]);
  return fmt::to_string(fmt::join(settings, ", "));
}

bool Sweep::decodes() const {
  return std::ranges::any_of(points,
                             [](const SweepPoint& point) { return point.decode.has_value(); });
}

std::vector<bool> Sweep::frontier() const {
  using Measures = std::array<double, 3>;
  std::vector<std::pair<Measures, size_t>> ranked;
  for (size_t i = 0; i < points.size(); ++i) {
    if (const SweepPoint& point = points[i]; point.run)
      ranked.push_back({{point.milliseconds, point.run->energy.total(), point.area_mm2}, i});
  }
  std::ranges::sort(ranked);  // So only an earlier point can beat one.
  std::vector<Measures> best;
  std::vector<bool> on_frontier(points.size());
  for (const auto& [own, index] : ranked) {
    on_frontier[index] = std::ranges::none_of(best, [&, &own = own](const Measures& other) {
      return other != own && other[1] <= own[1] && other[2] <= own[2];
    });
    if (on_frontier[index]) best.push_back(own);
  }
  return on_frontier;
}

std::string Sweep::csv() const {
  const std::vector<bool> on_frontier = frontier();
  const bool decodes = this->decodes();
  std::string text;
  for (const SweepAxis& axis : axes) text += csv_cell(axis.key) + ",";
  text +=
      "cycles_total,roofline_cycles,macs,dram_bytes_read,dram_bytes_write,te_utilization,ve_"
      "utilization,bound,";
  if (decodes) text += "decode_cycles,decode_roofline_cycles,decode_kv_bytes,";
  text += "milliseconds,energy_uj,area_mm2,on_frontier,error\n";
  for (const SweepPoint& point : points) {
    if (!point.run && point.error.empty()) continue;
    for (const std::string& value : point.values) text += csv_cell(value) + ",";
    if (const auto& run = point.run) {
      text += fmt::format("{},{},{},{},{},{:.4f},{:.4f},{},", run->cycles, roofline_cell(*run),
                          run->macs, run->dram_bytes_read, run->dram_bytes_write,
                          point.te_utilization, point.ve_utilization, point.bound);
    } else {
      text.append(8, ',');
    }
    if (const auto& step = point.decode) {
      text += fmt::format("{},{},{},", step->cycles, roofline_cell(*step),
                          step->kv_bytes_read + step->kv_bytes_written);
    } else if (decodes) {
      text.append(3, ',');
    }
    if (point.run) {
      text +=
          fmt::format("{:.9g},{:.9g},{:.9g},{:d},", point.milliseconds, point.run->energy.total(),
                      point.area_mm2, bool(on_frontier[&point - points.data()]));
    } else {
      text.append(4, ',');
    }
    text += csv_cell(point.error) + "\n";
  }
  return text;
}

}  // namespace sluice::cmdq
