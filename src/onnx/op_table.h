#pragma once

#include <span>
#include <string_view>

#include "graph/graph.h"

namespace sluice::onnx {

class Call;
struct Model;

// All that Sluice knows of one ONNX op. Adding an op is adding a row to a file in ops/.
struct OpRow {
  std::string_view name;
  // Adds the op's meaning to the graph. Gives the first output, or null if it has set that itself.
  graph::Value (*convert)(Call& call);
  std::string_view note = {};  // Its limits, for the manual.
};

struct OpFamily {
  std::string_view title;
  std::vector<OpRow> rows;
};

const std::vector<OpFamily>& op_families();
const OpRow* find_op(std::string_view name);
// Outside the default domain, a model's own function of that name comes first: then it is null.
const OpRow* find_op(const Model& model, const std::string& name);

// One for each file in ops/.
OpFamily elementwise_ops();
OpFamily generator_ops();
OpFamily layout_ops();
OpFamily indexing_ops();
OpFamily selection_ops();
OpFamily reduction_ops();
OpFamily normalization_ops();
OpFamily product_ops();
OpFamily window_ops();
OpFamily attention_ops();
OpFamily quantization_ops();
OpFamily resampling_ops();
OpFamily recurrent_ops();
OpFamily control_ops();
OpFamily sequence_model_ops();
OpFamily signal_ops();
OpFamily random_ops();
OpFamily packing_ops();
OpFamily vision_ops();
OpFamily contrib_fused_ops();
OpFamily contrib_attention_ops();
OpFamily contrib_quantized_ops();

}  // namespace sluice::onnx
