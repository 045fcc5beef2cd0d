#include "share/census_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "support/document.h"

namespace sluice::share {
namespace {

using Report = const ClientReport&;

struct Metric {
  const char* name;
  const char* help;
  double (*value)(Report);
};

// JSON has these under the same names.
constexpr Metric kMetrics[] = {
    {"priority", "0 is the highest", [](Report r) -> double { return r.priority; }},
    {"busy_ratio", "Recent share of time with work queued", [](Report r) { return r.busy_share; }},
    {"held_ratio", "Recent share of time behind a closed gate",
     [](Report r) { return r.held_share; }},
    {"launches_per_second", "Recent rate of operations", [](Report r) { return r.launch_rate; }},
    {"slowdown_ratio", "Estimated delay over running time", [](Report r) { return r.slowdown; }},
    {"memory_bytes", "Device memory allocated", [](Report r) -> double { return r.memory; }},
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

std::string size_text(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.0f}M", mebibytes)
                          : fmt::format("{:.1f}G", mebibytes / 1024);
}

std::string client_id(Report client) { return fmt::format("{:016x}", client.id); }

// With no control characters, a label's value is quoted as JSON is.
std::string labels(Report client) {
  return fmt::format("gpu={},client={},id=\"{}\"", json_quoted(client.gpu),
                     json_quoted(client.name), client_id(client));
}

std::string client_json(Report client) {
  std::string text =
      fmt::format(R"({{"gpu": {}, "id": "{}", "name": {}, "state": "{}", "pids": [{}])",
                  json_quoted(client.gpu), client_id(client), json_quoted(client.name),
                  client.state, fmt::join(client.pids, ", "));
  for (const Metric& metric : kMetrics) {
    text += fmt::format(R"(, "{}": {})", metric.name, metric.value(client));
  }
  std::vector<std::string> kernels;
  kernels.reserve(client.longest.size());
  for (const auto& kernel : client.longest) {
    kernels.push_back(fmt::format(R"({{"name": {}, "seconds": {}}})", json_quoted(kernel.name),
                                  seconds(kernel.duration)));
  }
  return text + fmt::format(R"(, "longest_kernels": [{}]}})", fmt::join(kernels, ", "));
}

}  // namespace

std::string as_table(std::span<const ClientReport> clients) {
  if (clients.empty()) return "No clients. Start one with `sluice run`.\n";
  constexpr std::string_view kRow = "  {:<24.24} {:>8} {:<8} {:>5} {:>5} {:>10} {:>12} {:>8}\n";
  std::string text;
  std::string_view gpu;
  for (Report client : clients) {
    if (gpu != client.gpu) {
      text += fmt::format("{}{}\n", gpu.empty() ? "" : "\n", client.gpu);
      text += fmt::format(kRow, "CLIENT", "PRIORITY", "STATE", "BUSY", "HELD", "LAUNCHES/S",
                          "MEMORY", "SLOWDOWN");
      gpu = client.gpu;
    }
    const auto percent = [](double share) { return fmt::format("{:.0f}%", 100 * share); };
    const std::string cap = client.memory_cap ? "/" + size_text(client.memory_cap) : "";
    text +=
        fmt::format(kRow, client.name, client.priority, client.state, percent(client.busy_share),
                    percent(client.held_share), std::llround(client.launch_rate),
                    size_text(client.memory) + cap, percent(client.slowdown));
    for (const auto& kernel : client.longest) {
      text += fmt::format("    {:>9.3f} ms  {:.72}\n", 1e3 * seconds(kernel.duration), kernel.name);
    }
  }
  return text;
}

std::string as_json(std::span<const ClientReport> clients) {
  std::vector<std::string> entries;
  for (Report client : clients) entries.push_back("\n  " + client_json(client));
  return fmt::format("{{\"version\": 1, \"clients\": [{}\n]}}\n", fmt::join(entries, ","));
}

std::string as_prometheus(std::span<const ClientReport> clients) {
  std::string text;
  const auto introduce = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP sluice_{0} {1}\n# TYPE sluice_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  introduce("clients", "Clients, counted on each GPU");
  text += fmt::format("sluice_clients {}\n", clients.size());
  for (const Metric& metric : kMetrics) {
    introduce(metric.name, metric.help);
    for (Report client : clients) {
      text +=
          fmt::format("sluice_{}{{{}}} {}\n", metric.name, labels(client), metric.value(client));
    }
  }
  introduce("longest_kernel_seconds", "A client's longest operations");
  for (Report client : clients) {
    for (size_t rank = 0; rank < client.longest.size(); ++rank) {
      const auto& kernel = client.longest[rank];
      text +=
          fmt::format("sluice_longest_kernel_seconds{{{},rank=\"{}\",kernel={}}} {}\n",
                      labels(client), rank + 1, json_quoted(kernel.name), seconds(kernel.duration));
    }
  }
  return text;
}

}  // namespace sluice::share
