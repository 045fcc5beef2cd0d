#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cmdq/format/entry.h"

namespace sluice::cmdq {

// What the model asks of a layer, whatever the compiler made of it: the terms of the roofline.
struct Layer {
  std::string name;  // The `layer_id` of its entries. Unique.
  std::string op_type;
  int64_t macs = 0;          // Unpadded.
  int64_t weight_bytes = 0;  // Weights and KV that must come from DRAM.
  // Attention that follows the position adds these for each token of context.
  int64_t macs_per_token = 0;
  double kv_bytes_per_token = 0;
  int qbits_weight = 8;
  int qbits_activation = 8;
  // Root-mean-square error of quantization over that of the values, where it is known.
  std::optional<double> weight_error;
  std::optional<double> activation_error;

  int64_t macs_at(Step step) const { return macs + macs_per_token * step.context(); }
  double bytes_at(Step step) const { return weight_bytes + kv_bytes_per_token * step.context(); }
  bool operator==(const Layer&) const = default;
};

struct Queue {
  std::string graph_name;
  std::vector<Layer> layers;
  std::deque<Entry> entries;  // A deque grows without a second copy of itself.
  bool has_roofline = true;   // False if the file gave the layers' names and no more.
  // In a decoder: the most tokens that one run adds, and the last position at which it may run.
  int64_t tokens = 0;
  int64_t max_position = 0;
  // The defaults of the QConfig, for traces. 0 if unknown.
  int qbits_weight = 0, qbits_activation = 0, qbits_kv = 0;

  Step first_step() const { return {0, tokens}; }
  bool operator==(const Queue&) const = default;
};

// For messages: "entry 7 (TE_GEMM_TILE, layer 'fc')".
std::string entry_label(const Queue& queue, EntryId id);

// CMDQ's JSON, an entry to a line, handed to `sink` piece by piece. The same queue, the same bytes.
// Gives its stamp.
std::string write_queue(const Queue& queue, const std::function<void(std::string_view)>& sink);
std::string to_json(const Queue& queue);

// Reads Sluice's queues and plain CMDQ 1.0. `origin` names the text in errors.
Queue parse_queue(std::string_view json, const std::string& origin);
Queue read_queue(const std::filesystem::path& path, std::string* stamp = nullptr);

}  // namespace sluice::cmdq
