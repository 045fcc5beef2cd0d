#pragma once

#include "onnx/ops/common.h"

// Loops, which are either unrolled or left to the host to run.
namespace sluice::onnx {

struct Turn {
  Value time;                      // An int64 scalar.
  std::function<Value(Value)> of;  // This turn's element of a tensor, along axis 0.
};

struct Carried {
  std::vector<Value> state;
  std::vector<Value> slices;  // Of one turn; or of all, stacked along a new axis 0.
};

using LoopBody = std::function<Carried(const Turn&, const std::vector<Value>& state)>;

// Whether the host may run this node's loop, and whether it should for this many turns.
bool may_roll(const Call& call);
bool should_roll(const Call& call, const Size& turns);

// Runs `body` at each time below `turns`. Slices are stacked by time, whichever way it runs.
Carried repeat(Call& call, const Size& turns, std::vector<Value> state, const LoopBody& body,
               bool backward = false);

// One that the host runs for at most `most_turns`, while the first element of the state is true.
// `known_turns` is asked once the body is translated, and gives nothing if only the data can tell.
Carried rolled_loop(Call& call, Value most_turns, std::vector<Value> state, const LoopBody& body,
                    const std::function<std::optional<Size>(Value goes_on)>& known_turns);

}  // namespace sluice::onnx
