#include "share/census.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <thread>

#include "share/roster.h"

namespace sluice::share {
namespace {

using Reports = std::map<std::pair<std::string, uint64_t>, ClientReport>;

constexpr size_t kLongestShown = 3;

std::string printable(std::string text) {
  std::replace_if(text.begin(), text.end(), [](unsigned char c) { return std::iscntrl(c); }, ' ');
  return text;
}

Nanos plausible(Nanos span) { return std::clamp<Nanos>(span, 0ns, 1'000'000h); }

void add_slot(const Slot& slot, Nanos time, ClientReport& report) {
  if (report.pids.empty()) {
    report.name = printable(slot.name.load());
    report.priority = slot.priority;
    report.memory_cap = slot.memory_cap;
    report.state = "stopped";
  }
  if (Roster::is_live(slot, time)) {
    if (slot.busy) report.state = slot.is_held() ? "held" : "busy";
    if (report.state == std::string_view("stopped")) report.state = "idle";
  }
  report.pids.push_back(slot.pid);
  report.memory += slot.memory;
  report.kernels += slot.kernels;
  report.operations += slot.operations;
  report.gates += slot.gates;
  report.busy_time = plausible(report.busy_time + plausible(slot.busy_time));
  report.held_time = plausible(report.held_time + plausible(slot.held_time));
  if (const double slowdown = slot.slowdown; std::isfinite(slowdown)) {
    report.slowdown = std::max(report.slowdown, slowdown);
  }
  for (const Slot::Kernel& kernel : slot.longest) {
    const Nanos duration = plausible(kernel.duration);
    if (duration > 0ns) report.longest.push_back({printable(kernel.name.load()), duration});
  }
  std::sort(report.longest.begin(), report.longest.end(),
            [](const auto& a, const auto& b) { return a.duration > b.duration; });
  report.longest.resize(std::min(report.longest.size(), kLongestShown));
}

Reports read_rosters(const std::filesystem::path& folder) {
  Reports reports;
  for (const std::string& gpu : Roster::gpus_in(folder)) {
    const Roster roster(Roster::path_of(folder, gpu));
    for (const Slot& slot : roster.slots()) {
      const uint64_t id = slot.client;
      if (id == 0 || !roster.is_owned(slot)) continue;
      ClientReport& report = reports[{gpu, id}];
      report.gpu = printable(gpu);
      report.id = id;
      add_slot(slot, now(), report);
    }
  }
  return reports;
}

}  // namespace

std::vector<ClientReport> take_census(const std::filesystem::path& folder, Nanos interval) {
  const Nanos start = now();
  const Reports before = read_rosters(folder);
  std::this_thread::sleep_for(interval);
  const double elapsed = seconds(now() - start);

  std::vector<ClientReport> reports;
  for (auto& [key, report] : read_rosters(folder)) {
    // Totals fall when one of a client's processes ends.
    if (const auto found = before.find(key); found != before.end()) {
      const ClientReport& earlier = found->second;
      const auto share = [&](Nanos span) { return std::clamp(seconds(span) / elapsed, 0.0, 1.0); };
      report.held_share = share(report.held_time - earlier.held_time);
      report.busy_share = share(report.busy_time - earlier.busy_time);
      const uint64_t launches = report.operations - std::min(earlier.operations, report.operations);
      report.launch_rate = static_cast<double>(launches) / elapsed;
    }
    reports.push_back(std::move(report));
  }
  std::stable_sort(reports.begin(), reports.end(), [](const auto& a, const auto& b) {
    return std::tie(a.gpu, a.priority) < std::tie(b.gpu, b.priority);
  });
  return reports;
}

}  // namespace sluice::share
