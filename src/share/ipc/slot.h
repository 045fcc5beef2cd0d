#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>

#include "share/policy/admission.h"
#include "share/policy/pressure.h"

// The layout of shared state. A change needs a new ClientTable::kExtension, unless it adds a field
// at the end whose zero means what earlier releases do. Other processes may write anything to it,
// so every bit pattern must be harmless.
namespace sluice::share {

// The largest that the architecture's kernels use.
#ifdef __aarch64__
constexpr size_t kPageSize = 65536;
#else
constexpr size_t kPageSize = 4096;
#endif

template <size_t kLength>
class SharedLetters {
 public:
  void store(std::string_view text) {
    for (size_t i = 0; i < letters_.size(); ++i) {
      letters_[i].store(i < text.size() ? text[i] : '\0', std::memory_order_relaxed);
    }
  }

  std::string load() const {
    std::string text;
    for (const auto& letter : letters_) text += letter.load(std::memory_order_relaxed);
    return text.substr(0, text.find('\0'));
  }

 private:
  std::array<std::atomic<char>, kLength> letters_;
};

using SharedText = SharedLetters<256>;

// What a process, or a thread client, tells the others about itself on one GPU.
// It is a page of its own because the driver pins it.
struct alignas(kPageSize) Slot {
  template <class T>
  using Field = std::atomic<T>;

  Field<Mask> gate;  // The GPU polls this. Anyone recomputes it.

  alignas(64) Field<uint64_t> client;  // Zero in a free slot.
  Field<uint64_t> domain;
  Field<uint8_t> priority;
  Field<uint8_t> busy;
  Field<uint8_t> backlogged;
  Field<uint8_t> exempt;
  Field<OverlapLevel> overlap_level;
  Field<Bound> bound;
  Field<Nanos> heartbeat;
  Field<Nanos> due;            // When it expects its next operation to retire.
  Field<Nanos> blocked_since;  // In a call that may wait for the others' work, or zero.
  Field<Nanos> served;
  Field<uint64_t> memory;

  // For people only.
  struct Kernel {
    SharedText name;
    Field<Nanos> duration;
  };
  alignas(64) Field<uint64_t> kernels;
  Field<uint64_t> operations;
  Field<uint64_t> gates;
  Field<uint64_t> memory_cap;
  Field<Nanos> busy_time;
  Field<Nanos> held_time;
  Field<float> slowdown;
  Field<int32_t> pid;
  SharedText name;
  std::array<Kernel, 3> longest;

  Field<Nanos> preemption_budget;  // How long it can wait for a lower client to yield.
  Field<Mask> awaited;             // The classes of the gates in its queues, if it knows them.
  SharedLetters<512> labels;       // For metrics, as in SLUICE_LABELS.

  // Of each of the longest.
  struct Treatment {
    Field<uint8_t> is_cut;
    SharedText why_whole;
  };
  std::array<Treatment, 3> treatments;

  Field<Nanos> throttled_until;  // By its duty cycle.
  Field<Pressure> pressure;
  Field<uint8_t> misses_target;  // Its slowdown is too high under the most pressure that it has.

  enum Command : uint8_t { kNoCommand, kPause, kResume };
  Field<Command> command;  // People write this, and the owner takes it.
  Field<uint8_t> is_paused;

  // As in MemoryState.
  struct Swap {
    Field<uint8_t> swaps, swaps_when_idle, is_idle, is_taking;
    Field<uint8_t> is_refusing;  // It was to move, and couldn't.
    Field<uint64_t> movable, swapped, claim;
    Field<uint64_t> free;  // On the GPU, for a waiting client that has no context to ask in.
    Field<Nanos> last_use, waiting_since;
    Field<Nanos> last_progress;  // In moving memory.
    Field<Nanos> published;      // When the sizes were last brought up to date.
    Field<uint64_t> swaps_out, swaps_in;
    SharedText why_fixed;  // Of the memory that isn't movable.
  };
  Swap swap;

  // Whether it may have memory to move that it hasn't offered since `time`.
  bool has_stale_offer(Nanos time) const {
    return (swap.swaps || swap.swaps_when_idle) && memory > 0 && swap.published.load() < time;
  }
  bool is_held() const { return busy && ((awaited ? awaited.load() : kBrief) & ~gate); }
};

static_assert(sizeof(Slot) == kPageSize && std::atomic<Nanos>::is_always_lock_free);

}  // namespace sluice::share
