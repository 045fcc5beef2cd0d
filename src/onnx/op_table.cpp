#include "onnx/op_table.h"

#include <unordered_map>

#include "onnx/model.h"

namespace sluice::onnx {

const std::vector<OpFamily>& op_families() {
  static const std::vector<OpFamily> families = {
      elementwise_ops(),      generator_ops(),     random_ops(),
      layout_ops(),           indexing_ops(),      selection_ops(),
      reduction_ops(),        normalization_ops(), product_ops(),
      window_ops(),           attention_ops(),     sequence_model_ops(),
      quantization_ops(),     packing_ops(),       resampling_ops(),
      vision_ops(),           signal_ops(),        recurrent_ops(),
      control_ops(),          contrib_fused_ops(), contrib_attention_ops(),
      contrib_quantized_ops()};
  return families;
}

const OpRow* find_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const OpRow*> rows;
    for (const OpFamily& family : op_families()) {
      for (const OpRow& row : family.rows) rows[row.name] = &row;
    }
    return rows;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

const OpRow* find_op(const Model& model, const std::string& name) {
  const bool has_domain = name.find('.') != name.npos;
  return has_domain && model.functions.contains(name) ? nullptr : find_op(name);
}

}  // namespace sluice::onnx
