#include "sluice/onnx.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>

#include <fmt/ranges.h>

#include "graph/builder.h"
#include "graph/transform.h"
#include "onnx/input_shapes.h"
#include "pipeline/ahead_of_time.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::onnx {
namespace {

constexpr size_t kMaxVariants = 32;
constexpr int kMaxAttempts = 1000;  // Of one run. Each learns at least one more size.

void check_inputs(const Model& model, const NamedTensors& inputs, const NamedTensors& fixed = {}) {
  for (const auto& [name, tensor] : inputs) {
    const Port& port = model.input(name);
    if (tensor.dtype() != port.dtype)
      fail("input '{}' has dtype {}, but the model wants {}", name, tensor.dtype(), port);
    check_shape(port, tensor.shape());
  }
  for (const Port& port : model.inputs) {
    if (!inputs.contains(port.name) && !fixed.contains(port.name))
      fail("input '{}' is missing; it is {}", port.name, port);
  }
}

// Each import folds weights anew, as when it moves a batch norm into them. Where an older variant
// has the same result, this takes that one, and so also what libraries have packed from it.
graph::Graph with_shared_weights(const graph::Graph& graph, const Variants& older) {
  std::multimap<graph::Ints, const Tensor*> by_shape;
  for (const auto& variant : older) {
    for (const graph::Value node : variant->whole.nodes()) {
      const auto* literal = std::get_if<graph::Literal>(&node->attributes);
      if (literal && literal->tensor.nbytes() > graph::Literal::kMostBytesCompared)
        by_shape.emplace(literal->tensor.shape(), &literal->tensor);
    }
  }
  return rebuild(graph, [&](graph::Graph& into, const graph::Node& node, auto) -> graph::Value {
    if (node.op != graph::Op::kConstant) return {};
    const Tensor& own = node.get<graph::Literal>().tensor;
    for (auto [entry, end] = by_shape.equal_range(own.shape()); entry != end; ++entry) {
      const Tensor& other = *entry->second;
      if (other.data() == own.data()) break;
      if (other.dtype() == own.dtype() && std::memcmp(other.data(), own.data(), own.nbytes()) == 0)
        return constant(into, other);
    }
    return {};
  });
}

}  // namespace

class Session::State {
 public:
  State(Model model, const std::string& device)
      : model(std::move(model)),
        engine(std::make_unique<Engine>(device.empty() ? "cpu" : device)) {}
  explicit State(CompiledModel compiled)
      : model(std::move(compiled.model)),
        engine(std::move(compiled.engine)),
        came_compiled(true),
        variants(std::move(compiled.variants)) {}

  // A variant stops at the first size that it can't serve, and one that can starts over.
  std::vector<Tensor> run(const NamedTensors& inputs) {
    const RandomState random{entropy_, runs_++};
    ObservedSizes observed;
    for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
      auto outputs = variant_for(inputs, observed)->run(*engine, inputs, random, observed);
      if (outputs) return std::move(*outputs);
    }
    fail<Error>("the sizes that depend on data have not settled in {} attempts", kMaxAttempts);
  }

  std::shared_ptr<const Variant> variant_for(const NamedTensors& inputs,
                                             const ObservedSizes& observed) {
    check_inputs(model, inputs, fixed_inputs);
    const Variant::Shapes shapes = shapes_of(inputs);
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(
        variants, [&](auto& v) { return v->serves(shapes, inputs, observed); });
    if (found != variants.end()) {
      variants.splice(variants.begin(), variants, found);
    } else if (came_compiled) {
      refuse(shapes, observed);
    } else {
      variants.push_front(make_variant(inputs, observed));
      if (variants.size() > kMaxVariants) variants.pop_back();
    }
    return variants.front();
  }

  const Model model;
  const std::unique_ptr<const Engine> engine;
  const bool came_compiled = false;
  NamedTensors fixed_inputs;  // Which no run gives.
  Variants variants;          // The most recently used first.
  std::atomic<int> compilations = 0;

 private:
  [[noreturn]] void refuse(const Variant::Shapes& shapes, const ObservedSizes& observed) const {
    std::vector<BoundInput> inputs;
    std::vector<std::string> sizes;
    for (const auto& [name, shape] : shapes) {
      inputs.push_back({&model.input(name), shape});
      sizes.push_back(fmt::format("'{}' {}", name, shape));
    }
    check_named_sizes_agree(inputs);
    for (const auto& [key, value] : observed)
      sizes.push_back(fmt::format("{} at '{}'", value, key));
    fail(
        "the model was not compiled for these sizes: {}; if it can take them, compile it again "
        "with such an --input",
        fmt::join(sizes, ", "));
  }

  std::shared_ptr<Variant> make_variant(const NamedTensors& inputs, const ObservedSizes& observed) {
    Bindings bindings{.shapes = shapes_of(inputs), .constants = fixed_inputs};
    NamedTensors steering;
    for (const auto& [name, tensor] : inputs) note_changes(name, tensor);
    Generality generality = engine->generality();
    generality.observed = observed;
    generality.open_values = open_values_;
    while (true) {
      try {
        GeneralGraph general = import_general_graph(model, bindings, varying_, generality);
        if (!variants.empty()) general.graph = with_shared_weights(general.graph, variants);
        first_values_.insert(steering.begin(), steering.end());
        ++compilations;
        return std::make_shared<Variant>(std::move(general), std::move(steering));
      } catch (const ValuesNeeded& needed) {
        for (const std::string& name : needed.inputs)
          steering[name] = bindings.constants[name] = inputs.at(name).clone();
      }
    }
  }

  // A size or an integer that has changed once is likely to change again.
  void note_changes(const std::string& name, const Tensor& tensor) {
    const graph::Ints& shape = tensor.shape();
    const graph::Ints& first = first_shapes_.try_emplace(name, shape).first->second;
    for (size_t axis = 0; axis < std::min(shape.size(), first.size()); ++axis) {
      if (shape[axis] != first[axis]) varying_.emplace(name, axis);
    }
    const auto value = first_values_.find(name);
    if (value != first_values_.end() && is_integer(tensor.dtype()) &&
        !std::ranges::equal(value->second.bytes(), tensor.bytes()))
      open_values_.insert(name);
  }

  std::mutex mutex_;
  Variant::Shapes first_shapes_;
  NamedTensors first_values_;  // Of the inputs that steer the model.
  InputAxes varying_;
  std::set<std::string> open_values_;
  const uint64_t entropy_ = uint64_t{std::random_device()()} << 32 | std::random_device()();
  std::atomic<uint64_t> runs_ = 0;
};

Session::Session(const std::filesystem::path& model, const std::string& device) {
  std::error_code unreadable;
  state_ = is_directory(model, unreadable)
               ? std::make_shared<State>(read_compiled_folder(model, device))
               : std::make_shared<State>(load_model(model, Factors::kAsTheyLie), device);
}

Session Session::from_bytes(std::string model, const std::string& device,
                            const std::filesystem::path& folder) {
  return Session(std::make_shared<State>(parse_model(std::move(model), folder), device));
}

void Session::compile(const std::filesystem::path& model, const std::filesystem::path& folder,
                      const CompileSettings& settings) {
  if (settings.target != "cpu" && !settings.target.starts_with("cuda"))
    fail("the target is '{}', not cpu or cuda", settings.target);
  State state(load_model(model, Factors::kAsTheyLie), settings.target);
  const Bindings bindings{settings.shapes, settings.dims, settings.constants};
  Variants variants;
  try {
    variants = cover_open_sizes(state.model, bindings, *state.engine);
  } catch (const InputError& error) {
    if (settings.example.empty()) throw;
    log::warn("compiling for the sizes of the given inputs only, because of {}", error.what());
  }

  // The folder's inputs are those that are left, with the sizes that were fixed.
  Model stored{.inputs = state.model.inputs, .body = {.outputs = state.model.body.outputs}};
  std::erase_if(stored.inputs,
                [&](const Port& port) { return settings.constants.contains(port.name); });
  const std::map<std::string, int64_t> fixed = fixed_dims(state.model, bindings);
  for (Port& port : stored.inputs) {
    if (settings.shapes.contains(port.name)) {
      port.shape.emplace();
      for (const int64_t size : settings.shapes.at(port.name)) port.shape->push_back({size});
    }
    if (!port.shape) continue;
    for (Dim& dim : *port.shape) {
      if (!dim.value && fixed.contains(dim.name)) dim.value = fixed.at(dim.name);
    }
  }

  if (!settings.example.empty()) {
    check_inputs(stored, settings.example);
    state.variants = std::move(variants);
    state.fixed_inputs = settings.constants;
    state.run(settings.example);
    variants = std::move(state.variants);
  }
  write_compiled_folder(folder, stored, variants, *state.engine);
}

std::vector<std::string> Session::input_names() const {
  std::vector<std::string> names;
  names.reserve(state_->model.inputs.size());
  for (const Port& port : state_->model.inputs) names.push_back(port.name);
  return names;
}

const std::vector<std::string>& Session::output_names() const { return state_->model.body.outputs; }

NamedTensors Session::run(const NamedTensors& inputs) const {
  std::vector<Tensor> results = state_->run(inputs);
  NamedTensors outputs;
  for (size_t i = 0; i < results.size(); ++i) outputs[output_names()[i]] = std::move(results[i]);
  return outputs;
}

int Session::compilations() const { return state_->compilations; }

std::string Session::describe(const NamedTensors& inputs) const {
  if (state_->came_compiled) fail("a compiled folder holds no graph IR");
  return to_string(state_->variant_for(inputs, {})->whole);
}

}  // namespace sluice::onnx
