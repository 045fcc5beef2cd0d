#include "onnx/ops/loops.h"

#include <utility>

#include "onnx/host_ops.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kMostUnrolledTurns = 8;
constexpr int64_t kGuessedTurns = 64;
constexpr int64_t kNodesPerTurn = 20;

Value true_flag(Graph& graph) { return full(graph, {DType::kBool, {}}, 1); }

Carried unrolled_loop(Call& call, int64_t turns, std::vector<Value> state, const LoopBody& body,
                      bool backward) {
  const auto at = [&](int64_t time) { return full(call.graph(), {DType::kInt64, {}}, time); };
  if (turns == 0) {  // A turn on zeros tells the slices' types.
    const auto zeros = [&](Value x) {
      return full(call.graph(), {x.dtype(), sub_shape(x.shape(), 1, x.rank())}, 0);
    };
    std::vector<Value> slices = body({at(0), zeros}, state).slices;
    for (Value& part : slices) part = slice(unsqueeze(part, 0), 0, 0, 0);
    return {state, slices};
  }
  call.unroll(std::min(turns, kMaxNodes) * kNodesPerTurn);
  std::vector<std::vector<Value>> history;
  for (int64_t turn = 0; turn < turns; ++turn) {
    const int64_t time = backward ? turns - 1 - turn : turn;
    Carried next = body({at(time), [&](Value x) { return pick(x, 0, time); }}, state);
    state = std::move(next.state);
    history.resize(next.slices.size());
    for (size_t i = 0; i < history.size(); ++i) history[i].push_back(next.slices[i]);
  }
  Carried result{state};
  for (std::vector<Value>& slices : history) {
    if (backward) std::ranges::reverse(slices);
    result.slices.push_back(stack(slices, 0));
  }
  return result;
}

}  // namespace

bool may_roll(const Call& call) {
  return call.host().allowed() && !call.host().policy.unrolled.contains(call.name());
}

bool should_roll(const Call& call, const Size& turns) {
  if (!may_roll(call)) return false;
  return !turns.is_constant() ||
         (call.host().policy.work == HostWork::kWhereFaster && turns.value() > kMostUnrolledTurns);
}

Carried repeat(Call& call, const Size& turns, std::vector<Value> state, const LoopBody& body,
               bool backward) {
  if (!should_roll(call, turns))
    return unrolled_loop(call, turns.value(), std::move(state), body, backward);

  const auto timed_body = [&](const Turn& turn, const std::vector<Value>& given) {
    const Value time = backward ? (turns - 1) - turn.time : turn.time;
    Carried next =
        body({time, [&](Value x) { return take(x, time, 0); }}, {given.begin() + 1, given.end()});
    next.state.insert(next.state.begin(), true_flag(call.graph()));
    return next;
  };
  state.insert(state.begin(), true_flag(call.graph()));
  Carried result = rolled_loop(call, full(call.graph(), {DType::kInt64, {}}, turns),
                               std::move(state), timed_body, [&](Value) { return turns; });
  result.state.erase(result.state.begin());
  for (Value& stacked : result.slices) stacked = backward ? flip(stacked, 0) : stacked;
  return result;
}

Carried rolled_loop(Call& call, Value most_turns, std::vector<Value> state, const LoopBody& body,
                    const std::function<std::optional<Size>(Value)>& known_turns) {
  HostCalls& host = call.host();
  std::vector<Type> types = {most_turns.type()};
  for (size_t i = 1; i < state.size(); ++i) types.push_back(state[i].type());
  state.insert(state.begin(), most_turns);
  std::vector<Value> inside = host.call(kLoopBegin, state, {}, types);
  types.erase(types.begin());

  host.open_loops.push_back(call.name());
  const Turn turn{std::exchange(inside.front(), true_flag(call.graph()))};
  Carried next = body(turn, inside);
  for (size_t i = 0; i < types.size(); ++i) {
    const Value carried = next.state[i + 1];
    if (carried.type() != types[i]) fail("its {} becomes {} in a turn", types[i], carried.type());
  }
  host.open_loops.pop_back();

  const size_t carried = types.size();
  if (!next.slices.empty()) {
    const std::optional<Size> known = known_turns(next.state.front());
    const Size turns = known ? *known : host.new_size(kGuessedTurns);
    for (const Value part : next.slices)
      types.push_back({part.dtype(), joined({turns}, part.shape())});
  }
  next.state.insert(next.state.end(), next.slices.begin(), next.slices.end());
  const std::vector<Value> results = host.call(kLoopEnd, next.state, {}, types);
  Carried last{{Value()}, {results.begin() + carried, results.end()}};
  last.state.insert(last.state.end(), results.begin(), results.begin() + carried);
  return last;
}

}  // namespace sluice::onnx
