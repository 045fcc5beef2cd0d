// The graph builder, for sluice.backend. A Value is valid only while Python holds its Graph.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "casters.h"
#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/pass_manager.h"
#include "module.h"

namespace sluice::python {
namespace {

namespace ir = graph;
using namespace nb::literals;
using OptionalValue = std::optional<ir::Value>;

ir::Value or_absent(const OptionalValue& value) { return value.value_or(ir::Value()); }

void bind_sizes(nb::module_& m) {
  using ir::Size;
  nb::class_<SymbolicSize> size(m, "SymbolicSize");
  const auto binary = [&](const std::string& name, Size (*f)(const Size&, const Size&)) {
    size.def(("__" + name + "__").c_str(), f, nb::is_operator());
    size.def(("__r" + name + "__").c_str(), [f](const Size& b, const Size& a) { return f(a, b); },
             nb::is_operator());
  };
  binary("add", [](const Size& a, const Size& b) { return a + b; });
  binary("sub", [](const Size& a, const Size& b) { return a - b; });
  binary("mul", [](const Size& a, const Size& b) { return a * b; });
  binary("floordiv", ir::floor_div);
  binary("mod", ir::mod);
  size.def("__neg__", [](const Size& a) { return -a; })
      .def(
          "__eq__", [](const Size& a, const Size& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Size& a) { return a.hash(); })
      .def("__repr__", [](const Size& a) { return a.str(); });
  m.def("evaluate",
        [](const ir::Shape& shape, const ir::Ints& symbols) { return evaluate(shape, symbols); });
  m.def("min_size", ir::min);
  m.def("max_size", ir::max);
}

void bind_values(nb::module_& m) {
  using ir::Op;
  using ir::Value;
  nb::class_<Value> value(m, "Value");
  value.def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("shape", &Value::shape)
      .def_prop_ro("rank", &Value::rank)
      .def("__neg__", [](Value x) { return -x; })
      .def("__invert__", [](Value x) { return ~x; })
      .def("__repr__", [](Value x) { return to_string(*x); });

  const auto method = [&](const std::string& name, Op op, bool swapped) {
    const auto apply = [=](Value a, Value b) {
      return swapped ? elementwise(op, {b, a}) : elementwise(op, {a, b});
    };
    value.def(name.c_str(), apply);
    value.def(name.c_str(), [=](Value a, ir::Scalar b) { return apply(a, full_like(a, b)); });
  };
  for (const auto& [name, op] : {std::pair<std::string, Op>{"add", Op::kAdd},
                                 {"sub", Op::kSub},
                                 {"mul", Op::kMul},
                                 {"truediv", Op::kDiv},
                                 {"floordiv", Op::kFloorDiv},
                                 {"mod", Op::kMod},
                                 {"and", Op::kAnd},
                                 {"or", Op::kOr},
                                 {"xor", Op::kXor},
                                 {"rshift", Op::kShiftRight}}) {
    method("__" + name + "__", op, false);
    method("__r" + name + "__", op, true);
  }
  method("__lt__", Op::kLt, false);
  method("__le__", Op::kLe, false);
  method("__gt__", Op::kLt, true);
  method("__ge__", Op::kLe, true);
  for (const Op op : {Op::kEq, Op::kNe, Op::kMaximum, Op::kMinimum}) {
    method(std::string(format_as(op)), op, false);
  }
}

std::vector<nb::bytes> interpret_bytes(const ir::Graph& graph, const std::vector<nb::bytes>& inputs,
                                       const ir::Ints& symbols) {
  std::vector<Tensor> tensors;
  for (const ir::Value input : graph.inputs()) {
    const nb::bytes& bytes = inputs.at(tensors.size());
    tensors.push_back(Tensor::copy_of(input.dtype(), evaluate(input.shape(), symbols),
                                      std::as_bytes(std::span(bytes.c_str(), bytes.size()))));
  }
  std::vector<nb::bytes> outputs;
  for (const Tensor& output : interpret(graph, tensors, nullptr, symbols)) {
    outputs.emplace_back(output.data(), output.nbytes());
  }
  return outputs;
}

void bind_graphs(nb::module_& m) {
  using ir::Graph;
  using ir::Shape;
  using Values = std::vector<ir::Value>;
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<>())
      .def("__str__", [](const Graph& graph) { return to_string(graph); })
      .def("set_scope", &Graph::set_scope)
      .def("add_symbol", &Graph::add_symbol)
      .def("add_input",
           [](Graph& graph, std::string name, DType dtype, Shape shape, Shape strides) {
             return graph.add_input(std::move(name), {dtype, std::move(shape)}, std::move(strides));
           })
      .def("add_output", &Graph::add_output, "value"_a, "name"_a, "strides"_a,
           "overwrites"_a = nb::none())
      .def("full",
           [](Graph& graph, DType dtype, Shape shape, ir::Scalar value) {
             return full(graph, {dtype, std::move(shape)}, std::move(value));
           })
      .def("iota", ir::iota)
      .def("call",
           [](Graph& graph, ir::Callee callee, Values operands,
              const std::vector<std::pair<DType, std::pair<Shape, Shape>>>& layouts) {
             std::vector<std::pair<ir::Type, Shape>> results;
             results.reserve(layouts.size());
             for (const auto& [dtype, layout] : layouts)
               results.push_back({{dtype, layout.first}, layout.second});
             return call(graph, std::move(callee), std::move(operands), results);
           })
      .def("custom",
           [](Graph& graph, ir::Callee callee, Values operands, DType dtype, Shape shape) {
             return graph.add(ir::Op::kCustom, std::move(operands), std::move(callee),
                              {dtype, std::move(shape)});
           })
      .def("optimize",
           [](Graph& graph, std::vector<std::string> disable) {
             optimize(graph, {std::move(disable)});
           })
      .def("interpret", interpret_bytes);

  nb::class_<ir::Callee>(m, "Callee")
      .def(
          "__init__",
          [](ir::Callee* self, std::string name, int id, Shape sizes, std::vector<Shape> strides,
             bool is_library, bool has_effects, std::map<int, int> mutated) {
            const auto kind = is_library ? ir::Callee::Kind::kLibrary : ir::Callee::Kind::kFallback;
            new (self) ir::Callee{
                std::move(name),   id, kind, std::move(strides), std::move(sizes), has_effects,
                std::move(mutated)};
          },
          "name"_a, "id"_a, "sizes"_a, "operand_strides"_a = nb::list(), "is_library"_a = false,
          "has_effects"_a = false, "mutated"_a = nb::dict());

  nb::class_<ir::Window>(m, "Window")
      .def(nb::init<ir::Ints, ir::Ints, ir::Ints, ir::Ints, ir::Ints, int64_t, bool, bool>(),
           "kernel"_a, "strides"_a, "dilations"_a, "pad_before"_a, "pad_after"_a, "groups"_a = 1,
           "ceil_mode"_a = false, "count_padding"_a = false)
      .def_ro("kernel", &ir::Window::kernel)
      .def_ro("strides", &ir::Window::strides)
      .def_ro("dilations", &ir::Window::dilations)
      .def_ro("pad_before", &ir::Window::pad_before);
}

void bind_builder(nb::module_& m) {
  using ir::Value;
  m.def("elementwise", ir::elementwise)
      .def("cast", ir::cast)
      .def("bitcast", ir::bitcast)
      .def("full_like", ir::full_like)
      .def("reshape", ir::reshape)
      .def("unsqueeze", ir::unsqueeze)
      .def("broadcast_to", ir::broadcast_to)
      .def("broadcast_along", ir::broadcast_along)
      .def("permute", ir::permute)
      .def("transpose", ir::transpose)
      .def("slice", ir::slice, "x"_a, "axis"_a, "start"_a, "length"_a, "step"_a = 1)
      .def("flip", ir::flip)
      .def("unfold", ir::unfold)
      .def("concat", ir::concat)
      .def("pad", ir::pad)
      .def("gather", ir::gather)
      .def("gather_along", ir::gather_along)
      .def("take", ir::take)
      .def("scatter_along", ir::scatter_along, "x"_a, "updates"_a, "indices"_a, "axis"_a,
           "combine"_a.none())
      .def("reduce", ir::reduce)
      .def("mean", ir::mean)
      .def("scan", ir::scan)
      .def("softmax", ir::softmax)
      .def("log_softmax", ir::log_softmax)
      .def("layer_norm", ir::layer_norm)
      .def("rms_norm", ir::rms_norm)
      .def("batch_norm", ir::batch_norm)
      .def("max_pool", ir::max_pool)
      .def("avg_pool", ir::avg_pool);
  m.def(
      "scatter",
      [](Value x, Value updates, std::vector<Value> indices, std::vector<int> follows,
         std::optional<ir::Reducer> combine) {
        return scatter(x, updates, std::move(indices), {std::move(follows), combine});
      },
      "x"_a, "updates"_a, "indices"_a, "follows"_a, "combine"_a.none());
  m.def(
      "matmul", [](Value a, Value b, OptionalValue bias) { return matmul(a, b, or_absent(bias)); },
      "a"_a, "b"_a, "bias"_a = nb::none());
  m.def(
      "conv",
      [](Value x, Value weight, OptionalValue bias, const ir::Window& window, bool transposed) {
        return (transposed ? ir::conv_transpose : ir::conv)(x, weight, or_absent(bias), window);
      },
      "x"_a, "weight"_a, "bias"_a.none(), "window"_a, "transposed"_a);
  m.def("contraction", [](Value a, Value b, DType dtype) { return contraction(a, b, {}, dtype); });
  m.def(
      "attention_sum",
      [](ir::Op op, Value visible, Value weights, OptionalValue values, DType dtype) {
        return attention_sum(op, visible, weights, or_absent(values), dtype);
      },
      "op"_a, "visible"_a, "weights"_a, "values"_a.none(), "dtype"_a);
  m.def(
      "attention",
      [](Value q, Value k, Value v, OptionalValue mask, double scale, bool causal) {
        return attention(q, k, v, or_absent(mask), {scale, causal});
      },
      "q"_a, "k"_a, "v"_a, "mask"_a.none(), "scale"_a, "causal"_a);
}

const Submodule kGraphModule("graph", [](nb::module_& m) {
  bind_sizes(m);
  bind_values(m);
  bind_graphs(m);
  bind_builder(m);
});

}  // namespace
}  // namespace sluice::python
