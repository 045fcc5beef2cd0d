#pragma once

#include <vector>

#include "cmdq/format/program.h"

namespace sluice::cmdq {

using Tokens = std::vector<int64_t>;

// One pass through a queue.
struct Run {
  const Queue* queue;
  Step step;
  bool decode = false;    // The queue is a decoder's decode queue.
  bool in_prompt = true;  // It comes before the first new token.
};

// The runs that take a prompt and then make tokens. The first token comes from the last run of the
// prompt, and each later one from a run of the decode queue.
// An InputError if the program is no decoder, or the tokens don't fit its vocabulary, its batch or
// its cache.
std::vector<Run> plan_generation(const Program& program, const std::vector<Tokens>& prompts,
                                 int64_t new_tokens);

}  // namespace sluice::cmdq
