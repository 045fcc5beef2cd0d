// Branches, loops and sequences. All are resolved while importing, so none reaches the graph.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Value tensor_of(const Item& item) {
  if (!item.tensor) fail("it gets a sequence, or nothing, where it needs a tensor");
  return item.tensor;
}

bool is_true(const Call& call, Value condition) {
  return call.known().sizes(cast(reshape(condition, {}), DType::kBool)).front() != 0;
}

Value set_outputs(Call& call, const std::vector<Item>& items) {
  for (int i = 0; i < std::ssize(items); ++i) call.set(i, items[i]);
  return {};
}

Value convert_if(Call& call) {
  return set_outputs(call, call.run(is_true(call, call[0]) ? "then_branch" : "else_branch", {}));
}

// What passes through the turns of a Loop or a Scan.
struct Iteration {
  // A turn gives the new state, and then one slice of each stacked output.
  void absorb(std::vector<Item> results) {
    if (results.size() < state.size()) fail("its body has too few outputs");
    slices.resize(results.size() - state.size());
    for (size_t i = 0; i < slices.size(); ++i)
      slices[i].push_back(tensor_of(results[state.size() + i]));
    results.resize(state.size());
    state = std::move(results);
  }

  std::vector<Item> state;
  std::vector<std::vector<Value>> slices;
};

Value convert_loop(Call& call) {
  const int64_t most_turns = call.optional(0) ? call.size(0).value() : INT64_MAX;
  const Value always = full(call.graph(), {DType::kBool, {}}, 1);
  Iteration loop{{call.optional(1) ? call[1] : always}};
  for (size_t i = 2; i < call.items().size(); ++i) loop.state.push_back(call.items()[i]);

  for (int64_t turn = 0; turn < most_turns; ++turn) {
    if (call.optional(1) && !is_true(call, tensor_of(loop.state.front()))) break;
    std::vector<Item> arguments = {full(call.graph(), {DType::kInt64, {}}, turn)};
    arguments.insert(arguments.end(), loop.state.begin(), loop.state.end());
    loop.absorb(call.run("body", arguments));
  }
  std::vector<Item> outputs(loop.state.begin() + 1, loop.state.end());
  for (const auto& slices : loop.slices) outputs.emplace_back(stack(slices, 0));
  if (std::ssize(outputs) < call.output_count())
    fail<UnsupportedError>("a stacked output of a loop that never runs is not supported");
  return set_outputs(call, outputs);
}

Value convert_scan(Call& call) {
  if (call.opset() < 9) fail<UnsupportedError>("its form in opset 8 is not supported");
  std::vector<Value> inputs = call.tensors();
  const int64_t count = call.integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs)) fail("its num_scan_inputs is {}", count);
  Iteration loop{{inputs.begin(), inputs.end() - count}};
  inputs.erase(inputs.begin(), inputs.end() - count);

  const Ints input_axes = call.integers("scan_input_axes", count, 0);
  const Ints backward = call.integers("scan_input_directions", count, 0);
  for (int i = 0; i < count; ++i) {
    inputs[i] = move_axis(inputs[i], normalize_axis(input_axes[i], inputs[i].rank()), 0);
    if (backward[i]) inputs[i] = flip(inputs[i], 0);
  }
  if (inputs.front().size(0) == 0) fail<UnsupportedError>("a scan of no steps is not supported");
  for (int64_t turn = 0; turn < inputs.front().size(0).value(); ++turn) {
    std::vector<Item> arguments = loop.state;
    for (const Value input : inputs) arguments.emplace_back(pick(input, 0, turn));
    loop.absorb(call.run("body", arguments));
  }

  const Ints output_axes = call.integers("scan_output_axes", loop.slices.size(), 0);
  const Ints prepend = call.integers("scan_output_directions", loop.slices.size(), 0);
  for (size_t i = 0; i < loop.slices.size(); ++i) {
    std::vector<Value>& slices = loop.slices[i];
    if (prepend[i]) std::ranges::reverse(slices);
    loop.state.emplace_back(stack(slices, normalize_axis(output_axes[i], slices[0].rank() + 1)));
  }
  return set_outputs(call, loop.state);
}

Value set_sequence(Call& call, std::vector<Value> sequence) {
  call.unroll(std::ssize(sequence) / 64);
  call.set(0, Item(std::move(sequence)));
  return {};
}

// The position in input `index`, which is by default the last of `places`.
int64_t sequence_position(const Call& call, int index, int64_t places) {
  const int64_t given = call.optional(index) ? call.size(index).value() : places - 1;
  const int64_t position = given < 0 ? given + std::ssize(call.sequence(0)) : given;
  if (position < 0 || position >= places) fail("position {} is out of range", given);
  return position;
}

Value convert_sequence_at(Call& call) {
  return call.sequence(0)[sequence_position(call, 1, call.sequence(0).size())];
}

Value convert_sequence_insert(Call& call) {
  std::vector<Value> sequence = call.sequence(0);
  sequence.insert(sequence.begin() + sequence_position(call, 2, sequence.size() + 1), call[1]);
  return set_sequence(call, std::move(sequence));
}

Value convert_sequence_erase(Call& call) {
  std::vector<Value> sequence = call.sequence(0);
  sequence.erase(sequence.begin() + sequence_position(call, 1, sequence.size()));
  return set_sequence(call, std::move(sequence));
}

Value convert_sequence_length(Call& call) {
  return full(call.graph(), {DType::kInt64, {}}, std::ssize(call.sequence(0)));
}

Value convert_concat_from_sequence(Call& call) {
  const std::vector<Value>& parts = call.sequence(0);
  if (parts.empty()) fail("its sequence is empty");
  if (call.flag("new_axis")) return stack(parts, call.axis(parts.front().rank() + 1));
  return concat(parts, call.axis(parts.front().rank()));
}

Value convert_split_to_sequence(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), 0);
  Shape sizes = call.optional(1) ? call.sizes(1) : Shape{1};
  if (!call.optional(1) || call[1].rank() == 0) {
    const Size chunk = sizes.front();
    const int64_t count = std::max<int64_t>(ceil_div(x.size(axis), chunk).value(), 0);
    call.unroll(count);
    sizes.assign(count, chunk);
    if (count) sizes.back() = x.size(axis) - chunk * (count - 1);
  }
  const bool drops_axis = !call.optional(1) && !call.flag("keepdims", true);
  std::vector<Value> parts;
  Size start = 0;
  for (const Size& size : sizes) {
    parts.push_back(drops_axis ? pick(x, axis, start) : slice(x, axis, start, size));
    start = start + size;
  }
  return set_sequence(call, std::move(parts));
}

}  // namespace

OpFamily control_ops() {
  return {"Control flow and sequences",
          {
              {"ConcatFromSequence", convert_concat_from_sequence},
              {"If", convert_if, "Compiles once for each value of the inputs that decide it."},
              {"Loop", convert_loop, "Unrolled. One with stacked outputs must run at least once."},
              {"Scan", convert_scan, "Unrolled, with at least one step. Opset 9 and later."},
              {"SequenceAt", convert_sequence_at},
              {"SequenceConstruct", [](Call& call) { return set_sequence(call, call.tensors()); }},
              {"SequenceEmpty", [](Call& call) { return set_sequence(call, {}); }},
              {"SequenceErase", convert_sequence_erase},
              {"SequenceInsert", convert_sequence_insert},
              {"SequenceLength", convert_sequence_length},
              {"SplitToSequence", convert_split_to_sequence},
          }};
}

}  // namespace sluice::onnx
