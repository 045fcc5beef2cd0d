#include "cmdq/simulator/generation.h"

#include <algorithm>

#include "support/error.h"

namespace sluice::cmdq {

std::vector<Run> plan_generation(const Program& program, const std::vector<Tokens>& prompts,
                                 int64_t new_tokens) {
  if (!program.decoder)
    fail("only a decoder takes a prompt, and this model has no past keys and values");
  const Decoder& decoder = *program.decoder;
  const int64_t length = prompts.empty() ? 0 : std::ssize(prompts[0]);
  if (length == 0) fail("the prompt is empty");
  if (new_tokens < 1) fail("the number of new tokens is {}, but must be positive", new_tokens);
  if (std::ssize(prompts) > decoder.batch)
    fail("there are {} prompts, but the decoder was compiled for a batch of {}", prompts.size(),
         decoder.batch);
  for (const Tokens& prompt : prompts) {
    if (std::ssize(prompt) != length)
      fail("the prompts of a batch have one length, not {} and {} tokens", length, prompt.size());
    for (const int64_t token : prompt)
      if (token < 0 || token >= decoder.vocabulary)
        fail("token {} of the prompt is outside the vocabulary of {}", token, decoder.vocabulary);
  }
  // The last new token is never fed back, so it needs no room.
  if (new_tokens - 1 > decoder.max_tokens - length) {
    fail("a prompt of {} tokens and {} new ones go past the KV cache's length of {} tokens", length,
         new_tokens, decoder.max_tokens);
  }

  const Queue& prefill = program.main.queue;
  std::vector<Run> runs;
  for (int64_t position = 0; position < length + new_tokens - 1;
       position = runs.back().step.context()) {
    const bool decode =
        position >= length || position > prefill.max_position || prefill.tokens == 0;
    if (decode && position > decoder.decode.queue.max_position)
      fail("the decode queue runs up to position {}, not {}", decoder.decode.queue.max_position,
           position);
    const int64_t tokens = decode ? 1 : std::min(prefill.tokens, length - position);
    runs.push_back(
        {decode ? &decoder.decode.queue : &prefill, {position, tokens}, decode, position < length});
  }
  return runs;
}

}  // namespace sluice::cmdq
