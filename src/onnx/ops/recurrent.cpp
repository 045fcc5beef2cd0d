// RNN, GRU and LSTM.

#include "onnx/ops/loops.h"
#include "support/text.h"

namespace sluice::onnx {
namespace {

using State = std::vector<Value>;  // The hidden state, and then an LSTM's cell state.

// The weights in the input `index`, with a column for each gate's unit. A DynamicQuantizeLSTM's lie
// so already, as bytes whose scales and zero points are its last inputs.
Value gate_weights(const Call& call, int index, int direction) {
  const auto own = [&](Value x) { return pick(x, 0, direction); };
  const Value weights = own(call.ranked(index, 3, 3));
  if (is_floating(weights.dtype())) return transpose(weights, 0, 1);
  const Value scale = own(call.ranked(6 + 2 * index, 1, 2));
  const Value zero_point = own(call.ranked(7 + 2 * index, 1, 2));
  return (cast(weights, scale.dtype()) - cast(zero_point, scale.dtype())) * scale;
}

// The parameters of one direction.
class Cell {
 public:
  Cell(const Call& call, int direction, const std::vector<std::string>& default_activations)
      : call(call),
        direction(direction),
        recurrence(gate_weights(call, 2, direction)),
        activations_(call.texts("activations")) {
    const Size width = recurrence.size(1);
    const Value both = call.optional(3) ? pick(call[3], 0, direction)
                                        : full(call.graph(), {recurrence.dtype(), {width * 2}}, 0);
    input_bias = slice(both, 0, 0, width);
    recurrence_bias = slice(both, 0, width, width);

    const size_t skipped = direction * default_activations.size();
    if (activations_.empty()) {
      activations_ = default_activations;
    } else if (activations_.size() >= skipped + default_activations.size()) {
      activations_.erase(activations_.begin(), activations_.begin() + skipped);
    } else {
      fail("it lists too few activations");
    }
  }

  // The columns of one gate.
  Value gate(Value all, int index) const {
    return slice(all, -1, recurrence.size(0) * index, recurrence.size(0));
  }

  Value clipped(Value x) const {
    return call.has("clip") ? minimum(maximum(x, -call.real("clip")), call.real("clip")) : x;
  }

  Value activate(int role, Value x) const {
    const std::string name = lowercase(activations_[role]);
    if (name != "sigmoid" && name != "tanh" && name != "relu")
      fail<UnsupportedError>("the activation {} is not supported", activations_[role]);
    return map(*parse_op(name), x);
  }

  const Call& call;
  int direction;
  Value recurrence, input_bias, recurrence_bias;

 private:
  std::vector<std::string> activations_;
};

// In each step, `fed` is the input's part of every gate.
State rnn_step(const Cell& cell, Value fed, const State& state) {
  const Value sums = fed + matmul(state[0], cell.recurrence, cell.recurrence_bias);
  return {cell.activate(0, cell.clipped(sums))};
}

State gru_step(const Cell& cell, Value fed, const State& state) {
  const Value hidden = state[0];
  const auto recur = [&](Value x, int gate) {
    return matmul(x, cell.gate(cell.recurrence, gate), cell.gate(cell.recurrence_bias, gate));
  };
  const auto fire = [&](int role, int gate, Value recurrent) {
    return cell.activate(role, cell.clipped(cell.gate(fed, gate) + recurrent));
  };
  const Value update = fire(0, 0, recur(hidden, 0));
  const Value reset = fire(0, 1, recur(hidden, 1));
  const Value candidate = fire(
      1, 2,
      cell.call.flag("linear_before_reset") ? reset * recur(hidden, 2) : recur(reset * hidden, 2));
  return {(1 - update) * candidate + update * hidden};
}

State lstm_step(const Cell& cell, Value fed, const State& state) {
  const Value sums = fed + matmul(state[0], cell.recurrence, cell.recurrence_bias);
  const auto fire = [&](int gate, Value peeped) {
    Value x = cell.gate(sums, gate);
    if (cell.call.optional(7))
      x = x + cell.gate(pick(cell.call[7], 0, cell.direction), gate) * peeped;
    return cell.activate(0, cell.clipped(x));
  };
  const Value input = fire(0, state[1]);
  const Value forget = cell.call.flag("input_forget") ? 1 - input : fire(2, state[1]);
  const Value memory =
      forget * state[1] + input * cell.activate(1, cell.clipped(cell.gate(sums, 3)));
  return {fire(1, memory) * cell.activate(2, memory), memory};
}

struct Recurrence {
  State (*step)(const Cell& cell, Value fed, const State& state);
  std::vector<std::string> default_activations;
  int state_count = 1;
};

// With layout=1 the batch comes first.
Value batch_second(const Call& call, Value x) {
  return call.flag("layout") ? transpose(x, 0, 1) : x;
}

// Gives the hidden states of all steps, followed by the last State.
std::vector<Value> run_direction(Call& call, const Recurrence& kind, int direction, bool backward) {
  const Cell cell(call, direction, kind.default_activations);
  const Value x = batch_second(call, call.ranked(0, 3, 3));
  const Value fed = matmul(x, gate_weights(call, 1, direction), cell.input_bias);
  const Value zeros = full(call.graph(), {x.dtype(), {x.size(1), cell.recurrence.size(0)}}, 0);
  State state;
  for (int i = 0; i < kind.state_count; ++i) {
    state.push_back(call.optional(5 + i) ? pick(batch_second(call, call[5 + i]), 0, direction)
                                         : zeros);
  }

  const auto step = [&](const Turn& turn, const State& before) {
    const auto if_running = [&](Value then, Value otherwise) {
      if (!call.optional(4)) return then;
      return where(lt(cast(turn.time, call[4].dtype()), unsqueeze(call[4], 1)), then, otherwise);
    };
    const State next = kind.step(cell, turn.of(fed), before);
    Carried carried;
    for (int i = 0; i < kind.state_count; ++i)
      carried.state.push_back(if_running(next[i], before[i]));
    carried.slices = {if_running(next[0], zeros)};
    return carried;
  };
  Carried last = repeat(call, x.size(0), state, step, backward);
  last.state.insert(last.state.begin(), last.slices.front());
  return last.state;
}

Value recur(Call& call, const Recurrence& kind) {
  const auto direction = call.choice("direction", {"forward", "reverse", "bidirectional"});
  std::vector<std::vector<Value>> passes = {run_direction(call, kind, 0, direction == "reverse")};
  if (direction == "bidirectional") passes.push_back(run_direction(call, kind, 1, true));

  for (int output = 0; output <= kind.state_count; ++output) {
    std::vector<Value> parts;
    parts.reserve(passes.size());
    for (const auto& pass : passes) parts.push_back(pass[output]);
    const Value both = stack(parts, -3);
    call.set(output, call.flag("layout") ? move_axis(both, -2, 0) : both);
  }
  return {};
}

}  // namespace

OpFamily recurrent_ops() {
  constexpr auto kNote = "The activations are Sigmoid, Tanh and Relu.";
  return {
      "Recurrent",
      {
          {"GRU", [](Call& call) { return recur(call, {gru_step, {"Sigmoid", "Tanh"}}); }, kNote},
          {"LSTM",
           [](Call& call) { return recur(call, {lstm_step, {"Sigmoid", "Tanh", "Tanh"}, 2}); },
           kNote},
          {"RNN", [](Call& call) { return recur(call, {rnn_step, {"Tanh"}}); }, kNote},
          {"com.microsoft.DynamicQuantizeLSTM",
           [](Call& call) { return find_op("LSTM")->convert(call); }, "As LSTM, in floats."},
      }};
}

}  // namespace sluice::onnx
