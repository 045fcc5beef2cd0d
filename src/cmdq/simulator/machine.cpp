#include "cmdq/simulator/machine.h"

#include <algorithm>

#include "cmdq/format/dependencies.h"
#include "cmdq/simulator/execute.h"
#include "cmdq/simulator/generation.h"
#include "cmdq/simulator/ports.h"
#include "support/error.h"
#include "support/progress.h"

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

void refuse_unknown_inputs(const Phase& phase, const NamedTensors& inputs) {
  for (const auto& [name, tensor] : inputs)
    if (!std::ranges::count(phase.inputs, name, &Port::name))
      fail("the model has no input '{}'; it has {}", name, port_names(phase.inputs));
}

void write_input(const Port& port, const NamedTensors& inputs, Memory& memory) {
  const auto given = inputs.find(port.name);
  if (given == inputs.end())
    fail("input '{}' is missing: {} [{}]", port.name, port.dtype, fmt::join(port.shape, ", "));
  write_port(port, given->second, memory);
}

}  // namespace

Machine::Machine(const Program& program, std::optional<uint64_t> shuffle)
    : program_(program), shuffle_(shuffle), memory_(loaded_memory(program)) {}

void Machine::run_queue(const Queue& queue, Step step) {
  const Dependencies graph(queue);
  Progress progress("computing", queue.entries.size());
  for (const int32_t node : graph.order(shuffle_)) {
    if (graph.is_gate(node)) continue;
    progress.advance();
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
  refuse_unknown_inputs(phase, inputs);
  for (const Port& port : phase.inputs) write_input(port, inputs, memory_);
  run_queue(phase.queue, phase.queue.first_step());
  NamedTensors outputs;
  for (const Port& port : phase.outputs) outputs[port.name] = read_port(port, memory_);
  return outputs;
}

void Machine::write_step_inputs(const Phase& phase, Step step, const std::vector<Tokens>& texts,
                                const NamedTensors& others) {
  const Decoder& decoder = *program_.decoder;
  for (const Port& port : phase.inputs) {
    if (port.name != decoder.token_ids && port.name != decoder.position_ids &&
        port.name != decoder.last_index) {
      write_input(port, others, memory_);
      continue;
    }
    const Dims shape = layout_of(port);
    std::vector<double> values(shape.product());
    const int64_t width = port.shape.empty() ? 1 : port.shape.back();
    for (int64_t at = 0; at < std::ssize(values); ++at) {
      const Tokens& text = texts[std::min(at / width, std::ssize(texts) - 1)];
      const int64_t i = at % width;
      if (port.name == decoder.token_ids)
        values[at] = i < step.tokens ? text[step.position + i] : 0;
      if (port.name == decoder.position_ids)
        values[at] = step.position + std::min(i, step.tokens - 1);
      if (port.name == decoder.last_index) values[at] = step.tokens - 1;
    }
    memory_.write(port.data, shape, values.data());
  }
}

std::vector<float> Machine::read_logits(const Phase& phase, Step step, int64_t sequence) const {
  const Decoder& decoder = *program_.decoder;
  const auto port = std::ranges::find(phase.outputs, decoder.logits, &Port::name);
  if (port == phase.outputs.end()) fail("the decoder has no output '{}'", decoder.logits);
  const Dims shape = layout_of(*port);
  const int64_t rows = shape.product() / decoder.vocabulary / decoder.batch;
  if (rows == 0) fail("'{}' is shorter than the vocabulary of {}", port->name, decoder.vocabulary);
  const auto logits = memory_.read(port->data, shape);
  const float* last =
      &logits[(sequence * rows + std::min(rows, step.tokens) - 1) * decoder.vocabulary];
  return {last, last + decoder.vocabulary};
}

std::vector<Generation> Machine::generate(const std::vector<Tokens>& prompts, int64_t new_tokens,
                                          const GenerateOptions& options) {
  const std::vector<Run> runs = plan_generation(program_, prompts, new_tokens);
  refuse_unknown_inputs(program_.main, options.inputs);
  std::vector<Generation> all(prompts.size());
  std::vector<Tokens> texts = prompts;
  Progress progress("generating", runs.size());
  for (const Run& run : runs) {
    const Phase& phase = run.decode ? program_.decoder->decode : program_.main;
    write_step_inputs(phase, run.step, texts, options.inputs);
    run_queue(phase.queue, run.step);
    progress.advance();
    if (run.step.context() < std::ssize(prompts[0])) continue;

    for (size_t sequence = 0; sequence < all.size(); ++sequence) {
      auto& [tokens, kept] = all[sequence];
      const std::vector<float> logits = read_logits(phase, run.step, int64_t(sequence));
      if (options.keep_logits) kept.insert(kept.end(), logits.begin(), logits.end());
      const size_t index = tokens.size();
      tokens.push_back(std::ranges::max_element(logits) - logits.begin());
      const bool is_forced =
          sequence < options.forced.size() && index < options.forced[sequence].size();
      texts[sequence].push_back(is_forced ? options.forced[sequence][index] : tokens.back());
    }
  }
  return all;
}

}  // namespace sluice::cmdq
