#include <fmt/format.h>

#include <cmath>

#include "share/sizes.h"
#include "share/tools/snapshot.h"
#include "support/json.h"

namespace sluice::share {
namespace {

using Report = const ClientReport&;

constexpr const char* kStateNames[] = {"stopped", "idle",    "swapped", "held",
                                       "busy",    "waiting", "paused",  "unscheduled"};

struct Metric {
  const char* name;
  const char* help;
  double (*value)(Report);
};

// JSON has these under the same names.
constexpr Metric kMetrics[] = {
    {"priority", "0 is the highest", [](Report r) -> double { return r.priority; }},
    {"scheduled", "0 if it runs neither held nor protected",
     [](Report r) -> double { return r.state != r.kUnscheduled; }},
    {"busy_ratio", "Recent share of time with work queued", [](Report r) { return r.busy_share; }},
    {"held_ratio", "Recent share of time behind a closed gate",
     [](Report r) { return r.held_share; }},
    {"launches_per_second", "Recent rate of operations", [](Report r) { return r.launch_rate; }},
    {"slowdown_ratio", "Estimated delay over running time", [](Report r) { return r.slowdown; }},
    {"slowdown_missed", "1 if lower clients can't be held to its --slowdown",
     [](Report r) -> double { return r.misses_target; }},
    {"paused", "1 after `sluice pause`", [](Report r) -> double { return r.state == r.kPaused; }},
    {"memory_bytes", "Device memory allocated", [](Report r) -> double { return r.memory; }},
    {"resident_bytes", "Of its memory, what is on the GPU",
     [](Report r) -> double { return r.resident(); }},
    {"swapped_bytes", "Of its memory, what is on the host",
     [](Report r) -> double { return r.swapped; }},
    {"fixed_bytes", "Of its resident memory, what can't move",
     [](Report r) -> double { return r.fixed(); }},
    {"swaps_out_total", "Moves of memory to the host",
     [](Report r) -> double { return r.swaps_out; }},
    {"swaps_in_total", "Moves of memory back", [](Report r) -> double { return r.swaps_in; }},
    {"memory_cap_bytes", "The cap, or 0", [](Report r) -> double { return r.memory_cap; }},
    {"busy_seconds_total", "Time with work queued", [](Report r) { return seconds(r.busy_time); }},
    {"held_seconds_total", "Time behind a closed gate",
     [](Report r) { return seconds(r.held_time); }},
    {"kernels_total", "Kernels launched outside graphs",
     [](Report r) -> double { return r.kernels; }},
    {"operations_total", "Kernels, library calls, graphs, copies and memsets",
     [](Report r) -> double { return r.operations; }},
    {"gates_total", "Gates placed outside graphs", [](Report r) -> double { return r.gates; }},
};

// What doesn't fit in a client's row.
std::string remarks(Report client) {
  std::string text;
  if (client.misses_target)
    text += "    its --slowdown can't be met beside the jobs that are running\n";
  if (!client.is_swappable) return text;
  text += fmt::format("    {} resident, {} swapped; {} swaps out, {} in\n",
                      size_text(client.resident()), size_text(client.swapped), client.swaps_out,
                      client.swaps_in);
  if (client.fixed() >= 1 << 20)
    text += fmt::format("    {} can't move: {}\n", size_text(client.fixed()), client.why_fixed);
  return text;
}

std::string client_id(Report client) { return fmt::format("{:016x}", client.id); }

// With no control characters, a label's value is quoted as JSON is.
std::string labels(Report client) {
  std::string text = fmt::format("gpu={},client={},id=\"{}\"", json_text(client.gpu),
                                 json_text(client.name), client_id(client));
  for (const auto& [key, value] : client.labels)
    text += fmt::format(",{}={}", key, json_text(value));
  return text;
}

Json client_json(Report client) {
  Json json{{"gpu", client.gpu},   {"id", client_id(client)},
            {"name", client.name}, {"state", kStateNames[client.state]},
            {"pids", client.pids}, {"labels", client.labels}};
  for (const Metric& metric : kMetrics) {
    const double value = metric.value(client);
    json[metric.name] = value == std::trunc(value) ? Json(std::llround(value)) : Json(value);
  }
  json["why_fixed"] = client.why_fixed.empty() ? Json() : Json(client.why_fixed);
  Json& kernels = json["longest_kernels"] = Json::array();
  for (const auto& [name, duration, is_cut, why_whole] : client.longest) {
    kernels.push_back({{"name", name},
                       {"seconds", seconds(duration)},
                       {"is_cut", is_cut},
                       {"why_whole", why_whole.empty() ? Json() : Json(why_whole)}});
  }
  return json;
}

}  // namespace

std::string as_table(const Snapshot& snapshot) {
  std::string text = fmt::format("State folder: {}\n", snapshot.folder);
  if (snapshot.clients.empty()) return text + "No clients. Start one with `sluice run`.\n";
  constexpr std::string_view kRow = "  {:<24.24} {:>8} {:<11} {:>5} {:>5} {:>10} {:>12} {:>8}\n";
  std::string_view gpu;
  for (Report client : snapshot.clients) {
    if (gpu != client.gpu) {
      text += fmt::format("\n{}\n", client.gpu);
      text += fmt::format(kRow, "CLIENT", "PRIORITY", "STATE", "BUSY", "HELD", "LAUNCHES/S",
                          "MEMORY", "SLOWDOWN");
      gpu = client.gpu;
    }
    const auto percent = [](double share) { return fmt::format("{:.0f}%", 100 * share); };
    const std::string cap = client.memory_cap ? "/" + size_text(client.memory_cap) : "";
    text += fmt::format(kRow, client.name, client.priority, kStateNames[client.state],
                        percent(std::max(client.busy_share - client.held_share, 0.0)),
                        percent(client.held_share), std::llround(client.launch_rate),
                        size_text(client.memory) + cap, percent(client.slowdown));
    text += remarks(client);
    for (const auto& kernel : client.longest) {
      text += fmt::format("    {:>9.3f} ms  {:.72}\n", 1e3 * seconds(kernel.duration), kernel.name);
      if (kernel.is_cut) text += fmt::format("{:18}runs in slices\n", "");
      if (!kernel.why_whole.empty())
        text += fmt::format("{:18}not cut: {}\n", "", kernel.why_whole);
    }
  }
  return text;
}

std::string as_json(const Snapshot& snapshot) {
  Json json{{"version", 1}, {"state_folder", snapshot.folder}, {"clients", Json::array()}};
  for (Report client : snapshot.clients) json["clients"].push_back(client_json(client));
  return json_text(json, 2) + '\n';
}

std::string as_prometheus(const Snapshot& snapshot) {
  std::string text;
  const auto introduce = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP sluice_{0} {1}\n# TYPE sluice_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  introduce("clients", "Clients, counted on each GPU");
  text += fmt::format("sluice_clients {}\n", snapshot.clients.size());
  for (const Metric& metric : kMetrics) {
    introduce(metric.name, metric.help);
    for (Report client : snapshot.clients) {
      text +=
          fmt::format("sluice_{}{{{}}} {}\n", metric.name, labels(client), metric.value(client));
    }
  }
  introduce("longest_kernel_seconds", "A client's longest operations");
  for (Report client : snapshot.clients) {
    for (size_t rank = 0; rank < client.longest.size(); ++rank) {
      const auto& kernel = client.longest[rank];
      text +=
          fmt::format("sluice_longest_kernel_seconds{{{},rank=\"{}\",kernel={}}} {}\n",
                      labels(client), rank + 1, json_text(kernel.name), seconds(kernel.duration));
    }
  }
  return text;
}

}  // namespace sluice::share
