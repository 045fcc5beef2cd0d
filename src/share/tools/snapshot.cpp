#include "share/tools/snapshot.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "share/ipc/client_table.h"
#include "share/ipc/notice.h"
#include "support/text.h"

namespace sluice::share {
namespace {

using Reports = std::map<std::pair<std::string, uint64_t>, ClientReport>;

constexpr size_t kLongestShown = 3;

Nanos plausible(Nanos span) { return std::clamp<Nanos>(span, 0ns, 1'000'000h); }

ClientReport& add_process(Reports& reports, const Notice& process, ClientReport::State state) {
  ClientReport& report = reports[{process.gpu, process.client}];
  if (report.pids.empty())
    report = {printable(process.gpu), process.client, printable(process.name), process.priority};
  report.pids.push_back(process.pid);
  report.state = std::max(report.state, state);
  return report;
}

void add_labels(ClientReport& report, const std::string& text) {
  constexpr std::string_view kTaken[] = {"gpu", "client", "id", "rank", "kernel"};
  for (const std::string_view pair : split_words(text, ",")) {
    const size_t end = pair.find_first_not_of("abcdefghijklmnopqrstuvwxyz_0123456789");
    const std::string_view key = pair.substr(0, end);
    if (end == pair.npos || pair[end] != '=' || pair[0] < 'a' || std::ranges::count(kTaken, key))
      continue;
    report.labels.emplace(key, printable(std::string(pair.substr(end + 1))));
  }
}

void add_slot(Reports& reports, const std::string& gpu, const Slot& slot) {
  using enum ClientReport::State;
  const auto state = !is_live(slot, system_clock().now())   ? kStopped
                     : slot.is_paused                       ? kPaused
                     : slot.swap.waiting_since.load() > 0ns ? kWaiting
                     : slot.is_held()                       ? kHeld
                     : slot.busy                            ? kBusy
                     : slot.swap.swapped > 0                ? kSwapped
                                                            : kIdle;
  ClientReport& report =
      add_process(reports, {gpu, slot.client, slot.pid, slot.priority, slot.name.load()}, state);
  add_labels(report, slot.labels.load());
  report.memory_cap = slot.memory_cap;
  report.memory += slot.memory;
  report.swapped += slot.swap.swapped;
  report.movable += slot.swap.movable;
  report.is_swappable |= slot.swap.swaps || slot.swap.swaps_when_idle;
  if (slot.memory > slot.swap.swapped + slot.swap.movable)
    report.why_fixed = printable(slot.swap.why_fixed.load());
  report.swaps_out += slot.swap.swaps_out;
  report.swaps_in += slot.swap.swaps_in;
  report.misses_target |= slot.misses_target != 0;
  report.kernels += slot.kernels;
  report.operations += slot.operations;
  report.gates += slot.gates;
  report.busy_time = plausible(report.busy_time + plausible(slot.busy_time));
  report.held_time = plausible(report.held_time + plausible(slot.held_time));
  if (const double slowdown = slot.slowdown; std::isfinite(slowdown)) {
    report.slowdown = std::max(report.slowdown, slowdown);
  }
  for (size_t rank = 0; const auto& [name, stored] : slot.longest) {
    const auto& [is_cut, why_whole] = slot.treatments[rank++];
    const Nanos duration = plausible(stored);
    if (duration > 0ns)
      report.longest.push_back(
          {printable(name.load()), duration, is_cut != 0, printable(why_whole.load())});
  }
  std::sort(report.longest.begin(), report.longest.end(),
            [](const auto& a, const auto& b) { return a.duration > b.duration; });
  report.longest.resize(std::min(report.longest.size(), kLongestShown));
}

Reports read_folder(const std::filesystem::path& folder) {
  Reports reports;
  std::error_code deleted;
  for (const auto& entry : std::filesystem::directory_iterator(folder, deleted)) {
    const std::filesystem::path& file = entry.path();
    if (const auto notice = Notice::read(file))
      add_process(reports, *notice, ClientReport::kUnscheduled);
    if (file.extension() != ClientTable::kExtension) continue;
    ClientTable::read(file, [&](const Slot& slot) { add_slot(reports, file.stem(), slot); });
  }
  return reports;
}

}  // namespace

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return std::iscntrl(letter); }, ' ');
  return text;
}

Snapshot take_snapshot(const std::filesystem::path& folder, Nanos interval) {
  const Nanos start = system_clock().now();
  const Reports before = read_folder(folder);
  system_clock().sleep(interval);
  const double elapsed = seconds(system_clock().now() - start);

  std::vector<ClientReport> reports;
  for (auto& [key, report] : read_folder(folder)) {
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
  return {printable(folder), reports};
}

}  // namespace sluice::share
