#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "cmdq/format/program.h"
#include "cmdq/simulator/memory.h"
#include "sluice/tensor.h"

// Computing a program's values.
namespace sluice::cmdq {

using NamedTensors = std::map<std::string, Tensor>;

struct Generation {
  std::vector<int64_t> tokens;  // The most likely at each step.
  std::vector<float> logits;    // [tokens, vocabulary], if asked for.
};

struct GenerateOptions {
  bool keep_logits = false;
  // Fed back in place of the tokens made, for as long as it lasts.
  std::span<const int64_t> forced;
};

// An NPU with a program in its DRAM. The program must have passed `check`, and outlive the machine.
class Machine {
 public:
  // An InputError that says what is missing if the program is only good for timing. With a seed,
  // each run takes the entries in a random order that their dependencies allow.
  explicit Machine(const Program& program, std::optional<uint64_t> shuffle = {});

  // Runs the main queue. Inputs may be of any real type; outputs have their ports'.
  NamedTensors run(const NamedTensors& inputs);

  // Greedy generation, from an empty cache.
  Generation generate(std::span<const int64_t> prompt, int64_t new_tokens,
                      const GenerateOptions& options = {});

 private:
  void run_queue(const Queue& queue, Step step);
  void write_step_inputs(const Phase& phase, Step step, std::span<const int64_t> tokens);
  std::vector<float> read_logits(const Phase& phase, Step step) const;

  const Program& program_;
  std::optional<uint64_t> shuffle_;
  Memory memory_;
};

}  // namespace sluice::cmdq
