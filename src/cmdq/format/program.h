#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cmdq/format/hardware.h"
#include "cmdq/format/queue.h"

// A compiled model: all that the simulator needs, in memory and as a folder.
namespace sluice::cmdq {

// A queue with its inputs and outputs.
struct Phase {
  Queue queue;
  std::vector<Port> inputs, outputs;
  bool operator==(const Phase&) const = default;
};

// How to generate tokens. The main queue is the prefill. The host runs it on each `queue.tokens` of
// the prompt, padding the last piece with zeros, for as long as `queue.max_position` allows; every
// other token goes through `decode`. DRAM persists between runs.
struct Decoder {
  Phase decode;
  int64_t max_tokens = 0;  // The length of the cache.
  int64_t vocabulary = 0;
  // Names of ports. The host fills those that a phase has.
  std::string token_ids;     // The tokens of this run.
  std::string position_ids;  // The position, the position + 1, ...; padding repeats the last.
  std::string last_index;    // One element: which token of this run is the last real one.
  std::string logits;        // An output: a row for each token, or for the last real one alone.
  int64_t batch = 1;         // Sequences, which advance together.
  bool operator==(const Decoder&) const = default;
};

// The end of a model whose shapes depend on its values, as after NonMaxSuppression. The host runs
// it on the main queue's inputs and outputs.
struct Epilogue {
  std::string model;                 // A serialized ONNX model.
  std::vector<std::string> outputs;  // Of the whole model: its own, and some of the queue's.
  bool operator==(const Epilogue&) const = default;
};

// The main queue again, but layer by layer through DRAM, where each layer's result can be read.
struct Probe {
  Phase phase;  // Its outputs are the main queue's, and then one for each of its layers.
  int64_t dram_bytes = 0;
  bool operator==(const Probe&) const = default;
};

struct Program {
  Hardware hardware;
  Phase main;
  std::optional<Decoder> decoder;
  std::vector<std::byte> constants;  // DRAM from address 0. The rest starts as zeros.
  int64_t dram_bytes = 0;            // All that the queues address.
  // Empty if the program computes values. Otherwise the message for whoever asks for them.
  std::string why_no_values;
  std::optional<Epilogue> epilogue;
  std::optional<Probe> probe;
  bool operator==(const Program&) const = default;
};

// Writes cmdq.json, program.json, hardware.json, constants.bin, and if need be decode.json,
// host.onnx and probe.json, with the `extra` files by name, all at once. A failure leaves an
// earlier program in the folder whole.
void save_program(const Program& program, const std::filesystem::path& folder,
                  const std::map<std::string, std::string>& extra = {});

// Timing needs no constants, and only a comparison by layer needs the probe.
enum class Constants : uint8_t { kSkip, kLoad, kLoadWithProbe };
Program load_program(const std::filesystem::path& folder, Constants constants = Constants::kLoad);

// A compiled folder, the cmdq.json in one, or a queue alone. That runs on `edge` and has no values.
Program open_program(const std::filesystem::path& path, Constants constants = Constants::kLoad);

}  // namespace sluice::cmdq
