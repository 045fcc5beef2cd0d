#include "npu/ir_builder.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "graph/builder.h"
#include "graph/shapes.h"
#include "npu/import/layer_writer.h"
#include "npu/import/rotary.h"
#include "npu/import/sources.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using graph::Op;

struct VectorOp {
  Opcode opcode;
  // The command that gives the same with its operands swapped, so that a number can come second.
  std::optional<Opcode> swapped;
};

const std::map<Op, VectorOp> kVectorOps{
    {Op::kAbs, {Opcode::kAbs}},
    {Op::kFloor, {Opcode::kFloor}},
    {Op::kRound, {Opcode::kRound}},
    {Op::kSqrt, {Opcode::kSqrt}},
    {Op::kRsqrt, {Opcode::kRsqrt}},
    {Op::kExp, {Opcode::kExp}},
    {Op::kLog, {Opcode::kLog}},
    {Op::kSin, {Opcode::kSin}},
    {Op::kCos, {Opcode::kCos}},
    {Op::kTanh, {Opcode::kTanh}},
    {Op::kErf, {Opcode::kErf}},
    {Op::kRelu, {Opcode::kRelu}},
    {Op::kSigmoid, {Opcode::kSigmoid}},
    {Op::kSilu, {Opcode::kSilu}},
    {Op::kGelu, {Opcode::kGelu}},
    {Op::kGeluTanh, {Opcode::kGeluTanh}},
    {Op::kAdd, {Opcode::kAdd, Opcode::kAdd}},
    {Op::kSub, {Opcode::kSub}},
    {Op::kMul, {Opcode::kMul, Opcode::kMul}},
    {Op::kDiv, {Opcode::kDiv}},
    {Op::kRem, {Opcode::kRem}},
    {Op::kPow, {Opcode::kPow}},
    {Op::kMaximum, {Opcode::kMax, Opcode::kMax}},
    {Op::kMinimum, {Opcode::kMin, Opcode::kMin}},
    {Op::kEq, {Opcode::kEqual, Opcode::kEqual}},
    {Op::kNe, {Opcode::kNotEqual, Opcode::kNotEqual}},
    {Op::kLt, {Opcode::kLess, Opcode::kGreater}},
    {Op::kLe, {Opcode::kLessEqual, Opcode::kGreaterEqual}},
    {Op::kMulAdd, {Opcode::kMulAdd}},
    {Op::kWhere, {Opcode::kSelect}},
    // On booleans only. Not compares with 0.
    {Op::kNot, {Opcode::kEqual}},
    {Op::kAnd, {Opcode::kMin, Opcode::kMin}},
    {Op::kOr, {Opcode::kMax, Opcode::kMax}},
    {Op::kXor, {Opcode::kNotEqual, Opcode::kNotEqual}},
};

std::optional<float> number_of(graph::Value value) {
  const std::optional<graph::Scalar> scalar = graph::uniform_value(value);
  if (!scalar) return std::nullopt;
  return scalar->real() ? static_cast<float>(*scalar->real()) : scalar->integer()->value();
}

bool has_commands(const graph::Node& node) {
  const graph::OpInfo& info = graph::info(node.op);
  if (info.domain == graph::Domain::kBits) return node.type.dtype == DType::kBool;
  if (node.op == Op::kReduce) return node.get<graph::Reducing>().reducer != graph::Reducer::kProd;
  constexpr Op kOthers[] = {Op::kInput, Op::kCast, Op::kNeg, Op::kConcat};
  return kVectorOps.contains(node.op) || graph::is_view(node.op) || graph::is_composite(node.op) ||
         std::ranges::count(kOthers, node.op) > 0;
}

class GraphWalk {
 public:
  GraphWalk(const graph::Graph& graph, int64_t cache_tokens, const TraitsByName& traits, Ir& ir)
      : graph_(graph),
        cache_tokens_(cache_tokens),
        traits_(traits),
        ir_(ir),
        writer_(ir),
        constants_(ir),
        is_constant_(constant_nodes(graph)),
        channel_axes_(channel_axes(graph)),
        keys_(statistic_keys(graph)),
        uses_(graph::count_uses(graph)),
        refs_(keys_.size()),
        exclusive_(keys_.size()) {}

  void run() {
    const std::vector<bool> needed = needed_nodes();
    for (const graph::Value node : graph_.nodes()) {
      if (is_constant_[node->id] || !needed[node->id]) continue;
      if (product(shape_of(node)) == 0 && node->op != Op::kInput) continue;
      writer_.begin_node(node->name, keys_[node->id], !is_floating(node.dtype()));
      const size_t tensors = ir_.tensors.size();
      const Ref ref = lower(node);
      refs_[node->id] = {ref.tensor, ref.view, keys_[node->id]};
      exclusive_[node->id] = uses_[node->id] == 1 && (std::cmp_greater_equal(ref.tensor, tensors) ||
                                                      exclusive_[main_operand(node)->id]);
    }
    for (const graph::Output& output : graph_.outputs()) add_output(output);
  }

 private:
  static Ints shape_of(graph::Value node) { return graph::evaluate(node.shape()); }

  graph::Value main_operand(graph::Value node) const {
    return *std::ranges::find_if(node->operands,
                                 [&](graph::Value v) { return !is_constant_[v->id]; });
  }

  std::vector<bool> needed_nodes() const {
    std::vector<bool> needed(keys_.size());
    for (const graph::Value input : graph_.inputs()) needed[input->id] = true;
    for (const graph::Output& output : graph_.outputs()) needed[output.value->id] = true;
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      if (!needed[(*node)->id]) continue;
      const std::vector<graph::Value> rotary = rotary_operands(*node);
      for (const graph::Value operand : rotary.empty() ? (*node)->operands : rotary) {
        needed[operand->id] = true;
      }
    }
    return needed;
  }

  Ref ref_of(graph::Value node) {
    if (product(shape_of(node)) == 0) {
      fail<UnsupportedError>("'{}' has no elements, and the NPU has no empty tensors", node->name);
    }
    return is_constant_[node->id] ? constants_.import(node) : refs_[node->id];
  }

  Ref operand(graph::Value node, size_t index) {
    return index < node->operands.size() ? ref_of(node->operands[index]) : Ref{};
  }

  Ref lower(graph::Value node) {
    if (node->op == Op::kInput) return lower_input(node);
    if (!has_commands(*node)) return lower_host_call(node);
    if (graph::is_view(node->op)) return lower_view(node);
    const auto in = [&](size_t index) { return operand(node, index); };
    const auto windowed = [&](Opcode opcode) {
      return writer_.windowed(opcode, in(0), in(1), in(2), node->get<graph::Window>(),
                              shape_of(node));
    };
    switch (node->op) {
      case Op::kCast: return lower_cast(node);
      case Op::kNeg: return writer_.elementwise({.op_type = "NEG", .inputs = {in(0)}, .alpha = -1});
      case Op::kConcat: return lower_concat(node);
      case Op::kTake: return lower_take(node);
      case Op::kReduce:
      case Op::kMean: return lower_reduce(node);
      case Op::kSoftmax:
        return writer_.along_axes({.inputs = {in(0)}, .opcode = Opcode::kSoftmax},
                                  {node->get<graph::Axis>().axis}, true);
      case Op::kLayerNorm: return lower_norm(node, Opcode::kLayerNorm);
      case Op::kRmsNorm: return lower_norm(node, Opcode::kRmsNorm);
      case Op::kMatMul: {
        const Ref a = in(0), b = in(1);
        return writer_.matmul(a, b, in(2));
      }
      case Op::kConv: return windowed(Opcode::kDepthwise);
      case Op::kMaxPool: return windowed(Opcode::kMaxPool);
      case Op::kAvgPool: return windowed(Opcode::kAveragePool);
      case Op::kAttention: return lower_attention(node);
      case Op::kQuantize: return lower_quantize(node);
      case Op::kDequantize: return in(0);
      default: return lower_elementwise(node);
    }
  }

  Ref lower_input(graph::Value node) {
    const Ints shape = shape_of(node);
    const int64_t cols = std::max<int64_t>(1, shape.empty() ? 1 : shape.back());
    const TensorId id = ir_.add({.name = node->name,
                                 .kind = IrTensor::Kind::kInput,
                                 .rows = product(shape) / cols,
                                 .cols = cols,
                                 .integral = !is_floating(node.dtype()),
                                 .statistic = keys_[node->id]});
    ir_.inputs.push_back({node->name, node.dtype(), shape, id});
    // Windows overlap, so an image is turned once, and not for each patch.
    Ref input{id, View::dense(shape), keys_[node->id]};
    const int axis = channel_axes_[node->id];
    if (axis < 0 || input.view.numel() == 0 || shape[axis] == 1 ||
        product(std::span(shape).subspan(axis + 1)) == 1) {
      return input;
    }
    writer_.begin_node(node->name + "#channels_last", keys_[node->id], !is_floating(node.dtype()));
    return writer_.copy_with_last(input, {axis, axis + 1});
  }

  Ref lower_host_call(graph::Value node) {
    cmdq::HostCall call{.function = std::string(graph::info(node->op).name)};
    if (const auto* reducing = std::get_if<graph::Reducing>(&node->attributes)) {
      call.reducer = format_as(reducing->reducer);
      call.axes = reducing->axes;
    } else if (const auto* indexing = std::get_if<graph::Indexing>(&node->attributes)) {
      if (indexing->combine) call.reducer = format_as(*indexing->combine);
      call.axes = indexing->follows;
    }
    const auto port_of = [](graph::Value value) {
      return cmdq::Port{value->name, std::string(name_of(value.dtype())), shape_of(value)};
    };
    std::vector<Ref> inputs;
    for (const graph::Value input : node->operands) {
      const Ref ref = ref_of(input);
      writer_.begin_node(node->name + "#for_host", ref.statistic, !is_floating(input.dtype()));
      inputs.push_back(ref.view.is_dense() ? ref : writer_.dense_copy(ref));
      call.inputs.push_back(port_of(input));
    }
    call.outputs = {port_of(node)};
    writer_.begin_node(node->name, keys_[node->id], !is_floating(node.dtype()));
    return writer_.host_call(std::move(call), std::move(inputs));
  }

  Ref lower_view(graph::Value node) {
    const Ref x = operand(node, 0);
    if (const std::optional<View> view = apply_view(*node, x.view)) return x.with(*view);
    const Ref copy = writer_.reshaped_copy(x, shape_of(node));
    ir_.tensors[copy.tensor].given_format = ir_.tensors[x.tensor].given_format;
    return copy;
  }

  // All floats are alike here, and so are all integers.
  Ref lower_cast(graph::Value node) {
    const Ref x = operand(node, 0);
    if (node.dtype() == DType::kBool) {
      return writer_.elementwise({.inputs = {x}, .opcode = Opcode::kNotEqual});
    }
    const bool same_kind = is_floating(node.dtype()) == is_floating(node->operands[0].dtype());
    return same_kind ? x : writer_.elementwise({.inputs = {x}});
  }

  Ref lower_concat(graph::Value node) {
    std::vector<Ref> parts;
    for (const graph::Value part : node->operands) {
      if (product(shape_of(part)) > 0) parts.push_back(ref_of(part));
    }
    return writer_.concat(std::move(parts), node->get<graph::Axis>().axis);
  }

  Ref lower_take(graph::Value node) {
    const int axis = node->get<graph::Axis>().axis;
    const Ref x = operand(node, 0);
    const int64_t size = x.view.shape[axis];
    const graph::Value given = node->operands[1];
    if (!is_constant_[given->id]) return writer_.take(x, operand(node, 1), axis);
    Ints indices = constants_.evaluate(given).to_vector<int64_t>();
    for (int64_t& index : indices) index += index < 0 ? size : 0;
    if (std::ranges::min(indices) < 0 || std::ranges::max(indices) >= size)
      fail("node '{}' has an index outside its axis of {}", node->name, size);
    if (indices.size() == 1) return x.with(*x.view.at(axis, indices[0]).reshaped(shape_of(node)));
    const Ref copies = writer_.take_by_copies(x, indices, axis);
    if (!copies) return writer_.take(x, operand(node, 1), axis);
    ir_.tensors[copies.tensor].given_format = ir_.tensors[x.tensor].given_format;
    return copies.with(*copies.view.reshaped(shape_of(node)));
  }

  Ref lower_reduce(graph::Value node) {
    Layer layer{.inputs = {operand(node, 0)}, .opcode = Opcode::kReduceSum};
    if (node->op == Op::kMean) {
      layer.op_type = "REDUCE_MEAN";
      layer.alpha = static_cast<float>(1. * product(shape_of(node)) / layer.inputs[0].view.numel());
      return writer_.along_axes(std::move(layer), node->get<graph::Axes>().axes, false);
    }
    const auto& [reducer, axes] = node->get<graph::Reducing>();
    if (reducer == graph::Reducer::kMax) layer.opcode = Opcode::kReduceMax;
    if (reducer == graph::Reducer::kMin) layer.opcode = Opcode::kReduceMin;
    if (reducer == graph::Reducer::kArgMax) layer.opcode = Opcode::kArgMax;
    if (reducer == graph::Reducer::kArgMin) layer.opcode = Opcode::kArgMin;
    return writer_.along_axes(std::move(layer), axes, false);
  }

  Ref lower_norm(graph::Value node, Opcode opcode) {
    const auto& [axis, epsilon] = node->get<graph::Normalizing>();
    Layer layer{.opcode = opcode, .eps = static_cast<float>(epsilon)};
    for (const graph::Value input : node->operands) {
      const Ref ref = ref_of(input);
      layer.inputs.push_back(ref.with(broadcast_view(ref.view, shape_of(node))));
    }
    return writer_.along_axes(std::move(layer), graph::axis_range(axis, node.rank()), true);
  }

  Ref lower_attention(graph::Value node) {
    std::vector<Ref> inputs{operand(node, 0), operand(node, 1), operand(node, 2)};
    if (node->operands.size() > 3 && !is_all_zeros(node->operands[3])) {
      Ints scores = inputs[0].view.shape;
      scores[3] = inputs[1].view.shape[2];
      const Ref mask = operand(node, 3);
      inputs.push_back(mask.with(broadcast_view(mask.view, scores)));
    }
    const auto& [scale, causal] = node->get<graph::Attending>();
    const auto traits = traits_.find(node->name);
    return writer_.attention(
        std::move(inputs), static_cast<float>(scale),
        {.causal = causal,
         .traits = traits == traits_.end() ? AttentionTraits() : traits->second,
         .cache_tokens = causal ? cache_tokens_ : 0});
  }

  bool is_all_zeros(graph::Value node) {
    return is_constant_[node->id] &&
           std::ranges::all_of(constants_.evaluate(node).to_vector<float>(),
                               [](float value) { return value == 0; });
  }

  // The tensor takes the model's format itself, unless something else reads it unrounded.
  Ref lower_quantize(graph::Value node) {
    const Format format = constants_.format_of(*node);
    Ref x = operand(node, 0);
    const std::optional<Format> earlier = ir_.tensors[x.tensor].given_format;
    if (earlier == format) return x;
    if (earlier || !exclusive_[node->operands[0]->id]) x = writer_.elementwise({.inputs = {x}});
    ir_.tensors[x.tensor].given_format = format;
    ir_.tensors[x.tensor].integral = false;
    return x;
  }

  // Makes the producer of `x` clamp its result, if it can and nothing else sees that.
  bool join_clamp(graph::Value node, graph::Value x, Opcode opcode, float bound) {
    if (!exclusive_[x->id] || std::isnan(bound)) return false;
    IrTensor& tensor = ir_.tensors[refs_[x->id].tensor];
    Layer* producer = writer_.producer_of(refs_[x->id].tensor);
    if (!producer || tensor.given_format || tensor.integral) return false;
    using enum Layer::Kind;
    const cmdq::Form form = cmdq::info(producer->opcode).form;
    if (producer->kind == kAttention || producer->kind == kCopy || producer->kind == kGather ||
        producer->kind == kHost || form == cmdq::Form::kReduce || form == cmdq::Form::kSoftmax) {
      return false;
    }
    for (float* limit : {&producer->clamp.low, &producer->clamp.high}) {
      *limit = opcode == Opcode::kMin ? std::min(*limit, bound) : std::max(*limit, bound);
    }
    tensor.statistic = keys_[node->id];
    return true;
  }

  Ref lower_elementwise(graph::Value node) {
    if (const std::vector<graph::Value> rotary = rotary_operands(node); !rotary.empty()) {
      const std::array refs{ref_of(rotary[0]), ref_of(rotary[1]), ref_of(rotary[2])};
      return writer_.rotary(refs[0], refs[1], refs[2]);
    }
    const auto& [opcode, swapped] = kVectorOps.at(node->op);
    Layer layer{.opcode = opcode};
    std::vector<graph::Value> operands = node->operands;
    if (swapped && number_of(operands[0])) {
      std::swap(operands[0], operands[1]);
      layer.opcode = *swapped;
    }
    if (operands.size() == 2 && number_of(operands[1])) {
      layer.beta = *number_of(operands[1]);
      operands.pop_back();
    }
    const bool clamps = opcode == Opcode::kRelu || opcode == Opcode::kMax || opcode == Opcode::kMin;
    if (clamps && operands.size() == 1 && join_clamp(node, operands[0], opcode, layer.beta)) {
      return refs_[operands[0]->id];
    }
    for (const graph::Value input : operands) layer.inputs.push_back(ref_of(input));
    return writer_.elementwise(std::move(layer));
  }

  void add_output(const graph::Output& output) {
    Ref ref = ref_of(output.value);
    const IrTensor& tensor = ir_.tensors[ref.tensor];
    if (tensor.kind != IrTensor::Kind::kIntermediate || !ref.view.is_dense() ||
        ref.view.numel() != tensor.numel()) {
      writer_.begin_node(output.name, ref.statistic, tensor.integral);
      ref = writer_.dense_copy(ref);
    }
    ir_.tensors[ref.tensor].is_output = true;
    ir_.outputs.push_back({output.name, output.value.dtype(), shape_of(output.value), ref.tensor});
  }

  const graph::Graph& graph_;
  int64_t cache_tokens_;
  const TraitsByName& traits_;
  Ir& ir_;
  LayerWriter writer_;
  ConstantImporter constants_;
  // By node id.
  std::vector<bool> is_constant_;
  std::vector<int> channel_axes_;
  std::vector<std::string> keys_;
  std::vector<int> uses_;
  std::vector<Ref> refs_;
  std::vector<bool> exclusive_;  // Its one user is all that sees its tensor.
};

}  // namespace

std::vector<graph::Value> host_nodes(const graph::Graph& graph) {
  const std::vector<bool> is_constant = constant_nodes(graph);
  std::vector<graph::Value> nodes;
  std::ranges::copy_if(graph.nodes(), std::back_inserter(nodes), [&](graph::Value node) {
    return !is_constant[node->id] && !has_commands(*node);
  });
  return nodes;
}

Ir IrBuilder::run(const graph::Graph& graph, std::string name) const {
  Ir ir{.name = std::move(name), .cache_tokens = cache_tokens_};
  GraphWalk(graph, cache_tokens_, traits_, ir).run();
  for (const Layer& layer : ir.layers) {
    if (layer.attention.cache_tokens > 0) ir.tokens = layer.inputs[0].view.shape[2];
  }
  return ir;
}

}  // namespace sluice::npu
