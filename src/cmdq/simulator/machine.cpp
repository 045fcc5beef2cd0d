#include "cmdq/simulator/machine.h"

#include <algorithm>

#include "cmdq/format/dependencies.h"
#include "cmdq/simulator/execute.h"
#include "cmdq/simulator/generation.h"
#include "cmdq/simulator/ports.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

Memory loaded_memory(const Program& program) {
  if (!program.why_no_values.empty()) fail("{}", program.why_no_values);
  Memory memory(program.hardware, program.dram_bytes);
  std::ranges::copy(program.constants, memory.of({.bank = kDram}));
  return memory;
}

std::string port_names(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(fmt::format("'{}'", port.name));
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
}

}  // namespace

Machine::Machine(const Program& program, std::optional<uint64_t> shuffle)
    : program_(program), shuffle_(shuffle), memory_(loaded_memory(program)) {}

void Machine::run_queue(const Queue& queue, Step step) {
  const Dependencies graph(queue);
  for (const int32_t node : graph.order(shuffle_)) {
    if (graph.is_gate(node)) continue;
    const Entry& entry = queue.entries[node];
    try {
      follows_position(entry) ? execute(resolve(entry, step), memory_) : execute(entry, memory_);
    } catch (const InputError& mistake) {
      fail("{}: {}", entry_label(queue, node), mistake.what());
    }
  }
  if (shuffle_) ++*shuffle_;
}

NamedTensors Machine::run(const NamedTensors& inputs) {
  const Phase& phase = program_.main;
  for (const auto& [name, tensor] : inputs)
    if (!std::ranges::count(phase.inputs, name, &Port::name))
      fail("the model has no input '{}'; it has {}", name, port_names(phase.inputs));
  for (const Port& port : phase.inputs) {
    const auto given = inputs.find(port.name);
    if (given == inputs.end())
      fail("input '{}' is missing: {} [{}]", port.name, port.dtype, fmt::join(port.shape, ", "));
    write_port(port, given->second, memory_);
  }
  run_queue(phase.queue, phase.queue.first_step());
  NamedTensors outputs;
  for (const Port& port : phase.outputs) outputs[port.name] = read_port(port, memory_);
  return outputs;
}

void Machine::write_step_inputs(const Phase& phase, Step step, std::span<const int64_t> tokens) {
  const Decoder& decoder = *program_.decoder;
  for (const Port& port : phase.inputs) {
    const Dims shape = layout_of(port);
    std::vector<double> values(shape.product());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (port.name == decoder.token_ids)
        values[i] = i < step.tokens ? tokens[step.position + i] : 0;
      if (port.name == decoder.position_ids)
        values[i] = step.position + std::min(i, step.tokens - 1);
      if (port.name == decoder.last_index) values[i] = step.tokens - 1;
    }
    memory_.write(port.data, shape, values.data());
  }
}

std::vector<float> Machine::read_logits(const Phase& phase, Step step) const {
  const Decoder& decoder = *program_.decoder;
  const auto port = std::ranges::find(phase.outputs, decoder.logits, &Port::name);
  if (port == phase.outputs.end()) fail("the decoder has no output '{}'", decoder.logits);
  const Dims shape = layout_of(*port);
  const int64_t rows = shape.product() / decoder.vocabulary;
  if (rows == 0) fail("'{}' is shorter than the vocabulary of {}", port->name, decoder.vocabulary);
  const auto logits = memory_.read(port->data, shape);
  const float* last = &logits[(std::min(rows, step.tokens) - 1) * decoder.vocabulary];
  return {last, last + decoder.vocabulary};
}

Generation Machine::generate(std::span<const int64_t> prompt, int64_t new_tokens,
                             const GenerateOptions& options) {
  Generation made;
  std::vector<int64_t> text(prompt.begin(), prompt.end());
  for (const Run& run : plan_generation(program_, prompt, new_tokens)) {
    const Phase& phase = run.decode ? program_.decoder->decode : program_.main;
    write_step_inputs(phase, run.step, text);
    run_queue(phase.queue, run.step);
    if (run.step.context() < std::ssize(prompt)) continue;

    const std::vector<float> logits = read_logits(phase, run.step);
    if (options.keep_logits) made.logits.insert(made.logits.end(), logits.begin(), logits.end());
    const size_t index = made.tokens.size();
    made.tokens.push_back(std::ranges::max_element(logits) - logits.begin());
    text.push_back(index < options.forced.size() ? options.forced[index] : made.tokens.back());
  }
  return made;
}

}  // namespace sluice::cmdq
