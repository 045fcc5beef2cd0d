#include "runtime/replay.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/log.h"

namespace sluice::runtime {
namespace {

// A replay is itself up to three launches.
constexpr size_t kMinSteps = 5;
// Larger work hides its launches anyway.
constexpr size_t kMaxRecordingBytes = size_t{512} << 20;
constexpr size_t kMaxCopiedBytes = size_t{64} << 20;
// A GPU copies about this much in the time that one launch takes.
constexpr size_t kCopiedBytesPerStep = size_t{2} << 20;
constexpr size_t kMaxStreams = 8;

// Recordings for one stream share memory, so the launches of two replays must not interleave.
std::mutex replay_mutex;

}  // namespace

Replayer::Replayer(const Plan& plan, const BoundPlan& bound)
    : plan_(plan),
      bound_(bound),
      enabled_(plan.environment().replay && bound.step_count() >= kMinSteps &&
               bound.recording_bytes().value_or(SIZE_MAX) <= kMaxRecordingBytes) {}

std::optional<std::vector<Memory>> Replayer::try_run(std::span<const Memory> inputs,
                                                     Stream stream) {
  if (!enabled_ || !plan_.environment().device->can_replay(stream)) return {};
  // Never waits: the holder may be inside the host, waiting for a lock of this thread's.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || (tapes_.size() == kMaxStreams && !tapes_.contains(stream))) return {};

  const auto [entry, is_first_run] = tapes_.try_emplace(stream);
  Tape& tape = entry->second;
  tape.last_seen.resize(inputs.size());
  tape.moves.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool moved = std::exchange(tape.last_seen[i], inputs[i].data) != inputs[i].data;
    if (!moved || is_first_run || tape.moves[i]) continue;
    tape.moves[i] = true;
    tape.recording.reset();
  }
  if (!tape.recording && !is_first_run && tape.attempts_left > 0) {
    --tape.attempts_left;
    if (is_worthwhile(tape)) record(tape, inputs, stream);
  }
  if (!tape.recording) return {};
  return replay(tape, inputs, stream);
}

bool Replayer::is_worthwhile(const Tape& tape) const {
  const loop::Program& program = plan_.program();
  size_t copied = 0;
  for (const TensorSpec& output : bound_.outputs()) copied += output.span_bytes();
  for (size_t i = 0; i < tape.moves.size(); ++i) {
    if (!tape.moves[i]) continue;
    // A copy would take the update in the input's place.
    if (std::ranges::count(program.updated_inputs, program.inputs[i], &loop::Buffer::storage)) {
      return false;
    }
    copied += bound_.inputs()[i].span_bytes();
  }
  return copied <= std::min(kMaxCopiedBytes, kCopiedBytesPerStep * bound_.step_count());
}

void Replayer::record(Tape& tape, std::span<const Memory> inputs, Stream stream) const {
  Host& host = *plan_.environment().host;
  const auto run_on = [&](Stream capturing) {
    std::vector<Memory> placed(inputs.begin(), inputs.end());
    tape.input_places.clear();
    tape.output_places.clear();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (tape.moves[i]) placed[i] = host.allocate(bound_.inputs()[i], stream);
      tape.input_places.push_back(placed[i].data);
    }
    for (const Memory& output : bound_.run(placed, stream, capturing)) {
      tape.output_places.push_back(output.data);
    }
  };
  try {
    tape.recording = plan_.environment().device->record(stream, [&](Stream capturing) {
      tape.reservation = host.isolate(stream, capturing, [&] { run_on(capturing); });
    });
  } catch (const std::exception& error) {
    log::info("a plan can't be recorded, so it runs launch by launch: {}", error.what());
    tape.attempts_left = 0;
  }
}

std::vector<Memory> Replayer::replay(Tape& tape, std::span<const Memory> inputs,
                                     Stream stream) const {
  const Environment& environment = plan_.environment();
  std::vector<Copy> copies_in, copies_out;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!tape.moves[i]) continue;
    copies_in.push_back({tape.input_places[i], inputs[i].data, bound_.inputs()[i].span_bytes()});
  }
  std::vector<Memory> outputs;
  for (const TensorSpec& spec : bound_.outputs()) {
    void* place = tape.output_places[outputs.size()];
    outputs.push_back(environment.host->allocate(spec, stream));
    copies_out.push_back({outputs.back().data, place, spec.span_bytes()});
  }

  const std::scoped_lock lock(replay_mutex);
  environment.device->copy_all(copies_in, stream);
  tape.recording->replay(stream);
  environment.device->copy_all(copies_out, stream);
  return outputs;
}

}  // namespace sluice::runtime
