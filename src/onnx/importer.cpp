#include "onnx/importer.h"

#include <algorithm>
#include <utility>

#include "graph/builder.h"
#include "graph/pass_manager.h"
#include "graph/transform.h"
#include "onnx/input_shapes.h"
#include "onnx/recognize.h"
#include "onnx/translator.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::onnx {

using namespace graph;

namespace {

// The inputs' shapes, in terms of symbols.
struct Signature {
  std::vector<Shape> shapes;
  std::vector<Symbol> symbols;

  // Puts `value`, which must not mention the symbol, in its place, and closes the gap.
  void eliminate(int symbol, const Size& value) {
    const auto renumber = [&](int other) { return Size::symbol(other - (other > symbol)); };
    const auto replace = [&](int other) {
      return other == symbol ? value.substitute(renumber) : renumber(other);
    };
    for (Shape& shape : shapes) {
      for (Size& size : shape) size = size.substitute(replace);
    }
    symbols.erase(symbols.begin() + symbol);
  }
};

// Sizes of 0 and 1 stay fixed, since they broadcast and vanish. Axes that agree in name and size
// share a symbol.
Signature make_signature(std::span<const BoundInput> inputs, const InputAxes& varying,
                         bool joins_unnamed = true) {
  Signature signature;
  for (const auto& [port, sizes, constant] : inputs) {
    Shape& shape = signature.shapes.emplace_back(to_shape(sizes));
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (constant || sizes[axis] < 2 || !varying.contains({port->name, axis})) continue;
      const Symbol wanted{port->shape ? (*port->shape)[axis].name : "", sizes[axis]};
      const auto same = std::ranges::find_if(signature.symbols, [&](const Symbol& symbol) {
        return symbol.name == wanted.name && symbol.hint == wanted.hint &&
               (joins_unnamed || !symbol.name.empty());
      });
      shape[axis] = Size::symbol(same - signature.symbols.begin());
      if (same == signature.symbols.end()) signature.symbols.push_back(wanted);
    }
  }
  return signature;
}

// If a = b gives one symbol as a sum of the others, as with total = past + new, eliminates it.
bool equate(Signature& signature, const Size& a, const Size& b) {
  for (const Size& difference : {a - b, b - a}) {
    for (int symbol = 0; symbol < std::ssize(signature.symbols); ++symbol) {
      const Size value = Size::symbol(symbol) - difference;
      const auto without_it = [&](int other) { return other == symbol ? 0 : Size::symbol(other); };
      if (value.known_nonnegative() && value.substitute(without_it) == value) {
        signature.eliminate(symbol, value);
        return true;
      }
    }
  }
  return false;
}

// The pairs of sizes, one from each of two inputs, that a node may have failed on.
std::vector<std::pair<Size, Size>> sizes_at_fault(const Translator& translator) {
  std::vector<Shape> shapes;
  for (const Item& item : translator.inputs_at_fault.value_or(std::vector<Item>())) {
    if (item.tensor) shapes.push_back(item.tensor.shape());
  }
  std::vector<std::pair<Size, Size>> pairs;
  for (size_t i = 1; i < shapes.size(); ++i) {
    for (size_t other = 0; other < i; ++other) {
      for (auto a = shapes[i].rbegin(), b = shapes[other].rbegin();
           a != shapes[i].rend() && b != shapes[other].rend(); ++a, ++b) {
        if (*a != *b) pairs.emplace_back(*a, *b);
      }
    }
  }
  return pairs;
}

// If a = b gives the last size that depends on data in terms of earlier ones, assumes that.
bool alias_data_size(HostPolicy& policy, const Translator& translator, const Size& a,
                     const Size& b) {
  int last = -1;
  (a - b).substitute([&](int symbol) {
    last = std::max(last, symbol);
    return Size::symbol(symbol);
  });
  const auto size = std::ranges::find(translator.host.sizes, last, &DataSize::symbol);
  if (size == translator.host.sizes.end()) return false;
  const bool is_guess = !policy.observed.contains(size->key) && a != 1 && b != 1;
  if (!is_guess && translator.known.hint(a - b) != 0) return false;
  for (const Size& difference : {a - b, b - a}) {
    const Size value = Size::symbol(last) - difference;
    if (value.substitute([&](int s) { return s == last ? 0 : Size::symbol(s); }) != value) continue;
    policy.aliases.erase(policy.aliases.upper_bound(last), policy.aliases.end());
    policy.aliases[last] = value;
    return true;
  }
  return false;
}

void translate_model(const Model& model, std::span<const BoundInput> inputs,
                     const Signature& signature, Translator& translator) {
  Graph& graph = translator.graph;
  for (const Symbol& symbol : signature.symbols) graph.add_symbol(symbol.name, symbol.hint);
  Scope scope{.body = &model.body, .opset = model.opset};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [port, sizes, value] = inputs[i];
    if (checked_numel(sizes) > kMaxElements)
      fail("input '{}' is over the limit of {} elements", port->name, kMaxElements);
    graph.set_scope(port->name);
    scope.items[port->name] = value
                                  ? constant(graph, *value)
                                  : graph.add_input(port->name, {port->dtype, signature.shapes[i]});
  }
  const std::vector<Item> outputs = translator.translate(scope);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = model.body.outputs[i];
    if (!outputs[i].tensor) fail<UnsupportedError>("output '{}' is not a tensor", name);
    graph.add_output(outputs[i].tensor, name);
  }
}

// Tries to leave everything open. Each failure leaves less open, and one with nothing left is the
// model's own.
class Attempts {
 public:
  Attempts(const Model& model, std::span<const BoundInput> inputs, const InputAxes& varying,
           const Generality& generality)
      : model_(model),
        inputs_(inputs),
        is_ahead_of_time_(generality.is_ahead_of_time),
        signature_(make_signature(inputs, varying, !is_ahead_of_time_)),
        policy_{.work = generality.host_work,
                .has_cpu_calls = generality.has_cpu_calls,
                .keeps_codes_packed = generality.keeps_codes_packed,
                .observed = generality.observed,
                .open_values = generality.open_values} {}

  GeneralGraph run() && {
    std::exception_ptr with_host;  // The first failure that no size of an input can have caused.
    while (true) {
      Graph graph;
      Translator translator(model_, graph, policy_);
      try {
        translate_model(model_, inputs_, signature_, translator);
        std::vector<Size> conditions = translator.known.conditions();
        for (int symbol = 0; !is_ahead_of_time_ && symbol < std::ssize(signature_.symbols);
             ++symbol)
          conditions.push_back(Size::symbol(symbol) - 2);
        return {std::move(graph), std::move(conditions), translator.host.sizes};
      } catch (const ValuesNeeded&) {
        throw;
      } catch (const InputError& error) {
        if (equate_sizes(translator)) continue;
        if (!with_host && signature_.symbols.empty()) with_host = std::current_exception();
        if (const char* step = leave_less_open(translator)) {
          log::info("importing with {}, because of {}", step, error.what());
          continue;
        }
        if (!signature_.symbols.empty() && !dynamic_cast<const UnsupportedError*>(&error))
          fail(
              "{}; if it needs fixed sizes, give --dim NAME=N or --shape INPUT=1x3x..., or an "
              "--input",
              error.what());
        check_named_sizes_agree(inputs_);
        if (with_host && dynamic_cast<const UnsupportedError*>(&error))
          std::rethrow_exception(with_host);
        throw;
      }
    }
  }

 private:
  // A node fails if sizes that must agree are spelled differently. Equates one such pair.
  bool equate_sizes(const Translator& translator) {
    const auto is_of_inputs = [&](const Size& size) {
      const int count = std::ssize(signature_.symbols);
      return size.substitute([&](int s) { return s < count ? Size::symbol(s) : 1; }) == size;
    };
    auto pairs = sizes_at_fault(translator);
    std::ranges::stable_partition(pairs, [&](const auto& pair) {
      return translator.known.hint(pair.first - pair.second) == 0;
    });
    for (const auto& [a, b] : pairs) {
      if (is_ahead_of_time_ && (a.is_constant() || b.is_constant())) continue;
      if (!is_of_inputs(a - b)) {
        if (alias_data_size(policy_, translator, a, b)) return true;
      } else if ((is_ahead_of_time_ || translator.known.hint(a - b) == 0) &&
                 equate(signature_, a, b)) {
        policy_.aliases.clear();
        return true;
      }
    }
    return false;
  }

  // Says what it gave up, or gives null if nothing is left.
  const char* leave_less_open(const Translator& translator) {
    const HostCalls& host = translator.host;
    policy_.aliases.clear();
    if (!host.open_loops.empty() && policy_.unrolled.insert(host.open_loops.back()).second)
      return "a loop unrolled";
    if (!policy_.open_values.empty() && !host.sizes.empty()) {
      policy_.open_values.clear();
      return "fixed values of inputs";
    }
    if (is_ahead_of_time_) return nullptr;
    if (!signature_.symbols.empty()) {
      signature_ = make_signature(inputs_, {});
      return "fixed sizes";
    }
    if (!host.sizes.empty() && !std::exchange(policy_.fixes_sizes, true))
      return "fixed sizes of data";
    if (host.count() == 0) return nullptr;
    policy_.work = HostWork::kNone;
    return "fixed data";
  }

  const Model& model_;
  std::span<const BoundInput> inputs_;
  bool is_ahead_of_time_;
  Signature signature_;
  HostPolicy policy_;
};

}  // namespace

GeneralGraph import_general_graph(const Model& model, const Bindings& bindings,
                                  const InputAxes& varying, const Generality& generality) {
  const std::vector<BoundInput> inputs = bind_inputs(model, bindings);
  GeneralGraph general = Attempts(model, inputs, varying, generality).run();
  if (generality.has_cpu_calls)
    general.graph = keep_bytes(eliminate_dead_code(multiply_bytes(general.graph)));
  clean_up(general.graph);
  general.graph = recognize_layers(general.graph);
  clean_up(general.graph);
  general.graph = fold_into_products(general.graph);
  clean_up(general.graph);
  return general;
}

Graph import_graph(const Model& model, const Bindings& bindings) {
  return import_general_graph(model, bindings, {}).graph;
}

}  // namespace sluice::onnx
