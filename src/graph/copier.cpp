#include "graph/copier.h"

#include "support/error.h"

namespace sluice::graph {

void Copier::copy_symbols() {
  for (const Symbol& symbol : from_.symbols()) into_.add_symbol(symbol.name, symbol.hint);
}

void Copier::copy(const Node& node, const Rebuilder& rebuilder) {
  into_.set_scope(node.name);
  Value& result = copies_[node.id];
  if (node.op == Op::kInput) {
    result = into_.add_input(node.name, node.type, node.get<Placement>().strides);
    return;
  }
  std::vector<Value> operands = node.operands;
  for (Value& operand : operands) operand = (*this)[operand];
  if (rebuilder) result = rebuilder(into_, node, operands);
  if (!result) result = into_.add(node.op, std::move(operands), node.attributes, node.type);
  if (result.type() != node.type) {
    fail<InternalError>("a pass replaced {} by {}", to_string(node), to_string(*result));
  }
}

Graph Copier::finish(const std::function<void(Output&)>& adjust) {
  into_.set_scope({});
  for (Output output : from_.outputs()) {
    if (adjust) adjust(output);
    into_.add_output((*this)[output.value], output.name, output.strides, output.overwrites);
  }
  return std::move(into_);
}

}  // namespace sluice::graph
