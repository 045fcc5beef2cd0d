#include "runtime/replay.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/log.h"

namespace sluice::runtime {
namespace {

using Use = Replayer::Port::Use;

constexpr size_t kMaxStreams = 8;
constexpr size_t kMaxTapes = 4;
// Up to this size, memory is staged as soon as it moves. Anything larger gets a few runs to settle.
constexpr size_t kCheapToStageBytes = size_t{1} << 20;
constexpr int kMissesBeforeStaging = 4;
constexpr size_t kMaxStagedScratchBytes = size_t{512} << 20;
// Recording costs a few plain runs, so it is rationed.
constexpr int64_t kFirstAttempts = 8;
constexpr int64_t kHastyAttempts = 3;  // In a run that has just staged something more.
constexpr int64_t kRunsForAnAttempt = 64;
constexpr int64_t kGivenUp = INT64_MAX;

// Recordings for one stream share memory, so the launches of two replays must not interleave.
std::mutex replay_mutex;

}  // namespace

Replayer::Replayer(const Environment& environment, std::vector<Port> ports,
                   size_t most_copied_bytes, int plain_runs)
    : environment_(environment),
      ports_(std::move(ports)),
      most_copied_bytes_(most_copied_bytes),
      plain_runs_(plain_runs) {
  std::erase_if(ports_, [](const Port& port) { return port.spec.span_bytes() == 0; });
  std::ranges::stable_sort(ports_, {}, [](const Port& port) { return port.spec.span_bytes(); });
}

bool Replayer::try_run(std::span<const Memory> memory, Stream stream, const Steps& steps) {
  if (!environment_.device->can_replay(stream)) return false;
  // Never waits: the holder may be inside the host, waiting for a lock of this thread's.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (histories_.size() == kMaxStreams && !histories_.contains(stream))) return false;
  History& history = histories_[stream];
  history.is_staged.resize(ports_.size());

  Addresses addresses;
  addresses.reserve(ports_.size());
  for (const Port& port : ports_) addresses.push_back(memory[port.storage].data);
  const bool is_drifting = !history.tapes.empty() && stage_what_moved(history, addresses);
  const Tape* tape = recall(history, std::move(addresses));

  const int64_t ration =
      is_drifting ? kHastyAttempts : kFirstAttempts + history.runs / kRunsForAnAttempt;
  const bool may_record = ++history.runs > plain_runs_ && history.attempts < ration;
  if (tape && !tape->recording && may_record) record(history, memory, stream, steps);
  if (!tape || !tape->recording) return false;
  replay(*tape, memory, stream);
  return true;
}

bool Replayer::stage_what_moved(History& history, const Addresses& addresses) const {
  const Addresses& last = history.tapes.front().addresses;
  bool staged = false;
  const bool is_restless = history.misses >= kMissesBeforeStaging;
  for (size_t i = 0; i < ports_.size(); ++i) {
    // A copy would take the update in the original's place.
    if (addresses[i] == last[i] || history.is_staged[i] || ports_[i].use == Use::kUpdated) continue;
    const size_t bytes = ports_[i].spec.span_bytes();
    const size_t copied = history.copied_bytes + (ports_[i].use == Use::kScratch ? 0 : bytes);
    if (bytes > (is_restless ? kMaxStagedScratchBytes : kCheapToStageBytes)) break;
    if (copied > most_copied_bytes_) continue;
    history.is_staged[i] = staged = true;
    history.copied_bytes = copied;
  }
  if (!staged) return false;
  for (Tape& tape : history.tapes) tape = {std::move(tape.addresses)};
  return true;
}

Replayer::Tape* Replayer::recall(History& history, Addresses addresses) {
  std::deque<Tape>& tapes = history.tapes;
  const auto found = std::ranges::find_if(tapes, [&](const Tape& tape) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (addresses[i] != tape.addresses[i] && !history.is_staged[i]) return false;
    }
    return true;
  });
  if (found != tapes.end()) {
    history.misses = 0;
    std::rotate(tapes.begin(), found, found + 1);
    return &tapes.front();
  }
  history.misses = std::min(history.misses + 1, kMissesBeforeStaging);
  if (tapes.size() == kMaxTapes) tapes.pop_back();
  tapes.push_front({std::move(addresses)});
  return nullptr;
}

void Replayer::record(History& history, std::span<const Memory> memory, Stream stream,
                      const Steps& steps) const {
  Tape& tape = history.tapes.front();
  Host& host = *environment_.host;
  const auto run_on = [&](Stream capturing) {
    std::vector<Memory> placed(memory.begin(), memory.end());
    tape.places.assign(ports_.size(), nullptr);
    for (size_t i = 0; i < ports_.size(); ++i) {
      if (!history.is_staged[i]) continue;
      auto [storage, spec, use] = ports_[i];
      // Few sizes of arena keep the recordings' memory from growing with each new shape.
      if (use == Use::kScratch) spec.sizes = {int64_t(std::bit_ceil(spec.span_bytes()))};
      placed[storage] = host.allocate(spec, stream);
      tape.places[i] = placed[storage].data;
    }
    steps(placed, capturing);
  };
  ++history.attempts;
  try {
    tape.recording = environment_.device->record(stream, [&](Stream capturing) {
      tape.reservation = host.isolate(stream, capturing, [&] { run_on(capturing); });
    });
  } catch (const std::exception& error) {
    log::info("steps can't be recorded, so they run launch by launch: {}", error.what());
    history.attempts = kGivenUp;
  }
}

void Replayer::replay(const Tape& tape, std::span<const Memory> memory, Stream stream) const {
  std::vector<Copy> copies_in, copies_out;
  for (size_t i = 0; i < ports_.size(); ++i) {
    if (!tape.places[i]) continue;
    const auto& [storage, spec, use] = ports_[i];
    void* const own = memory[storage].data;
    if (use == Use::kRead) copies_in.push_back({tape.places[i], own, spec.span_bytes()});
    if (use == Use::kWritten) copies_out.push_back({own, tape.places[i], spec.span_bytes()});
  }
  const std::scoped_lock lock(replay_mutex);
  environment_.device->copy_all(copies_in, stream);
  tape.recording->replay(stream);
  environment_.device->copy_all(copies_out, stream);
}

}  // namespace sluice::runtime
