#include "cmdq/checker/hazards.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cmdq/format/access.h"
#include "cmdq/format/stretches.h"

namespace sluice::cmdq {
namespace {

// A plain file's cache has no addresses, so each token of a head gets this many made-up ones.
constexpr int64_t kPlainTokenBytes = 1 << 24;

// Who last used some bytes.
struct Stretch {
  EntryId writer = -1;
  int64_t readers = -1;  // The newest link of a list, which stretches share when one is split.
};

struct ReaderLink {
  EntryId reader;
  EntryId reported_to;
  int64_t next;
};

struct Space {
  Stretches<Stretch> stretches;
  std::vector<ReaderLink> links;
};

}  // namespace

struct HazardTracker::State {
  void report(EntryId earlier, Hazard::Kind kind, int64_t offset) {
    if (earlier < 0 || earlier == id) return;
    if (!found.empty() && found.back().earlier == earlier && found.back().bank == bank) return;
    found.push_back(
        {earlier, kind, bank, bank == kPlainCache ? offset / kPlainTokenBytes : offset});
  }

  void read(Space& space, int64_t begin, int64_t end) {
    auto& links = space.links;
    const auto last = space.stretches.cut(end);
    for (auto it = space.stretches.cut(begin); it != last; ++it) {
      Stretch& stretch = it->second;
      report(stretch.writer, Hazard::kReadAfterWrite, it->first);
      // Stretches that shared their readers go on sharing them.
      if (links.empty() || links.back().reader != id || links.back().next != stretch.readers)
        links.push_back({id, -1, stretch.readers});
      stretch.readers = std::ssize(links) - 1;
    }
  }

  void write(Space& space, int64_t begin, int64_t end) {
    auto& links = space.links;
    const auto last = space.stretches.cut(end), first = space.stretches.cut(begin);
    for (auto it = first; it != last; ++it) {
      const Stretch& stretch = it->second;
      // Any reader is checked against the writer, so waiting for the readers is enough.
      if (stretch.readers < 0) report(stretch.writer, Hazard::kWriteAfterWrite, it->first);
      for (int64_t i = stretch.readers; i >= 0 && links[i].reported_to != id; i = links[i].next) {
        links[i].reported_to = id;
        report(links[i].reader, Hazard::kWriteAfterRead, it->first);
      }
    }
    space.stretches.replace(first, last, {.writer = id});
  }

  void touch(Space& space, const Access& access) {
    const auto visit = [&](int64_t begin, int64_t end) {
      if (begin < end) access.writes ? write(space, begin, end) : read(space, begin, end);
    };
    if (by_bounds) return visit(access.operand.offset, access.end());
    for_each_byte_range(access, visit);
  }

  void touch_plain_cache(const Entry& entry, const CacheTransfer& cache, bool writes) {
    const Operand view{.offset = cache.t_start * kPlainTokenBytes + cache.d_start,
                       .strides = {kPlainTokenBytes, 1}};
    touch(plain_caches[{entry.layer, cache.layout_id, entry.head, cache.kind}],
          {"cache", view, {cache.t_len, cache.d_len}, writes});
  }

  int64_t max_position;
  bool by_bounds;
  std::set<int32_t> banks;

  std::map<int32_t, Space> spaces;
  std::map<std::tuple<int32_t, int32_t, int32_t, Role>, Space> plain_caches;

  EntryId id = -1;
  int32_t bank = 0;
  std::vector<Hazard> found;
};

HazardTracker::HazardTracker(int64_t max_position, bool by_bounds, std::set<int32_t> banks)
    : state_(new State{max_position, by_bounds, std::move(banks)}) {}

HazardTracker::~HazardTracker() = default;

const std::vector<Hazard>& HazardTracker::add(EntryId id, const Entry& entry) {
  State& state = *state_;
  state.id = id;
  state.found.clear();
  const auto* cache = std::get_if<CacheTransfer>(&entry.command);
  const std::vector<Access> accesses = accesses_of(entry, state.max_position);
  for (const bool writes : {false, true}) {
    for (const Access& access : accesses) {
      const bool plain = cache && cache->t_max == 0 && access.operand.bank == kDram;
      state.bank = plain ? kPlainCache : access.operand.bank;
      if (access.writes != writes) continue;
      if (!state.banks.empty() && !state.banks.contains(state.bank)) continue;
      plain ? state.touch_plain_cache(entry, *cache, writes)
            : state.touch(state.spaces[state.bank], access);
    }
  }
  const auto key = [](const Hazard& hazard) { return std::pair(hazard.earlier, hazard.bank); };
  std::ranges::stable_sort(state.found, {}, key);
  state.found.erase(std::ranges::unique(state.found, {}, key).begin(), state.found.end());
  return state.found;
}

}  // namespace sluice::cmdq
