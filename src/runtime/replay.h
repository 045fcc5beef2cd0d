#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "runtime/device.h"
#include "runtime/executable.h"

namespace sluice::runtime {

// Runs a segment of a plan as one recorded launch, in a way that its caller can't see.
//
// A recording has fixed addresses. An allocator that is asked the same things in a loop soon gives
// the same answers, so there is a recording for each of the few sets of addresses that recur.
// Memory that keeps moving is *staged*: the recording has a place of its own for it, and it is
// copied there or from there.
class Replayer {
 public:
  // Memory that the segment uses, and that is allocated outside it.
  struct Port {
    enum class Use : uint8_t { kRead, kWritten, kUpdated, kScratch };

    int storage;
    TensorSpec spec;
    Use use;
  };
  // Enqueues the segment's steps on a stream. Memory is by storage, here and below.
  using Steps = std::function<void(std::span<Memory>, Stream)>;

  // Nothing is recorded in the first `plain_runs` on a stream.
  Replayer(const Environment& environment, std::vector<Port> ports, size_t most_copied_bytes,
           int plain_runs);

  // If false, the caller runs the steps itself.
  bool try_run(std::span<const Memory> memory, Stream stream, const Steps& steps);

 private:
  using Addresses = std::vector<void*>;  // By port.

  struct Tape {
    Addresses addresses;
    Addresses places;  // Where the recording has each port.
    std::shared_ptr<void> reservation;
    std::unique_ptr<Recording> recording;  // Null until the addresses recur.
  };
  // What is known of one stream's runs.
  struct History {
    std::deque<Tape> tapes;       // The latest first.
    std::vector<bool> is_staged;  // By port.
    size_t copied_bytes = 0;
    int64_t runs = 0;
    int misses = 0;  // In a row.
    int64_t attempts = 0;
  };

  // Whether it staged anything.
  bool stage_what_moved(History& history, const Addresses& addresses) const;
  // The tape for these addresses, unless they are new.
  static Tape* recall(History& history, Addresses addresses);
  void record(History& history, std::span<const Memory> memory, Stream stream,
              const Steps& steps) const;
  void replay(const Tape& tape, std::span<const Memory> memory, Stream stream) const;

  const Environment& environment_;
  std::vector<Port> ports_;
  size_t most_copied_bytes_;
  int plain_runs_;
  std::mutex mutex_;
  std::map<Stream, History> histories_;
};

}  // namespace sluice::runtime
