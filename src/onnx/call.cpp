#include "onnx/call.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "graph/builder.h"
#include "onnx/host_ops.h"
#include "onnx/op_table.h"
#include "support/error.h"

namespace sluice::onnx {

using namespace graph;

Call::Call(Translator& translator, Scope& scope, const NodeDef& node,
           const AttributeMap& attributes, const std::vector<Item>& inputs)
    : translator_(translator),
      scope_(scope),
      node_(node),
      attributes_(attributes),
      inputs_(inputs),
      outputs_(node.outputs.size()) {}

Value Call::operator[](int index) const {
  const Value input = optional(index);
  if (!input) fail("its input {} is missing", index);
  return input;
}

Value Call::optional(int index) const {
  if (index >= std::ssize(inputs_)) return {};
  if (inputs_[index].sequence) fail("its input {} is a sequence, not a tensor", index);
  return inputs_[index].tensor;
}

Value Call::ranked(int index, int least_rank, int most_rank) const {
  const Value input = (*this)[index];
  if (input.rank() < least_rank || input.rank() > most_rank) {
    fail("its input {} is {}, which has too {} axes", index, input.type(),
         input.rank() < least_rank ? "few" : "many");
  }
  return input;
}

std::vector<Value> Call::tensors(int first) const {
  std::vector<Value> all = {(*this)[first]};
  for (int i = first + 1; i < std::ssize(inputs_); ++i) all.push_back((*this)[i]);
  return all;
}

const std::vector<Value>& Call::sequence(int index) const {
  if (index >= std::ssize(inputs_) || !inputs_[index].sequence)
    fail("its input {} is not a sequence", index);
  return *inputs_[index].sequence;
}

Size Call::size(int index) const { return known().sizes(reshape((*this)[index], {})).front(); }

Ints Call::ints(int index) const { return evaluate(sizes(index)); }

std::vector<double> Call::doubles(int index) const {
  const Value input = optional(index);
  if (!input || product(input.shape()) == 0) return {};
  return known().tensor(input).to_vector<double>();
}

double Call::number(int index) const {
  return known().tensor(reshape((*this)[index], {})).to_vector<double>().front();
}

template <class T>
const T& Call::attribute(std::string_view name) const {
  const auto found = attributes_.find(name);
  if (found == attributes_.end()) fail("its attribute '{}' is missing", name);
  const T* value = std::get_if<T>(&found->second);
  if (!value) fail("its attribute '{}' has the wrong type", name);
  return *value;
}

template <class T>
T Call::single(std::string_view name, const std::optional<T>& fallback) const {
  if (fallback && !has(name)) return *fallback;
  const auto& values = attribute<std::vector<T>>(name);
  if (values.size() != 1) fail("its attribute '{}' is a list, not one value", name);
  return values.front();
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return single(name, fallback);
}

double Call::real(std::string_view name, std::optional<double> fallback) const {
  return single(name, fallback);
}

std::string Call::text(std::string_view name) const { return single<std::string>(name, {}); }

std::string_view Call::choice(std::string_view name,
                              std::initializer_list<std::string_view> choices) const {
  if (!has(name)) return *choices.begin();
  const auto chosen = std::ranges::find(choices, text(name));
  if (chosen == choices.end()) {
    fail<UnsupportedError>("its {} is '{}', not one of {}", name, text(name),
                           fmt::join(choices, ", "));
  }
  return *chosen;
}

Ints Call::integers(std::string_view name) const {
  return has(name) ? attribute<Ints>(name) : Ints();
}

Ints Call::integers(std::string_view name, size_t count, int64_t fallback) const {
  Ints values = integers(name);
  if (values.empty()) values.assign(count, fallback);
  if (values.size() != count) fail("its {} has {} entries, not {}", name, values.size(), count);
  return values;
}

std::vector<double> Call::reals(std::string_view name) const {
  return has(name) ? attribute<std::vector<double>>(name) : std::vector<double>();
}

std::vector<std::string> Call::texts(std::string_view name) const {
  return has(name) ? attribute<std::vector<std::string>>(name) : std::vector<std::string>();
}

const Weight& Call::weight(std::string_view name) const { return attribute<Weight>(name); }

int Call::axis(int rank, std::optional<int64_t> fallback) const {
  return normalize_axis(integer("axis", fallback), rank);
}

Shape Call::list(std::string_view name, int index) const {
  return optional(index) ? sizes(index) : to_shape(integers(name));
}

void Call::set(int index, Item item) {
  if (index < output_count()) outputs_[index] = std::move(item);
}

Value Call::apply(std::string_view op, const std::vector<Item>& inputs,
                  const AttributeMap& attributes) const {
  const NodeDef node{.name = node_.name, .op = std::string(op), .outputs = {node_.name}};
  const OpRow* row = find_op(op);
  SLUICE_ASSERT(row);
  Call inner(translator_, scope_, node, attributes, inputs);
  const Value first = row->convert(inner);
  return first ? first : inner.outputs_.front().tensor;
}

void Call::refuse_flags(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (flag(name)) fail<UnsupportedError>("{}={} is not supported", name, integer(name));
  }
}

void Call::refuse_beyond(int inputs, int outputs) const {
  for (int i = inputs; i < std::ssize(inputs_); ++i) {
    if (optional(i))
      fail<UnsupportedError>("its input {}, '{}', is not supported", i, node_.inputs[i]);
  }
  for (int i = outputs; i < output_count(); ++i) {
    if (wants(i))
      fail<UnsupportedError>("its output {}, '{}', is not supported", i, node_.outputs[i]);
  }
}

std::vector<Value> Call::on_host(std::string_view op, const std::vector<Value>& operands,
                                 const Shape& numbers, const ResultTypes& types,
                                 const std::optional<Size>& likely_count) const {
  const bool is_fixed = std::ranges::all_of(numbers, &Size::is_constant) &&
                        std::ranges::all_of(operands, [&](Value x) { return known().is_fixed(x); });
  if (is_fixed || !host().allowed()) {
    std::vector<Tensor> tensors;
    tensors.reserve(operands.size());
    for (const Value operand : operands) tensors.push_back(known().tensor(operand).aligned());
    std::vector<Value> results;
    for (const Tensor& result : run_host_op(op, {tensors, evaluate(numbers)}).tensors)
      results.push_back(constant(graph(), result));
    return results;
  }

  // What a loop's body finds is not there after a loop of no turns.
  std::string key = fmt::format("{} {} {}", op, numbers, host().open_loops);
  for (const Value operand : operands) key += fmt::format(" {}", operand->id);
  std::vector<Value>& results = translator_.host_results[key];
  if (results.empty()) {
    const Size count = likely_count ? host().new_size(known().hint(*likely_count)) : 0;
    results = host().call(op, operands, numbers, types(count));
  }
  return results;
}

std::vector<Item> Call::run(std::string_view name, const std::vector<Item>& arguments) {
  const Body& body = *attribute<std::shared_ptr<Body>>(name);
  if (body.inputs.size() < arguments.size())
    fail("its {} takes {} inputs, not {}", name, body.inputs.size(), arguments.size());
  unroll(1);
  Scope inside{.outer = &scope_,
               .body = &body,
               .opset = scope_.opset,
               .depth = scope_.depth + 1,
               .prefix = scope_.prefix,
               .arguments = scope_.arguments};
  for (size_t i = 0; i < arguments.size(); ++i) inside.items[body.inputs[i]] = arguments[i];
  std::vector<Item> results = translator_.translate(inside);
  graph().set_scope(host().node = this->name());
  return results;
}

}  // namespace sluice::onnx
