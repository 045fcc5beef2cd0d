#include "onnx/op_table.h"

#include <unordered_map>

namespace sluice::onnx {

const std::vector<OpFamily>& op_families() {
  static const std::vector<OpFamily> families = {
      elementwise_ops(),   generator_ops(), layout_ops(), indexing_ops(),  reduction_ops(),
      normalization_ops(), product_ops(),   window_ops(), attention_ops(), quantization_ops(),
      resampling_ops(),    recurrent_ops(), control_ops()};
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

}  // namespace sluice::onnx
