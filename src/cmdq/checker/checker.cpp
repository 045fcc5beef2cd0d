#include "cmdq/checker/checker.h"

#include <set>

#include "cmdq/checker/hazards.h"
#include "cmdq/checker/reachability.h"
#include "cmdq/checker/rules.h"
#include "cmdq/format/access.h"
#include "cmdq/format/runs.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kMaxCacheTokens = 1 << 24, kMaxBatch = 1 << 16;

struct Race {
  Hazard hazard;
  EntryId later;
};

// The hazards that no chain of dependencies orders, earliest first.
std::vector<Race> find_races(const Queue& queue, Reachability& paths, HazardTracker tracker) {
  std::vector<Race> doubts;
  std::vector<Reachability::Pair> pairs;
  for (const int32_t node : paths.order()) {
    if (node >= std::ssize(queue.entries)) continue;
    for (const Hazard& hazard : tracker.add(node, queue.entries[node])) {
      if (paths.is_evident({hazard.earlier, node})) continue;
      doubts.push_back({hazard, node});
      pairs.push_back({hazard.earlier, node});
    }
  }
  std::vector<Race> races;
  for (const size_t index : paths.unordered(pairs)) races.push_back(doubts[index]);
  return races;
}

[[noreturn]] void refuse_race(const Queue& queue, const Race& race) {
  const auto& [earlier, kind, bank, offset] = race.hazard;
  constexpr const char* kKinds[] = {"read-after-write", "write-after-read", "write-after-write"};
  const std::string place = bank == kDram ? fmt::format("DRAM address {}", offset)
                            : bank == kPlainCache
                                ? fmt::format("token {} of the KV cache", offset)
                                : fmt::format("SPM bank {} at offset {}", bank, offset);
  fail("{} hazard: {} {} {}, which {} {}, and no dependency orders them", kKinds[kind],
       entry_label(queue, race.later), kind == Hazard::kReadAfterWrite ? "reads" : "writes", place,
       entry_label(queue, earlier), kind == Hazard::kWriteAfterRead ? "reads" : "writes");
}

void check_hazards(const Queue& queue) {
  const Dependencies graph(queue);
  Reachability paths(graph);
  // Whole bounds clear most banks at little cost. Only the others are followed byte by byte.
  std::set<int32_t> suspects;
  for (const Race& race : find_races(queue, paths, HazardTracker(queue.max_position, true)))
    suspects.insert(race.hazard.bank);
  if (suspects.empty()) return;
  const auto races = find_races(queue, paths, HazardTracker(queue.max_position, false, suspects));
  if (!races.empty()) refuse_race(queue, races.front());
}

void check_port(const Port& port, int64_t dram_bytes) {
  const Dims shape = layout_of(port);
  check_view(port.name, port.data, shape);
  const Access access{"dram", with_strides(port.data, shape), shape};
  if (access.end() > dram_bytes)
    fail("'{}' lies past the program's {} bytes of DRAM", port.name, dram_bytes);
}

void check_phase(const Phase& phase, const Program& program) {
  const int64_t dram_bytes = program.dram_bytes,
                tokens = program.decoder ? program.decoder->max_tokens : 0;
  const Queue& queue = phase.queue;
  check(queue, program.hardware);
  for (const auto* ports : {&phase.inputs, &phase.outputs})
    for (const Port& port : *ports) check_port(port, dram_bytes);
  for (EntryId id = 0; id < std::ssize(queue.entries); ++id) {
    const Engine engine = engine_of(queue.entries[id].opcode);
    if (engine != Engine::kDma && engine != Engine::kHost) continue;
    const auto* cache = std::get_if<CacheTransfer>(&queue.entries[id].command);
    if (cache && cache->at_position && cache->t_max < tokens)
      fail("{} has room for {} of the decoder's {} tokens", entry_label(queue, id), cache->t_max,
           tokens);
    for (const Access& access : accesses_of(queue.entries[id], queue.max_position)) {
      if (access.operand.bank != kDram) continue;
      program.hardware.check_dram_holds(access.end());
      if (access.end() <= dram_bytes) continue;
      fail("{} reaches DRAM address {}, past the program's {} bytes", entry_label(queue, id),
           access.end(), dram_bytes);
    }
  }
}

}  // namespace

void check(const Queue& queue, const Hardware& hardware) {
  if (std::max(queue.max_position, queue.tokens) > kMaxCacheTokens)
    fail("the queue's context is over the limit of {} tokens", kMaxCacheTokens);
  for (EntryId id = 0; id < std::ssize(queue.entries); ++id) {
    try {
      check_entry(queue.entries[id], hardware, queue.max_position);
    } catch (const InputError& mistake) {
      fail("{}: {}", entry_label(queue, id), mistake.what());
    }
  }
  check_hazards(queue);
}

void check(const Program& program) {
  if (std::ssize(program.constants) > program.dram_bytes)
    fail("the constants are larger than the program's {} bytes of DRAM", program.dram_bytes);
  check_phase(program.main, program);
  if (!program.decoder) return;
  if (program.decoder->batch < 1 || program.decoder->batch > kMaxBatch)
    fail("the decoder's batch is {}, not 1 to {}", program.decoder->batch, kMaxBatch);
  try {
    check_phase(program.decoder->decode, program);
  } catch (const InputError& mistake) {
    fail("the decode queue: {}", mistake.what());
  }
}

}  // namespace sluice::cmdq
