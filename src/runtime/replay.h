#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/plan.h"

namespace sluice::runtime {

// Runs a bound plan as one recorded launch, in a way that its caller can't see.
//
// A recording has fixed addresses. An input that stays where it was, as a weight does, is read
// there; one that has moved is from then on copied to a fixed place first. Outputs are copied to
// fresh tensors. Where those copies would cost more than the launches, nothing is recorded.
class Replayer {
 public:
  Replayer(const Plan& plan, const BoundPlan& bound);

  // The outputs; or nothing, and then the caller runs the plan itself.
  std::optional<std::vector<Memory>> try_run(std::span<const Memory> inputs, Stream stream);

 private:
  struct Tape {
    std::vector<void*> last_seen;  // By input, as are the next two.
    std::vector<bool> moves;
    std::vector<void*> input_places;
    std::vector<void*> output_places;
    std::shared_ptr<void> reservation;
    std::unique_ptr<Recording> recording;
    int attempts_left = 4;
  };

  bool is_worthwhile(const Tape& tape) const;
  void record(Tape& tape, std::span<const Memory> inputs, Stream stream) const;
  std::vector<Memory> replay(Tape& tape, std::span<const Memory> inputs, Stream stream) const;

  const Plan& plan_;
  const BoundPlan& bound_;
  bool enabled_;
  std::mutex mutex_;
  std::map<Stream, Tape> tapes_;
};

}  // namespace sluice::runtime
