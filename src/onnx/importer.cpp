#include "onnx/importer.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/pass_manager.h"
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
Signature make_signature(std::span<const BoundInput> inputs, const InputAxes& varying) {
  Signature signature;
  for (const auto& [port, sizes, constant] : inputs) {
    Shape& shape = signature.shapes.emplace_back(to_shape(sizes));
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (constant || sizes[axis] < 2 || !varying.contains({port->name, axis})) continue;
      const Symbol wanted{port->shape ? (*port->shape)[axis].name : "", sizes[axis]};
      const auto same = std::ranges::find_if(signature.symbols, [&](const Symbol& symbol) {
        return symbol.name == wanted.name && symbol.hint == wanted.hint;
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

// A node fails if sizes that must agree are spelled differently. Equates one such pair.
bool equate_sizes_at_fault(Signature& signature, const Translator& translator) {
  std::vector<Shape> shapes;
  for (const Item& item : translator.inputs_at_fault.value_or(std::vector<Item>())) {
    if (item.tensor) shapes.push_back(item.tensor.shape());
  }
  for (size_t i = 1; i < shapes.size(); ++i) {
    for (size_t other = 0; other < i; ++other) {
      for (auto a = shapes[i].rbegin(), b = shapes[other].rbegin();
           a != shapes[i].rend() && b != shapes[other].rend(); ++a, ++b) {
        if (*a != *b && translator.known.hint(*a - *b) == 0 && equate(signature, *a, *b))
          return true;
      }
    }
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

// Each failure leaves fewer symbols to try with, and one with none left is the model's own.
GeneralGraph translate_generally(const Model& model, std::span<const BoundInput> inputs,
                                 const InputAxes& varying) {
  for (Signature signature = make_signature(inputs, varying);;) {
    Graph graph;
    Translator translator(model, graph);
    try {
      translate_model(model, inputs, signature, translator);
      std::vector<Size> conditions = translator.known.conditions();
      for (int symbol = 0; symbol < std::ssize(signature.symbols); ++symbol)
        conditions.push_back(Size::symbol(symbol) - 2);
      return {std::move(graph), std::move(conditions)};
    } catch (const ValuesNeeded&) {
      throw;
    } catch (const InputError& error) {
      if (signature.symbols.empty()) {
        check_named_sizes_agree(inputs);
        throw;
      }
      if (equate_sizes_at_fault(signature, translator)) continue;
      log::info("importing with fixed sizes, because of {}", error.what());
      signature = make_signature(inputs, {});
    }
  }
}

}  // namespace

bool GeneralGraph::admits(std::span<const Ints> shapes) const try {
  const Ints symbols = bind_symbols(graph, shapes);
  return std::ranges::all_of(conditions, [&](const Size& c) { return c.evaluate(symbols) >= 0; });
} catch (const InputError&) {
  return false;
}

GeneralGraph import_general_graph(const Model& model, const Bindings& bindings,
                                  const InputAxes& varying) {
  GeneralGraph general = translate_generally(model, bind_inputs(model, bindings), varying);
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
