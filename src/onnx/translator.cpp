#include "onnx/translator.h"

#include "graph/builder.h"
#include "onnx/call.h"
#include "onnx/errors.h"
#include "onnx/importer.h"
#include "onnx/op_table.h"

namespace sluice::onnx {
namespace {

// A reference to an attribute that the function's caller left out is itself left out.
AttributeMap resolve_references(const AttributeMap& attributes, const AttributeMap* arguments) {
  AttributeMap resolved;
  for (const auto& [name, attribute] : attributes) {
    const auto* reference = std::get_if<Reference>(&attribute);
    if (!reference) {
      resolved.emplace(name, attribute);
    } else if (arguments && arguments->contains(reference->name)) {
      resolved.emplace(name, arguments->at(reference->name));
    }
  }
  return resolved;
}

void check_limits(const graph::Type& type, const KnownValues& known) {
  if (type.shape.size() > kMaxRank) fail("its result has more than {} axes", kMaxRank);
  graph::Ints sizes;
  for (const graph::Size& size : type.shape) sizes.push_back(known.hint(size));
  if (checked_numel(sizes) > kMaxElements)
    fail("its result {} is over the limit of {} elements", type, kMaxElements);
}

}  // namespace

std::vector<Item> Translator::translate(Scope& scope) {
  if (scope.depth > kMaxNesting) fail("functions and subgraphs nest over {} deep", kMaxNesting);
  for (const NodeDef& node : scope.body->nodes) translate_node(node, scope);
  std::vector<Item> outputs;
  outputs.reserve(scope.body->outputs.size());
  for (const std::string& name : scope.body->outputs) outputs.push_back(look_up(name, scope));
  return outputs;
}

void Translator::spend(int64_t steps) {
  if (steps > kMaxNodes - steps_)
    fail<UnsupportedError>("the model has over {} nodes once its loops are unrolled", kMaxNodes);
  steps_ += steps;
}

void Translator::translate_node(const NodeDef& node, Scope& scope) {
  std::vector<Item> inputs;
  try {
    spend(1);
    for (const std::string& name : node.inputs) inputs.push_back(look_up(name, scope));
    graph.set_scope(host.node = scope.prefix + node.name);
    std::vector<Item> outputs = apply(node, inputs, scope);

    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= outputs.size() || !(outputs[i].tensor || outputs[i].sequence))
        fail("it has no output {} to give '{}'", i, node.outputs[i]);
      if (graph::Value& tensor = outputs[i].tensor) {
        check_limits(tensor.type(), known);
        tensor = known.folded(tensor);
      }
      scope.items[node.outputs[i]] = outputs[i];
    }
  } catch (const ValuesNeeded&) {
    throw;
  } catch (const InputError&) {
    if (!inputs_at_fault) inputs_at_fault = inputs;
    rethrow_within(fmt::format("{} node '{}'", node.op, node.name));
  }
}

std::vector<Item> Translator::apply(const NodeDef& node, const std::vector<Item>& inputs,
                                    Scope& scope) {
  AttributeMap attributes = resolve_references(node.attributes, scope.arguments);
  if (const OpRow* row = find_op(model_, node.op)) {
    Call call(*this, scope, node, attributes, inputs);
    if (const graph::Value first = row->convert(call)) call.set(0, first);
    return std::move(call).outputs();
  }

  const auto found = model_.functions.find(node.op);
  if (found == model_.functions.end()) fail<UnsupportedError>("the op is not supported");
  const Function& function = found->second;
  attributes.insert(function.defaults.begin(), function.defaults.end());
  Scope inside{.body = &function.body,
               .opset = function.opset,
               .depth = scope.depth + 1,
               .prefix = scope.prefix + node.name + "/",
               .arguments = &attributes};
  for (size_t i = 0; i < function.body.inputs.size(); ++i)
    inside.items[function.body.inputs[i]] = i < inputs.size() ? inputs[i] : Item();
  return translate(inside);
}

Item Translator::look_up(const std::string& name, Scope& scope) {
  if (name.empty()) return {};
  for (Scope* home = &scope; home; home = home->outer) {
    if (const auto item = home->items.find(name); item != home->items.end()) return item->second;
    const auto weight = home->body->initializers.find(name);
    if (weight == home->body->initializers.end()) continue;
    const graph::Value value = constant(graph, weight->second.tensor);
    graph.rename(value, name);
    return home->items[name] = Item(value, weight->second.bits);
  }
  fail("nothing defines the tensor '{}'", name);
}

}  // namespace sluice::onnx
