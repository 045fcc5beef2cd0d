#include "sluice/onnx.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "onnx/importer.h"
#include "pipeline/onnx_devices.h"
#include "support/error.h"

namespace sluice::onnx {
namespace {

constexpr size_t kMaxVariants = 32;

// The model, compiled for some values of the inputs that steer it and a family of shapes.
struct Variant {
  NamedTensors constants;
  GeneralGraph imported;
  Runner run;

  bool serves(const NamedTensors& inputs) const {
    if (inputs.size() != constants.size() + imported.graph.inputs().size()) return false;
    for (const auto& [name, value] : constants) {
      const auto given = inputs.find(name);
      if (given == inputs.end() || given->second.shape() != value.shape() ||
          !std::ranges::equal(given->second.bytes(), value.bytes()))
        return false;
    }
    std::vector<graph::Ints> shapes;
    for (const graph::Value input : imported.graph.inputs()) {
      if (!inputs.contains(input->name)) return false;
      shapes.push_back(inputs.at(input->name).shape());
    }
    return imported.admits(shapes);
  }
};

void check_inputs(const Model& model, const NamedTensors& inputs) {
  for (const auto& [name, tensor] : inputs) {
    const Port& port = model.input(name);
    if (tensor.dtype() != port.dtype)
      fail("input '{}' has dtype {}, but the model wants {}", name, tensor.dtype(), port);
    check_shape(port, tensor.shape());
  }
  for (const Port& port : model.inputs) {
    if (!inputs.contains(port.name)) fail("input '{}' is missing; it is {}", port.name, port);
  }
}

}  // namespace

class Session::State {
 public:
  State(Model model, const std::string& device)
      : model(std::move(model)), compile_(compiler_for(device)) {}

  std::shared_ptr<const Variant> variant_for(const NamedTensors& inputs) {
    check_inputs(model, inputs);
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(variants_, [&](auto& v) { return v->serves(inputs); });
    if (found != variants_.end()) {
      variants_.splice(variants_.begin(), variants_, found);
    } else {
      variants_.push_front(make_variant(inputs));
      if (variants_.size() > kMaxVariants) variants_.pop_back();
    }
    return variants_.front();
  }

  const Model model;
  std::atomic<int> compilations = 0;

 private:
  std::shared_ptr<Variant> make_variant(const NamedTensors& inputs) {
    Bindings bindings;
    for (const auto& [name, tensor] : inputs) {
      bindings.shapes[name] = tensor.shape();
      note_changed_sizes(name, tensor.shape());
    }
    auto variant = std::make_shared<Variant>();
    variant->imported = import_with_needed_values(inputs, bindings);
    variant->constants = std::move(bindings.constants);
    variant->run = compile_(variant->imported.graph);
    ++compilations;
    return variant;
  }

  void note_changed_sizes(const std::string& name, const graph::Ints& shape) {
    const graph::Ints& first = first_shapes_.try_emplace(name, shape).first->second;
    for (size_t axis = 0; axis < std::min(shape.size(), first.size()); ++axis) {
      if (shape[axis] != first[axis]) varying_.emplace(name, axis);
    }
  }

  GeneralGraph import_with_needed_values(const NamedTensors& inputs, Bindings& bindings) const {
    while (true) {
      try {
        return import_general_graph(model, bindings, varying_);
      } catch (const ValuesNeeded& needed) {
        for (const std::string& name : needed.inputs)
          bindings.constants[name] = inputs.at(name).clone();
      }
    }
  }

  const Compiler compile_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Variant>> variants_;  // The most recently used first.
  std::map<std::string, graph::Ints> first_shapes_;
  InputAxes varying_;
};

Session::Session(const std::filesystem::path& model, const std::string& device)
    : Session(std::make_shared<State>(load_model(model, Factors::kAsTheyLie), device)) {}

Session Session::from_bytes(std::string model, const std::string& device,
                            const std::filesystem::path& folder) {
  return Session(std::make_shared<State>(parse_model(std::move(model), folder), device));
}

std::vector<std::string> Session::input_names() const {
  std::vector<std::string> names;
  names.reserve(state_->model.inputs.size());
  for (const Port& port : state_->model.inputs) names.push_back(port.name);
  return names;
}

const std::vector<std::string>& Session::output_names() const { return state_->model.body.outputs; }

NamedTensors Session::run(const NamedTensors& inputs) const {
  const auto variant = state_->variant_for(inputs);
  std::vector<Tensor> arguments;
  for (const graph::Value input : variant->imported.graph.inputs())
    arguments.push_back(inputs.at(input->name));
  std::vector<Tensor> results = variant->run(arguments);

  NamedTensors outputs;
  for (size_t i = 0; i < results.size(); ++i) outputs[output_names()[i]] = std::move(results[i]);
  return outputs;
}

int Session::compilations() const { return state_->compilations; }

std::string Session::describe(const NamedTensors& inputs) const {
  return to_string(state_->variant_for(inputs)->imported.graph);
}

}  // namespace sluice::onnx
