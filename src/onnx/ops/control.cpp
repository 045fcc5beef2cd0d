// Branches, loops and sequences. Branches and sequences are resolved while importing.

#include "onnx/ops/loops.h"

namespace sluice::onnx {
namespace {

Value tensor_of(const Item& item) {
  if (!item.tensor) fail("it gets a sequence, or nothing, where it needs a tensor");
  return item.tensor;
}

bool is_true(const Call& call, Value condition, bool asks_host = true) {
  const Value flag = cast(reshape(condition, {}), DType::kBool);
  return call.known().less(0, call.known().sizes(flag, asks_host).front());
}

Value set_outputs(Call& call, const std::vector<Item>& items) {
  for (int i = 0; i < std::ssize(items); ++i) call.set(i, items[i]);
  return {};
}

Value convert_if(Call& call) {
  return set_outputs(call, call.run(is_true(call, call[0]) ? "then_branch" : "else_branch", {}));
}

// What passes through the turns of a Loop.
struct Iteration {
  // A turn gives the new state, and then one slice of each stacked output.
  void absorb(std::vector<Item> results) {
    if (results.size() < state.size()) fail("its body has too few outputs");
    slices.resize(results.size() - state.size());
    for (size_t i = 0; i < slices.size(); ++i)
      slices[i].push_back(unsqueeze(tensor_of(results[state.size() + i]), 0));
    results.resize(state.size());
    state = std::move(results);
  }

  std::vector<Item> state;
  std::vector<std::vector<Value>> slices;
};

std::vector<Value> tensors_of(std::span<const Item> items) {
  std::vector<Value> tensors;
  for (const Item& item : items) tensors.push_back(tensor_of(item));
  return tensors;
}

// One turn of the body, whose first `carried` outputs are the new state.
Carried run_body(Call& call, const std::vector<Value>& arguments, size_t carried) {
  const std::vector<Value> results =
      tensors_of(call.run("body", {arguments.begin(), arguments.end()}));
  if (results.size() < carried) fail("its body has too few outputs");
  return {{results.begin(), results.begin() + carried}, {results.begin() + carried, results.end()}};
}

// Leaves all turns from `first` on to the host.
void roll_rest(Call& call, int64_t first, Iteration& loop) {
  KnownValues& known = call.known();
  const auto as_condition = [&](Value flag) {
    return call.optional(1) ? cast(reshape(flag, {}), DType::kBool)
                            : full(call.graph(), {DType::kBool, {}}, 1);
  };
  std::vector<Value> state = tensors_of(loop.state);
  const Shape flag_shape = state.front().shape();
  state.front() = as_condition(state.front());
  const Value most = call.optional(0) ? as_index(reshape(call[0], {}))
                                      : full(call.graph(), {DType::kInt64, {}}, INT64_MAX);
  const auto body = [&](const Turn& turn, std::vector<Value> arguments) {
    arguments.front() = reshape(arguments.front(), flag_shape);
    arguments.insert(arguments.begin(), turn.time + first);
    Carried next = run_body(call, arguments, state.size());
    next.state.front() = as_condition(next.state.front());
    return next;
  };
  const auto known_turns = [&](Value goes_on) -> std::optional<Size> {
    const auto holds = [&](Value flag) { return known.is_fixed(flag) && is_true(call, flag); };
    if (!holds(state.front()) || !holds(goes_on) || known.depends_on_data(most)) return {};
    return max(known.sizes(most).front() - first, 0);
  };
  const Carried last = rolled_loop(call, most - first, state, body, known_turns);
  loop.state.assign(last.state.begin(), last.state.end());
  loop.slices.resize(last.slices.size());
  for (size_t i = 0; i < last.slices.size(); ++i) loop.slices[i].push_back(last.slices[i]);
}

Value convert_loop(Call& call) {
  KnownValues& known = call.known();
  const Value always = full(call.graph(), {DType::kBool, {}}, 1);
  Iteration loop{{call.optional(1) ? call[1] : always}};
  for (size_t i = 2; i < call.items().size(); ++i) loop.state.push_back(call.items()[i]);
  const bool can_roll =
      may_roll(call) && std::ranges::all_of(loop.state, [](const Item& x) { return !x.sequence; });

  // A count that is larger than any graph stands for none, so the condition decides.
  const bool is_counted = call.optional(0) && (!can_roll || known.is_fixed(call[0]));
  const int64_t most_turns =
      is_counted ? known.sizes(reshape(call[0], {}), false).front().value() : INT64_MAX;
  const bool is_long = call.optional(0) &&
                       (!is_counted || (most_turns <= kMaxNodes && should_roll(call, most_turns)));
  for (int64_t turn = 0; turn < most_turns; ++turn) {
    const Value goes_on = call.optional(1) ? tensor_of(loop.state.front()) : always;
    if (can_roll && (is_long || !known.is_fixed(goes_on))) {
      roll_rest(call, turn, loop);
      break;
    }
    if (!is_true(call, goes_on, false)) break;
    std::vector<Item> arguments = {full(call.graph(), {DType::kInt64, {}}, turn)};
    arguments.insert(arguments.end(), loop.state.begin(), loop.state.end());
    loop.absorb(call.run("body", arguments));
  }
  std::vector<Item> outputs(loop.state.begin() + 1, loop.state.end());
  for (const auto& slices : loop.slices) outputs.emplace_back(concat(slices, 0));
  if (std::ssize(outputs) < call.output_count())
    fail<UnsupportedError>("a stacked output of a loop that never runs is not supported");
  return set_outputs(call, outputs);
}

Value convert_scan(Call& call) {
  if (call.opset() < 9) fail<UnsupportedError>("its form in opset 8 is not supported");
  std::vector<Value> inputs = call.tensors();
  const int64_t count = call.integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs)) fail("its num_scan_inputs is {}", count);
  const std::vector<Value> state(inputs.begin(), inputs.end() - count);
  inputs.erase(inputs.begin(), inputs.end() - count);

  const Ints input_axes = call.integers("scan_input_axes", count, 0);
  const Ints backward = call.integers("scan_input_directions", count, 0);
  for (int i = 0; i < count; ++i) {
    inputs[i] = move_axis(inputs[i], normalize_axis(input_axes[i], inputs[i].rank()), 0);
    if (backward[i]) inputs[i] = flip(inputs[i], 0);
  }
  const auto body = [&](const Turn& turn, std::vector<Value> arguments) {
    for (const Value input : inputs) arguments.push_back(turn.of(input));
    return run_body(call, arguments, state.size());
  };
  Carried last = repeat(call, inputs.front().size(0), state, body);

  const Ints output_axes = call.integers("scan_output_axes", last.slices.size(), 0);
  const Ints prepend = call.integers("scan_output_directions", last.slices.size(), 0);
  for (size_t i = 0; i < last.slices.size(); ++i) {
    const Value stacked = prepend[i] ? flip(last.slices[i], 0) : last.slices[i];
    last.state.push_back(move_axis(stacked, 0, normalize_axis(output_axes[i], stacked.rank())));
  }
  return set_outputs(call, {last.state.begin(), last.state.end()});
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

// An optional that has an element is that element.
Value pass_on_optional(Call& call) {
  if (call.items().empty()) fail<UnsupportedError>("an empty optional is not supported");
  return set_outputs(call, call.items());
}

Value convert_has_element(Call& call) {
  const bool has = !call.items().empty() && (call.items()[0].tensor || call.items()[0].sequence);
  return full(call.graph(), {DType::kBool, {}}, int{has});
}

}  // namespace

OpFamily control_ops() {
  return {"Control flow and sequences",
          {
              {"ConcatFromSequence", convert_concat_from_sequence},
              {"If", convert_if, "Compiles once for each way through the branches of a model."},
              {"Loop", convert_loop,
               "Unrolled if it carries a sequence, or if sizes change from turn to turn."},
              {"Optional", pass_on_optional, "Not an empty one."},
              {"OptionalGetElement", pass_on_optional},
              {"OptionalHasElement", convert_has_element},
              {"Scan", convert_scan, "Opset 9 and later."},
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
