#include "onnx/input_shapes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace sluice::onnx {
namespace {

using DimValues = std::map<std::string, int64_t>;

// The value of a name such as "batch", "past + 1" or "2*frames", if its parts are known.
std::optional<graph::Size> evaluate_dim(std::string_view name, const DimValues& known) {
  constexpr size_t kLongestFormula = 200;
  if (const auto found = known.find(std::string(name)); found != known.end()) return found->second;
  if (name.size() > kLongestFormula) return {};
  if (name.starts_with(' ')) return evaluate_dim(name.substr(1), known);
  if (name.ends_with(' ')) return evaluate_dim(name.substr(0, name.size() - 1), known);

  for (const char* signs : {"+-", "*"}) {
    const size_t at = name.find_last_of(signs);
    if (at == name.npos) continue;
    const auto left = evaluate_dim(name.substr(0, at), known);
    const auto right = evaluate_dim(name.substr(at + 1), known);
    if (!left || !right) return {};
    return name[at] == '+' ? *left + *right : name[at] == '-' ? *left - *right : *left * *right;
  }
  return parse_number<int64_t>(name);
}

graph::Ints shape_from_dims(const Port& port, const DimValues& known) {
  if (!port.shape) fail("input '{0}' has no shape: give --shape {0}=1x3x...", port.name);
  graph::Ints shape;
  for (const Dim& dim : *port.shape) {
    const auto size = dim.value ? graph::Size(*dim.value) : evaluate_dim(dim.name, known);
    if (!size && dim.name.empty())
      fail("input '{0}' {1} has an open size: give --shape {0}=1x3x...", port.name, port);
    if (!size) {
      fail("input '{0}' {1} has the open size '{2}': give --dim '{2}=N' or --shape {0}=1x3x...",
           port.name, port, dim.name);
    }
    shape.push_back(size->value());
  }
  return shape;
}

// A number or a flat list takes the input's rank, and its shape too if that is fixed and as large.
Tensor fit_constant(const Port& port, const Tensor& given) {
  Tensor value = given.cast(port.dtype);
  if (given.dtype() != port.dtype && !is_floating(port.dtype) &&
      value.to_vector<double>() != given.to_vector<double>())
    fail("--const: input '{}' is {}, which can't hold that value", port.name, port);
  if (!port.shape) return value;
  graph::Ints shape(port.shape->size(), 1);
  if (value.numel() == 1) return value.reshape(shape);
  if (value.rank() != 1 || shape.size() < 2) return value;
  std::ranges::transform(*port.shape, shape.begin(),
                         [](const Dim& dim) { return dim.value.value_or(1); });
  if (checked_numel(shape) != value.numel()) shape.back() = value.numel();
  return checked_numel(shape) == value.numel() ? value.reshape(shape) : value;
}

void check_dim_names(const Model& model, const DimValues& dims) {
  std::set<std::string> names;
  for (const Port& port : model.inputs) {
    for (const Dim& dim : port.shape.value_or(std::vector<Dim>())) {
      if (!dim.name.empty()) names.insert(dim.name);
    }
  }
  for (const auto& entry : dims) {
    const auto mentions_it = [&](const auto& name) { return name.find(entry.first) != name.npos; };
    if (std::ranges::none_of(names, mentions_it))
      fail("--dim: no input has a size named '{}'; the names are {}", entry.first, names);
  }
}

// The input with its shape, if `bindings` gives that directly.
std::optional<BoundInput> bind_directly(const Port& port, const Bindings& bindings) {
  if (const auto given = bindings.constants.find(port.name); given != bindings.constants.end()) {
    const Tensor value = fit_constant(port, given->second);
    return BoundInput{&port, value.shape(), value};
  }
  if (const auto given = bindings.shapes.find(port.name); given != bindings.shapes.end())
    return BoundInput{&port, given->second};
  return {};
}

}  // namespace

DimValues fixed_dims(const Model& model, const Bindings& bindings) {
  for (const auto& entry : bindings.shapes) model.input(entry.first);
  for (const auto& entry : bindings.constants) model.input(entry.first);
  check_dim_names(model, bindings.dims);

  DimValues known = bindings.dims;
  for (const Port& port : model.inputs) {
    const auto input = bind_directly(port, bindings);
    if (!input || !port.shape) continue;
    check_shape(port, input->shape);
    for (size_t axis = 0; axis < input->shape.size(); ++axis)
      known.emplace((*port.shape)[axis].name, input->shape[axis]);
  }
  known.erase("");
  return known;
}

std::vector<BoundInput> bind_inputs(const Model& model, const Bindings& bindings) {
  const DimValues known = fixed_dims(model, bindings);
  std::vector<BoundInput> inputs;
  for (const Port& port : model.inputs) {
    const auto input = bind_directly(port, bindings);
    inputs.push_back(input ? *input : BoundInput{&port, shape_from_dims(port, known)});
  }
  for (const Port& port : model.optional_inputs) {
    if (const auto input = bind_directly(port, bindings)) inputs.push_back(*input);
  }
  for (const BoundInput& input : inputs) check_shape(*input.port, input.shape);
  return inputs;
}

void check_named_sizes_agree(std::span<const BoundInput> inputs) {
  std::map<std::string, std::pair<const Port*, int64_t>> first_use;
  for (const auto& [port, shape, constant] : inputs) {
    for (size_t axis = 0; port->shape && axis < shape.size(); ++axis) {
      const std::string& name = (*port->shape)[axis].name;
      const auto [other, size] = first_use.try_emplace(name, port, shape[axis]).first->second;
      if (!name.empty() && size != shape[axis]) {
        fail("the shapes of the inputs disagree: '{}' is {} in '{}' but {} in '{}'", name, size,
             other->name, shape[axis], port->name);
      }
    }
  }
}

}  // namespace sluice::onnx
