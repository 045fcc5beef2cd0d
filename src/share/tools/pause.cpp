#include "share/tools/pause.h"

#include <fmt/ranges.h>

#include <map>

#include "share/ipc/client_table.h"
#include "share/sizes.h"
#include "share/tools/snapshot.h"
#include "support/error.h"
#include "support/progress.h"

namespace sluice::share {
namespace {

using Tables = std::vector<std::filesystem::path>;

std::pair<uint64_t, Tables> find_client(const std::filesystem::path& folder,
                                        const std::string& given) {
  std::map<uint64_t, Tables> matches;
  std::vector<std::string> names, ids;
  for (const ClientReport& report : take_snapshot(folder, 1ms).clients) {
    const std::string id = fmt::format("{:016x}", report.id);
    const auto is_given = [&](int pid) { return std::to_string(pid) == given; };
    names.push_back(report.name);
    if (report.name != printable(given) && id != given &&
        std::ranges::none_of(report.pids, is_given))
      continue;
    if (report.state == ClientReport::kUnscheduled)
      fail<Error>("'{}' runs unscheduled", report.name);
    if (!matches.contains(report.id))
      ids.push_back(fmt::format("{} (pid {})", id, report.pids.front()));
    matches[report.id].push_back(folder / (report.gpu + ClientTable::kExtension));
  }
  if (names.empty())
    fail("no client is called '{}': {} has none", printable(given), folder.string());
  if (matches.empty())
    fail("no client is called '{}'; there are '{}'", printable(given), fmt::join(names, "', '"));
  if (matches.size() > 1)
    fail("{} clients are called '{}'; give the id or pid of one: {}", matches.size(),
         printable(given), fmt::join(ids, ", "));
  return *matches.begin();
}

// Over a client's processes.
struct Standing {
  bool has_complied = true;
  bool is_working = false;
  uint64_t movable = 0, swapped = 0;
  Nanos last_progress{};
  std::string refusal;
};

Standing standing_of(uint64_t client, const Tables& tables, bool is_paused, Nanos asked) {
  Standing all;
  for (const auto& table : tables) {
    ClientTable::read(table, [&](const Slot& slot) {
      if (slot.client != client) return;
      all.has_complied &= slot.command == Slot::kNoCommand && (slot.is_paused != 0) == is_paused;
      all.is_working |= (slot.busy && !slot.is_held()) || slot.has_stale_offer(asked);
      all.movable += slot.swap.movable;
      all.swapped += slot.swap.swapped;
      all.last_progress = std::max(all.last_progress, sane(slot.swap.last_progress));
      if (slot.swap.is_refusing) all.refusal = printable(slot.swap.why_fixed.load());
    });
  }
  return all;
}

}  // namespace

std::string set_paused(const std::filesystem::path& folder, const std::string& client,
                       bool is_paused) {
  const auto [id, tables] = find_client(folder, client);
  for (const auto& table : tables)
    ClientTable::send(table, id, is_paused ? Slot::kPause : Slot::kResume);

  Clock& clock = system_clock();
  const std::string name = printable(client);
  Progress progress(is_paused ? "Swapping out" : "Swapping in", 1);
  uint64_t most_left = 1;
  for (const Nanos start = clock.now();;) {
    clock.sleep(timing::kIdlePoll);
    const Standing now = standing_of(id, tables, is_paused, start);
    const Nanos stalled = clock.now() - std::clamp(now.last_progress, start, clock.now());
    const uint64_t left = is_paused ? now.movable : now.swapped;
    most_left = std::max(most_left, left);
    if (left > 0) progress.reach(1 - static_cast<double>(left) / static_cast<double>(most_left));
    if (!now.has_complied) {
      if (stalled > timing::kSwapGrace)
        fail<Error>("'{}' doesn't answer; if it is stopped, it will comply once it goes on", name);
    } else if (!is_paused) {
      if (now.swapped == 0) return fmt::format("'{}' goes on", name);
      if (stalled > timing::kSwapGrace)
        return fmt::format("'{}' goes on once there is room for {}", name, size_text(now.swapped));
    } else if (!now.refusal.empty()) {
      fail<Error>("'{}' is paused, but keeps its memory: {}", name, now.refusal);
    } else if (!now.is_working && now.movable == 0) {
      return fmt::format(
          "'{}' is paused{}", name,
          now.swapped ? fmt::format(", with {} on the host", size_text(now.swapped)) : "");
    } else if (stalled > timing::kSwapPatience) {
      fail<Error>("'{}' is paused, but the work that it had queued is still running", name);
    }
  }
}

}  // namespace sluice::share
