#include "graph/interpreter.h"

#include <numeric>
#include <utility>

#include "graph/eval/kernels.h"
#include "graph/transform.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

using Symbols = std::span<const int64_t>;

Tensor filled(DType dtype, const Ints& shape, const Scalar& value, Symbols symbols) {
  Tensor element = value.real() ? Tensor::of<double>({}, {*value.real()})
                                : Tensor::of<int64_t>({}, {value.integer()->evaluate(symbols)});
  return eval::strided(element.cast(dtype), shape, {0, Ints(shape.size(), 0)});
}

Tensor counted(const Ints& shape, int axis) {
  Tensor counts(DType::kInt64, {shape[axis]});
  std::iota(counts.values<int64_t>().begin(), counts.values<int64_t>().end(), int64_t{0});
  eval::Strided view{0, Ints(shape.size(), 0)};
  view.strides[axis] = 1;
  return eval::strided(counts, shape, view);
}

// A Broadcast, Slice or Unfold.
Tensor viewed(const Node& node, const Tensor& x, const Ints& shape, Symbols symbols) {
  eval::Strided view{0, eval::row_major_strides(x.shape())};
  Ints& strides = view.strides;
  if (const auto* unfolding = std::get_if<Unfolding>(&node.attributes)) {
    strides.push_back(strides[unfolding->axis] * unfolding->dilation);
    strides[unfolding->axis] *= unfolding->step;
  } else if (const auto* slicing = std::get_if<Slicing>(&node.attributes)) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      view.offset += slicing->starts[axis].evaluate(symbols) * strides[axis];
      strides[axis] *= slicing->steps[axis];
    }
  } else {
    for (int axis = 0; axis < x.rank(); ++axis) strides[axis] *= x.shape()[axis] != 1;
  }
  return eval::strided(x, shape, view);
}

Tensor through_decomposition(Node node, std::span<const Tensor> operands, const Ints& shape) {
  Graph graph;
  for (const Tensor& operand : operands)
    graph.add_input({}, {operand.dtype(), to_shape(operand.shape())});
  node.type.shape = to_shape(shape);
  graph.add_output(decomposition(node, graph.inputs()));
  return interpret(graph, operands)[0];
}

Ints check_inputs(const Graph& graph, std::span<const Tensor> inputs, Symbols symbols) {
  std::vector<Ints> shapes;
  for (const Tensor& input : inputs) shapes.push_back(input.shape());
  Ints values =
      symbols.empty() ? bind_symbols(graph, shapes) : Ints(symbols.begin(), symbols.end());
  SLUICE_ASSERT(inputs.size() == graph.inputs().size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value input = graph.inputs()[i];
    if (inputs[i].dtype() != input.dtype() || shapes[i] != evaluate(input.shape(), values)) {
      fail("input '{}' must be {}, not {}", input->name, input.type(),
           Type{inputs[i].dtype(), to_shape(shapes[i])});
    }
  }
  return values;
}

Tensor evaluate_or_blame(const Node& node, std::span<const Tensor> operands, Symbols symbols) try {
  return evaluate(node, operands, symbols);
} catch (const UnsupportedError&) {
  throw;
} catch (const InputError& error) {
  if (node.name.empty()) throw;
  fail("{} at node '{}'", error.what(), node.name);
}

}  // namespace

Tensor evaluate(const Node& node, std::span<const Tensor> in, Symbols symbols) {
  const DType dtype = node.type.dtype;
  const Ints shape = evaluate(node.type.shape, symbols);
  switch (node.op) {
    case Op::kConstant: return node.get<Literal>().tensor.aligned();
    case Op::kFull: return filled(dtype, shape, node.get<Fill>().value, symbols);
    case Op::kIota: return counted(shape, node.get<Axis>().axis);
    case Op::kCast: return in[0].cast(dtype);
    case Op::kBitcast: return Tensor::copy_of(dtype, shape, in[0].bytes());
    case Op::kWhere: return eval::select(in[0], in[1], in[2]);
    case Op::kReshape: return in[0].reshape(shape);
    case Op::kPermute: return eval::permuted(in[0], node.get<Axes>().axes);
    case Op::kBroadcast:
    case Op::kSlice:
    case Op::kUnfold: return viewed(node, in[0], shape, symbols);
    case Op::kConcat: return eval::concatenated(in, node.get<Axis>().axis, shape);
    case Op::kPad: {
      const auto& [before, value] = node.get<Padding>();
      return eval::padded(in[0], evaluate(before, symbols), filled(dtype, shape, value, symbols));
    }
    case Op::kGather: return eval::gathered(in[0], in.subspan(1), node.get<Indexing>(), shape);
    case Op::kScatter: return eval::scattered(in[0], in[1], in.subspan(2), node.get<Indexing>());
    case Op::kReduce: return eval::reduced(in[0], node.get<Reducing>(), shape);
    case Op::kScan: return eval::scanned(in[0], node.get<Reducing>());
    // These two have decompositions too, but slow ones.
    case Op::kTake: return eval::taken(in[0], in[1], node.get<Axis>().axis, shape);
    case Op::kMatMul:
      return eval::multiplied(in[0].cast(dtype), in[1].cast(dtype),
                              in.size() > 2 ? &in[2] : nullptr, shape);
    default: break;
  }
  if (is_composite(node.op)) return through_decomposition(node, in, shape);
  if (is_elementwise(node.op)) return eval::map(node.op, in);
  fail<UnsupportedError>("the interpreter can't evaluate {}", to_string(node));
}

std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              const Observer& observer, Symbols symbols) {
  const Ints bound = check_inputs(graph, inputs, symbols);
  std::vector<int> uses = count_uses(graph);
  std::vector<Tensor> results(graph.nodes().size());
  for (const Value node : graph.nodes()) {
    std::vector<Tensor> operands;
    for (const Value operand : node->operands) {
      Tensor& result = results[operand->id];
      operands.push_back(--uses[operand->id] > 0 ? result : std::exchange(result, {}));
    }
    Tensor result = node->op == Op::kInput ? inputs[node->get<Placement>().index]
                                           : evaluate_or_blame(*node, operands, bound);
    if (observer) observer(*node, result);
    if (uses[node->id] > 0) results[node->id] = std::move(result);
  }
  std::vector<Tensor> outputs;
  for (const Output& output : graph.outputs()) outputs.push_back(results[output.value->id]);
  return outputs;
}

}  // namespace sluice::graph
