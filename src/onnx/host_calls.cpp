#include "onnx/host_calls.h"

#include "graph/builder.h"
#include "support/error.h"

namespace sluice::onnx {

using namespace graph;

Size HostCalls::new_size(int64_t guess) {
  if (!open_loops.empty()) fail("a size inside a loop depends on data");
  std::string key = fmt::format("{}#{}", node, sizes_by_node_[node]++);
  const auto observed = policy.observed.find(key);
  const int64_t hint = observed == policy.observed.end() ? guess : observed->second;
  const int symbol = std::ssize(graph_.symbols());
  Size assumed = graph_.add_symbol(key, hint);
  if (policy.aliases.contains(symbol)) assumed = policy.aliases.at(symbol);
  if (policy.fixes_sizes || hint < 0) assumed = hint;  // Symbols are never negative.
  sizes.push_back({std::move(key), symbol, assumed, count_});
  return assumed;
}

std::vector<Value> HostCalls::call(std::string_view op, std::vector<Value> operands, Shape numbers,
                                   const std::vector<Type>& results) {
  Callee callee{
      .name = std::string(op), .id = count_++, .sizes = std::move(numbers), .has_effects = true};
  for (const Value operand : operands)
    callee.operand_strides.push_back(contiguous_strides(operand.shape()));
  std::vector<std::pair<Type, Shape>> laid_out;
  laid_out.reserve(results.size());
  for (const Type& type : results) laid_out.emplace_back(type, contiguous_strides(type.shape));
  return graph::call(graph_, std::move(callee), std::move(operands), laid_out);
}

}  // namespace sluice::onnx
