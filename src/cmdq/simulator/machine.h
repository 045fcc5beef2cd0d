#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "cmdq/format/program.h"
#include "cmdq/simulator/generation.h"
#include "cmdq/simulator/memory.h"
#include "sluice/tensor.h"

// Computing a program's values.
namespace sluice::cmdq {

using NamedTensors = std::map<std::string, Tensor>;

// Of one sequence.
struct Generation {
  Tokens tokens;              // The most likely at each step.
  std::vector<float> logits;  // [tokens, vocabulary], if asked for.
};

struct GenerateOptions {
  bool keep_logits = false;
  // For each prompt, if any: fed back in place of the tokens made, for as long as it lasts.
  std::vector<Tokens> forced;
  NamedTensors inputs;  // Those besides the tokens, such as an encoder's output.
};

// An NPU with a program in its DRAM. The program must have passed `check`, and outlive the machine.
class Machine {
 public:
  // An InputError that says what is missing if the program is only good for timing. With a seed,
  // each run takes the entries in a random order that their dependencies allow.
  explicit Machine(const Program& program, std::optional<uint64_t> shuffle = {});

  // Runs the main queue. Inputs may be of any real type; outputs have their ports'.
  NamedTensors run(const NamedTensors& inputs);

  // Greedy generation, from an empty cache, for prompts of one length. If there are fewer than the
  // batch, the last one fills it.
  std::vector<Generation> generate(const std::vector<Tokens>& prompts, int64_t new_tokens,
                                   const GenerateOptions& options = {});

 private:
  void run_queue(const Queue& queue, Step step);
  void write_step_inputs(const Phase& phase, Step step, const std::vector<Tokens>& texts,
                         const NamedTensors& others);
  std::vector<float> read_logits(const Phase& phase, Step step, int64_t sequence) const;

  const Program& program_;
  std::optional<uint64_t> shuffle_;
  Memory memory_;
};

}  // namespace sluice::cmdq
