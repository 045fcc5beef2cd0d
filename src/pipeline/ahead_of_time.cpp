#include "pipeline/ahead_of_time.h"

#include <algorithm>

#include "onnx/errors.h"
#include "onnx/input_shapes.h"
#include "support/log.h"

namespace sluice::onnx {
namespace {

using graph::Ints;
using graph::Size;

constexpr size_t kMostCoveringVariants = 16;
constexpr int kMostProbes = 64;
constexpr int64_t kTypicalBatch = 2, kTypicalLength = 64, kLargestProbed = 1 << 20;

// Inputs that some variant should serve.
struct Probe {
  Variant::Shapes shapes;
  NamedTensors flags;
  ObservedSizes observed;
};

// The value of a symbol, nearest to its present one in a direction, that makes `condition`
// negative.
std::optional<int64_t> first_violation(const Size& condition, Ints symbols, int symbol, int sign) {
  const int64_t start = symbols[symbol];
  const auto is_violated = [&](int64_t distance) {
    symbols[symbol] = start + sign * distance;
    try {
      return condition.evaluate(symbols) < 0;
    } catch (const InputError&) {
      return true;
    }
  };
  const int64_t farthest = sign < 0 ? start : kLargestProbed;
  int64_t good = 0, bad = std::min<int64_t>(1, farthest);
  for (; !is_violated(bad); bad = std::min(2 * bad, farthest)) {
    if (bad == farthest) return {};
    good = bad;
  }
  while (bad - good > 1) (is_violated((good + bad) / 2) ? bad : good) = (good + bad) / 2;
  return start + sign * bad;
}

// Starts from typical sizes, and then steps over each bound that a variant has.
class Cover {
 public:
  Cover(const Model& model, const Bindings& bindings, const Engine& engine)
      : model_(model), bindings_(bindings), generality_(engine.generality()) {
    generality_.is_ahead_of_time = true;
    for (const Port& port : model.inputs) {
      if (port.dtype != DType::kBool) generality_.open_values.insert(port.name);
    }
  }

  Variants run(int64_t batch) && {
    const Probe typical = typical_probe(batch);
    if (!add_variant(typical)) {  // Each value of a flag must do.
      while (!pending_.empty() && variants_.empty()) add_variant(take_probe());
    }
    for (int probes = 0; !pending_.empty();) {
      const Probe probe = take_probe();
      const auto serves = [&](const auto& variant) {
        return variant->serves(probe.shapes, probe.flags, probe.observed);
      };
      if (std::ranges::any_of(variants_, serves)) continue;
      if (variants_.size() == kMostCoveringVariants || ++probes > kMostProbes) {
        log::warn("the model has more cases than are compiled: give --input for those you need");
        break;
      }
      try {
        add_variant(probe);
      } catch (const InputError& error) {
        log::info("leaving out some sizes, because of {}", error.what());
      }
    }
    return std::move(variants_);
  }

 private:
  Probe take_probe() {
    Probe probe = std::move(pending_.front());
    pending_.pop_front();
    return probe;
  }

  Probe typical_probe(int64_t batch) {
    const std::map<std::string, int64_t> fixed = fixed_dims(model_, bindings_);
    std::map<std::string, int64_t> named = fixed;
    Probe probe;
    for (const Port& port : model_.inputs) {
      if (bindings_.constants.contains(port.name)) continue;
      Ints& shape = probe.shapes[port.name];
      if (bindings_.shapes.contains(port.name)) {
        shape = bindings_.shapes.at(port.name);
        continue;
      }
      if (!port.shape) fail("input '{0}' has no shape: give --shape {0}=1x3x...", port.name);
      for (const auto& [value, name] : *port.shape) {
        if (!value && !fixed.contains(name)) open_.emplace(port.name, shape.size());
        const int64_t typical = shape.empty() && port.shape->size() > 1 ? batch : kTypicalLength;
        shape.push_back(value          ? *value
                        : name.empty() ? typical
                                       : named.emplace(name, typical).first->second);
      }
    }
    return probe;
  }

  // False if a flag decides a branch. Then the probe comes again with each of its values.
  bool add_variant(const Probe& probe) {
    Bindings bindings{.shapes = probe.shapes, .constants = bindings_.constants};
    bindings.constants.insert(probe.flags.begin(), probe.flags.end());
    Generality generality = generality_;
    generality.observed = probe.observed;
    try {
      const auto variant = std::make_shared<Variant>(
          import_general_graph(model_, bindings, open_, generality), probe.flags);
      variants_.push_back(variant);
      step_over_bounds(*variant);
      return true;
    } catch (const ValuesNeeded& needed) {
      const std::string& name = needed.inputs.front();
      if (model_.input(name).dtype != DType::kBool || checked_numel(probe.shapes.at(name)) != 1)
        throw;
      for (const int value : {1, 0}) {
        pending_.push_front(probe);
        pending_.front().flags[name] =
            Tensor::of<int>(probe.shapes.at(name), {value}).cast(DType::kBool);
      }
      return false;
    }
  }

  void step_over_bounds(const Variant& variant) {
    Ints hints;
    for (const graph::Symbol& symbol : variant.whole.symbols()) hints.push_back(symbol.hint);
    for (const Step& step : variant.staged.steps) {
      for (const Size& condition : step.conditions) {
        std::set<int> mentioned;
        condition.substitute(
            [&](int symbol) { return Size::symbol(*mentioned.insert(symbol).first); });
        for (const int symbol : mentioned) {
          for (const int sign : {-1, 1}) {
            const std::optional<int64_t> value = first_violation(condition, hints, symbol, sign);
            if (!value) continue;
            Ints symbols = hints;
            symbols[symbol] = *value;
            add_probe(variant, symbols, step);
          }
        }
      }
    }
  }

  void add_probe(const Variant& variant, const Ints& symbols, const Step& until) {
    Probe probe{shapes_of(variant.constants), variant.constants};
    for (const auto& [name, shape] : variant.inputs) probe.shapes[name] = evaluate(shape, symbols);
    for (const Step* step = variant.staged.steps.data(); step != &until; ++step) {
      for (const DataSize& size : step->call.sizes)
        probe.observed[size.key] = size.assumed.evaluate(symbols);
    }
    // A past may be empty, but nobody runs a model on nothing.
    if (variant.inputs.empty() || checked_numel(probe.shapes[variant.inputs[0].first]) != 0)
      pending_.push_back(std::move(probe));
  }

  const Model& model_;
  const Bindings& bindings_;
  Generality generality_;
  InputAxes open_;
  std::deque<Probe> pending_;
  Variants variants_;
};

}  // namespace

Variants cover_open_sizes(const Model& model, const Bindings& bindings, const Engine& engine) {
  try {
    return Cover(model, bindings, engine).run(kTypicalBatch);
  } catch (const ValuesNeeded&) {
    throw;
  } catch (const InputError& error) {
    Variants variants = Cover(model, bindings, engine).run(1);
    log::warn("compiling for a batch of 1 only, because of {}", error.what());
    return variants;
  }
}

}  // namespace sluice::onnx
