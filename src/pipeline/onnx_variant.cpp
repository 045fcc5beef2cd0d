#include "pipeline/onnx_variant.h"

#include <algorithm>
#include <cstring>

#include "onnx/errors.h"
#include "onnx/host_ops.h"

namespace sluice::onnx {
namespace {

using graph::Ints;

constexpr int64_t kMaxTurns = 10'000'000;  // Of one loop.

bool all_hold(const graph::Shape& conditions, const Ints& symbols) try {
  return std::ranges::all_of(conditions, [&](auto& size) { return size.evaluate(symbols) >= 0; });
} catch (const InputError&) {  // Such as a division by zero.
  return false;
}

// Whether the value is one that the graph was made for.
bool bind_size(const DataSize& size, int64_t value, Ints& symbols) {
  symbols[size.symbol] = std::max<int64_t>(value, 0);
  return size.assumed.evaluate(symbols) == value;
}

}  // namespace

class Variant::Run {
 public:
  Run(const Variant& variant, const Engine& engine, const NamedTensors& inputs, RandomState random,
      ObservedSizes& observed)
      : variant_(variant),
        steps_(variant.staged.steps),
        engine_(engine),
        random_(random),
        observed_(observed),
        slots_(variant.staged.slot_count) {
    const std::optional<Ints> symbols = variant.bind(shapes_of(inputs));
    SLUICE_ASSERT(symbols);
    symbols_ = *symbols;
    for (size_t i = 0; i < variant.inputs.size(); ++i)
      slots_[i] = inputs.at(variant.inputs[i].first);
  }

  std::optional<std::vector<Tensor>> outputs() && {
    for (;; ++at_) {
      const Step& step = steps_[at_];
      if (!all_hold(step.conditions, symbols_)) return {};
      if (!step.outputs.empty())
        store(step.outputs, engine_.run(variant_.stages[at_], load(step.inputs), symbols_));
      if (&step == &steps_.back()) return load(step.outputs);
      try {
        if (!call_host(step.call)) return {};
      } catch (const InputError&) {
        rethrow_within(fmt::format("node '{}'", step.call.node));
      }
    }
  }

 private:
  struct OpenLoop {
    int64_t turn = 0, most_turns = 0;
    std::vector<std::vector<Tensor>> history;  // The slices of each turn.
  };

  std::vector<Tensor> load(const Slots& slots) const {
    std::vector<Tensor> tensors;
    tensors.reserve(slots.size());
    for (const int slot : slots) tensors.push_back(slots_[slot]);
    return tensors;
  }

  void store(const Slots& slots, std::vector<Tensor> tensors) {
    for (size_t i = 0; i < slots.size(); ++i) {
      if (slots[i] >= 0) slots_[slots[i]] = std::move(tensors.at(i));
    }
  }

  bool call_host(const HostCall& call) {
    std::vector<Tensor> operands = load(call.operands);
    if (call.op == kLoopBegin) {
      loops_.push_back({.most_turns = operands.front().values<int64_t>()[0]});
      operands.erase(operands.begin());
      return next_turn(at_, std::move(operands));
    }
    if (call.op == kLoopEnd) {
      const size_t carried = steps_[call.partner].call.operands.size() - 1;
      if (operands.size() > carried)
        loops_.back().history.emplace_back(operands.begin() + carried, operands.end());
      operands.resize(carried);
      if (++loops_.back().turn > kMaxTurns) fail("it has run for over {} turns", kMaxTurns);
      return next_turn(call.partner, std::move(operands));
    }
    HostArguments arguments{operands, evaluate(call.numbers, symbols_)};
    if (is_random_op(call.op)) arguments.random = &generator(arguments.numbers.front());
    HostResults results = run_host_op(call.op, arguments);
    store(call.results, std::move(results.tensors));
    return bind_sizes(call, results.sizes);
  }

  bool bind_sizes(const HostCall& call, const Ints& values) {
    bool fits = true;
    for (size_t i = 0; i < call.sizes.size(); ++i) {
      observed_[call.sizes[i].key] = values.at(i);
      fits &= bind_size(call.sizes[i], values[i], symbols_);
    }
    return fits;
  }

  // Goes on after the loop's beginning, or after its end. `state` starts with the condition.
  bool next_turn(int begin, std::vector<Tensor> state) {
    const OpenLoop& loop = loops_.back();
    if (state.front().values<bool>()[0] && loop.turn < loop.most_turns) {
      state.front() = Tensor::of<int64_t>({}, {loop.turn});
      at_ = begin;
      store(steps_[begin].call.results, std::move(state));
      return true;
    }
    at_ = steps_[begin].call.partner;
    const HostCall& end = steps_[at_].call;
    if (!bind_sizes(end, {loop.turn})) return false;
    state.erase(state.begin());
    for (size_t part = 0; state.size() < end.results.size(); ++part) {
      const auto& [dtype, shape] = end.stacked[state.size()];
      const bool is_used = end.results[state.size()] >= 0;
      state.push_back(is_used ? stacked(loop, part, {dtype, evaluate(shape, symbols_)}) : Tensor());
    }
    store(end.results, std::move(state));
    loops_.pop_back();
    return true;
  }

  static Tensor stacked(const OpenLoop& loop, size_t part, Tensor all) {
    std::byte* next = all.data();
    for (const std::vector<Tensor>& slices : loop.history) {
      SLUICE_ASSERT(slices[part].nbytes() * loop.history.size() == all.nbytes());
      next = std::ranges::copy(slices[part].bytes(), next).out;
    }
    return all;
  }

  // With a seed, a session's first run draws what onnxruntime's does.
  std::minstd_rand0& generator(int64_t seed) {
    const auto [entry, is_new] = generators_.try_emplace(at_, seed);
    if (is_new && (seed == kNoSeed || random_.run > 0)) {
      const uint64_t start = seed == kNoSeed ? random_.entropy : seed;
      std::seed_seq mixed{start, start >> 32, random_.run, uint64_t{generators_.size()}};
      entry->second.seed(mixed);
    }
    return entry->second;
  }

  const Variant& variant_;
  const std::vector<Step>& steps_;
  const Engine& engine_;
  RandomState random_;
  ObservedSizes& observed_;
  std::vector<Tensor> slots_;
  Ints symbols_;
  int at_ = 0;
  std::vector<OpenLoop> loops_;
  std::map<int, std::minstd_rand0> generators_;  // By step.
};

Variant::Variant(GeneralGraph general, NamedTensors constants) : constants(std::move(constants)) {
  auto [steps, graphs] = split_into_stages(general);
  staged = std::move(steps);
  for (graph::Graph& graph : graphs) stages.emplace_back().graph = std::move(graph);
  whole = std::move(general.graph);
  for (const graph::Value input : whole.inputs()) inputs.emplace_back(input->name, input.shape());
}

std::optional<Ints> Variant::bind(const Shapes& shapes) const {
  Ints symbols(staged.symbol_count);
  for (const auto& [name, shape] : inputs) {
    const auto given = shapes.find(name);
    if (given == shapes.end() || given->second.size() != shape.size()) return {};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto symbol = shape[axis].as_symbol()) symbols[*symbol] = given->second[axis];
    }
  }
  for (const auto& [name, shape] : inputs) {
    if (evaluate(shape, symbols) != shapes.at(name)) return {};
  }
  return symbols;
}

bool Variant::serves(const Shapes& shapes, const NamedTensors& values,
                     const ObservedSizes& observed) const {
  size_t known = inputs.size();
  for (const auto& [name, value] : constants) {
    const auto given = values.find(name);
    if (given == values.end() || given->second.shape() != value.shape() ||
        !std::ranges::equal(given->second.bytes(), value.bytes()))
      return false;
    known += shapes.contains(name);
  }
  std::optional<Ints> symbols = shapes.size() == known ? bind(shapes) : std::nullopt;
  if (!symbols) return false;
  for (const Step& step : staged.steps) {
    if (!all_hold(step.conditions, *symbols)) return false;
    for (const DataSize& size : step.call.sizes) {
      const auto value = observed.find(size.key);
      if (value == observed.end()) return true;
      if (!bind_size(size, value->second, *symbols)) return false;
    }
  }
  return true;
}

std::optional<std::vector<Tensor>> Variant::run(const Engine& engine, const NamedTensors& inputs,
                                                RandomState random, ObservedSizes& observed) const {
  return Run(*this, engine, inputs, random, observed).outputs();
}

Variant::Shapes shapes_of(const NamedTensors& tensors) {
  Variant::Shapes shapes;
  for (const auto& [name, tensor] : tensors) shapes[name] = tensor.shape();
  return shapes;
}

}  // namespace sluice::onnx
