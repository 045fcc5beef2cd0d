#include "stablehlo/writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "graph/interpreter.h"
#include "graph/shapes.h"
#include "stablehlo/lowering.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::stablehlo {
namespace {

using graph::Ints, graph::Node, graph::Op, graph::Reducer;

constexpr size_t kMostConstantBytes = size_t{512} << 20, kSmallConstantBytes = 4096;

// Those with no attributes.
const std::map<Op, std::string_view> kPlainOps{
    {Op::kCast, "convert"},     {Op::kBitcast, "bitcast_convert"},
    {Op::kReshape, "reshape"},  {Op::kWhere, "select"},
    {Op::kNeg, "negate"},       {Op::kAbs, "abs"},
    {Op::kNot, "not"},          {Op::kFloor, "floor"},
    {Op::kCeil, "ceil"},        {Op::kRound, "round_nearest_even"},
    {Op::kSqrt, "sqrt"},        {Op::kRsqrt, "rsqrt"},
    {Op::kExp, "exponential"},  {Op::kExpm1, "exponential_minus_one"},
    {Op::kLog, "log"},          {Op::kLog1p, "log_plus_one"},
    {Op::kSin, "sine"},         {Op::kCos, "cosine"},
    {Op::kTan, "tan"},          {Op::kTanh, "tanh"},
    {Op::kSigmoid, "logistic"}, {Op::kAtan2, "atan2"},
    {Op::kAdd, "add"},          {Op::kSub, "subtract"},
    {Op::kMul, "multiply"},     {Op::kDiv, "divide"},
    {Op::kRem, "remainder"},    {Op::kPow, "power"},
    {Op::kMaximum, "maximum"},  {Op::kMinimum, "minimum"},
    {Op::kAnd, "and"},          {Op::kOr, "or"},
    {Op::kXor, "xor"},          {Op::kShiftLeft, "shift_left"},
};

// CHLO has these under the same names.
constexpr Op kChloOps[] = {Op::kAsin,  Op::kAcos,  Op::kAtan, Op::kSinh, Op::kCosh,  Op::kAsinh,
                           Op::kAcosh, Op::kAtanh, Op::kErf,  Op::kErfc, Op::kLgamma};

// A value of the module.
struct Ssa {
  std::string name;
  DType dtype;
  Ints shape;

  std::string type() const {
    constexpr std::string_view kElements[] = {"i1",   "i8",   "i16", "i32",  "i64", "ui8", "ui16",
                                              "ui32", "ui64", "f16", "bf16", "f32", "f64"};
    return fmt::format("tensor<{}{}{}>", fmt::join(shape, "x"), shape.empty() ? "" : "x",
                       kElements[int(dtype)]);
  }
};

std::string literal_string(std::string_view text) {
  std::string result = "\"";
  for (const unsigned char c : text) {
    const bool is_plain = c >= ' ' && c < 127 && c != '"' && c != '\\';
    result += is_plain ? std::string(1, char(c)) : fmt::format("\\{:02X}", c);
  }
  return result + '"';
}

std::string array_of(const auto& numbers) {
  return fmt::format("array<i64{}{}>", numbers.empty() ? "" : ": ", fmt::join(numbers, ", "));
}

std::string padding_of(const Ints& before, const Ints& after) {
  std::vector<std::string> pairs(before.size());
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = fmt::format("[{}, {}]", before[i], after[i]);
  return fmt::format("padding = dense<[{}]> : tensor<{}x2xi64>", fmt::join(pairs, ", "),
                     pairs.size());
}

std::string dense_elements(const Tensor& tensor) {
  if (tensor.numel() == 0) return "dense<>";
  if (tensor.numel() == 1 && tensor.dtype() == DType::kFloat32) {
    const float value = tensor.to_vector<float>()[0];
    if (std::isfinite(value)) return fmt::format("dense<{:.8e}>", value);
  }
  std::string text = "dense<\"0x";
  text.reserve(2 * tensor.nbytes() + 16);
  for (const std::byte byte : tensor.bytes()) {
    text += "0123456789ABCDEF"[int(byte) >> 4];
    text += "0123456789ABCDEF"[int(byte) & 15];
  }
  return text += "\">";
}

// The body of a reduction or a scatter. With no reducer, the second value replaces the first.
std::string region_of(std::optional<Reducer> reducer, DType dtype) {
  constexpr std::string_view kSteps[] = {"add", "multiply", "maximum", "minimum"};
  const std::string type = Ssa{"", dtype, {}}.type();
  const std::string step =
      reducer ? fmt::format("%c = stablehlo.{} %a, %b : {} ", kSteps[int(*reducer)], type) : "";
  return fmt::format(" ({{ ^bb0(%a: {0}, %b: {0}): {1}stablehlo.return %{2} : {0} }})", type, step,
                     reducer ? 'c' : 'b');
}

Ints after_two(int64_t first, Ints rest) {
  rest.insert(rest.begin(), 2, first);
  return rest;
}

// Writes ops in MLIR's generic form, which is the same for all of them.
class ModuleWriter {
 public:
  explicit ModuleWriter(const graph::Graph& graph) : graph_(graph) {
    size_t bytes = 0;
    for (const graph::Value node : graph.nodes())
      if (node->op == Op::kConstant) bytes += node->get<graph::Literal>().tensor.nbytes();
    elides_ = bytes > kMostConstantBytes;
    if (elides_) log::warn("the StableHLO leaves out its weights, which take {} MiB", bytes >> 20);
  }

  std::string run() && {
    std::vector<std::string> arguments, results, names, types;
    for (const graph::Value input : graph_.inputs()) {
      const Ssa argument = input_value(*input);
      arguments.push_back(fmt::format("{}: {} loc({})", argument.name, argument.type(),
                                      literal_string(input->name)));
    }
    for (const graph::Output& output : graph_.outputs()) {
      types.push_back(Ssa{"", output.value.dtype(), evaluate(output.value.shape())}.type());
      results.push_back(
          fmt::format("{} {{jax.result_info = {}}}", types.back(), literal_string(output.name)));
    }
    text_ = fmt::format("module {{\n  func.func public @main({}) -> ({}) {{\n",
                        fmt::join(arguments, ", "), fmt::join(results, ", "));
    for (const graph::Value node : graph_.nodes()) {
      node_ = &*node;
      values_.push_back(write_node(*node));
    }
    for (const graph::Output& output : graph_.outputs())
      names.push_back(values_[output.value->id].name);
    text_ += fmt::format("    return {}{}{}\n  }}\n}}\n", fmt::join(names, ", "),
                         names.empty() ? "" : " : ", fmt::join(types, ", "));
    return std::move(text_);
  }

 private:
  static Ssa input_value(const Node& node) {
    return {fmt::format("%arg{}", node.get<graph::Placement>().index), node.type.dtype,
            evaluate(node.type.shape)};
  }

  Ssa emit(std::string_view op, const std::vector<Ssa>& operands, DType dtype, Ints shape,
           std::string_view attributes = {}, std::string_view region = {}) {
    Ssa result{fmt::format("%{}", count_++), dtype, std::move(shape)};
    std::vector<std::string> names, types;
    for (const Ssa& operand : operands) {
      names.push_back(operand.name);
      types.push_back(operand.type());
    }
    text_ += fmt::format("    {} = \"{}{}\"({}){}", result.name,
                         op.starts_with("chlo.") ? "" : "stablehlo.", op, fmt::join(names, ", "),
                         region);
    if (!attributes.empty()) text_.append(" {").append(attributes).append("}");
    text_ += fmt::format(" : ({}) -> {}", fmt::join(types, ", "), result.type());
    text_ += node_->name.empty() ? "\n" : fmt::format(" loc({})\n", literal_string(node_->name));
    return result;
  }

  // A tensor of one element fills the shape. Releases of MLIR pack booleans differently.
  Ssa constant(const Tensor& tensor, const Ints& shape) {
    if (tensor.dtype() == DType::kBool)
      return emit("convert", {constant(tensor.cast(DType::kInt8), shape)}, DType::kBool, shape);
    const bool is_elided = elides_ && tensor.nbytes() > kSmallConstantBytes;
    return emit("constant", {}, tensor.dtype(), shape,
                "value = " + (is_elided ? "dense_resource<__elided__>" : dense_elements(tensor)) +
                    " : " + Ssa{"", tensor.dtype(), shape}.type());
  }

  Ssa filled(const graph::Scalar& value, DType dtype, const Ints& shape = {}) {
    const Node scalar{.op = Op::kFull, .attributes = graph::Fill{value}, .type = {dtype, {}}};
    return constant(graph::evaluate(scalar, {}), shape);
  }

  Ssa broadcast(const Ssa& x, const std::vector<int>& axes, const Ints& shape) {
    return emit("broadcast_in_dim", {x}, x.dtype, shape,
                "broadcast_dimensions = " + array_of(axes));
  }

  Ssa with_bias(const Ssa& y, const std::vector<Ssa>& in, int axis) {
    if (in.size() < 3) return y;
    return emit("add", {y, broadcast(in[2], {axis}, y.shape)}, y.dtype, y.shape);
  }

  Ssa pad(const Ssa& x, const Ints& before, const graph::Scalar& value, const Ints& shape) {
    Ints after = shape;
    for (size_t i = 0; i < shape.size(); ++i) after[i] -= before[i] + x.shape[i];
    return emit("pad", {x, filled(value, x.dtype)}, x.dtype, shape,
                fmt::format("edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}",
                            array_of(before), array_of(after), array_of(Ints(shape.size()))));
  }

  Ssa slice(Ssa x, const graph::Slicing& slicing, const Ints& shape) {
    Ints starts = evaluate(slicing.starts), steps = slicing.steps, limits, reversed;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (steps[axis] < 0) {
        reversed.push_back(axis);
        starts[axis] = x.shape[axis] - 1 - starts[axis];
      }
      if (shape[axis] == 0) starts[axis] = 0;
      steps[axis] = std::max<int64_t>(1, std::abs(steps[axis]));
      limits.push_back(shape[axis] ? starts[axis] + (shape[axis] - 1) * steps[axis] + 1 : 0);
    }
    if (!reversed.empty())
      x = emit("reverse", {x}, x.dtype, x.shape, "dimensions = " + array_of(reversed));
    return emit("slice", {x}, x.dtype, shape,
                fmt::format("start_indices = {}, limit_indices = {}, strides = {}",
                            array_of(starts), array_of(limits), array_of(steps)));
  }

  Ssa reduce(const Ssa& x, const graph::Reducing& reducing, const Ints& shape) {
    Ints kept;
    for (int axis = 0; axis < std::ssize(shape); ++axis)
      if (!std::ranges::count(reducing.axes, axis)) kept.push_back(shape[axis]);
    const Ssa start = filled(identity_of(reducing.reducer, x.dtype), x.dtype);
    const Ssa y =
        emit("reduce", {x, start}, x.dtype, kept, "dimensions = " + array_of(reducing.axes),
             region_of(reducing.reducer, x.dtype));
    return emit("reshape", {y}, x.dtype, shape);
  }

  // The window's lists cover every axis. It is padded at its end as far as `shape` takes.
  Ssa slide(Reducer reducer, const Ssa& x, const graph::Window& w, const Ints& shape) {
    Ints after(shape.size());
    for (size_t i = 0; i < shape.size(); ++i) {
      const int64_t reach = (shape[i] - 1) * w.strides[i] + window_span(w, i).value();
      after[i] = std::max<int64_t>(0, reach - w.pad_before[i] - x.shape[i]);
    }
    Ints all = shape;  // Sizes that the padding would allow beyond the result's.
    for (size_t i = 0; i < shape.size(); ++i)
      all[i] =
          (w.pad_before[i] + x.shape[i] + after[i] - window_span(w, i).value()) / w.strides[i] + 1;
    const Ssa y =
        emit("reduce_window", {x, filled(identity_of(reducer, x.dtype), x.dtype)}, x.dtype, all,
             fmt::format("window_dimensions = {}, window_strides = {}, window_dilations = {}, {}",
                         array_of(w.kernel), array_of(w.strides), array_of(w.dilations),
                         padding_of(w.pad_before, after)),
             region_of(reducer, x.dtype));
    const graph::Slicing first{graph::Shape(shape.size(), 0), Ints(shape.size(), 1)};
    return all == shape ? y : slice(y, first, shape);
  }

  Ssa scan(const Ssa& x, const graph::Reducing& reducing) {
    const Ints ones(x.shape.size(), 1);
    graph::Window window{ones, ones, ones, Ints(ones.size())};
    const int axis = reducing.axes[0];
    window.kernel[axis] = x.shape[axis];
    window.pad_before[axis] = x.shape[axis] - 1;
    return slide(reducing.reducer, x, window, x.shape);
  }

  Ssa pool(const Node& node, const Ssa& x, const Ints& shape) {
    const auto& given = node.get<graph::Window>();
    graph::Window window{after_two(1, given.kernel), after_two(1, given.strides),
                         after_two(1, given.dilations), after_two(0, given.pad_before)};
    if (node.op == Op::kMaxPool) return slide(Reducer::kMax, x, window, shape);
    const Ssa sums = slide(Reducer::kSum, x, window, shape);
    Ints counted = x.shape, counts = shape;
    counted[0] = counted[1] = counts[0] = counts[1] = 1;
    for (size_t i = 0; given.count_padding && i < given.kernel.size(); ++i)
      counted[i + 2] += std::exchange(window.pad_before[i + 2], 0) + given.pad_after[i];
    const Ssa divisor = slide(Reducer::kSum, filled(1, x.dtype, counted), window, counts);
    return emit("divide",
                {sums, broadcast(divisor, graph::axis_range(0, int(shape.size())), shape)}, x.dtype,
                shape);
  }

  Ssa matmul(const std::vector<Ssa>& in, const Ints& shape) {
    const int left = int(in[0].shape.size()), right = int(in[1].shape.size());
    const std::string batching =
        fmt::format("lhs_batching_dimensions = {0}, rhs_batching_dimensions = {0}, ",
                    graph::axis_range(0, right - 2));
    const std::string numbers = fmt::format(
        "dot_dimension_numbers = #stablehlo.dot<{}lhs_contracting_dimensions = [{}], "
        "rhs_contracting_dimensions = [{}]>",
        right > 2 ? batching : "", left - 1, right - 2);
    return with_bias(emit("dot_general", {in[0], in[1]}, in[0].dtype, shape, numbers), in,
                     left - 1);
  }

  Ssa conv(const std::vector<Ssa>& in, const graph::Window& w, const Ints& shape) {
    const std::string attributes = fmt::format(
        "dimension_numbers = #stablehlo.conv<[b, f, {0}]x[o, i, {0}]->[b, f, {0}]>, "
        "window_strides = {1}, rhs_dilation = {2}, {3}, feature_group_count = {4} : i64, "
        "batch_group_count = 1 : i64",
        fmt::format("{}", fmt::join(graph::axis_range(0, int(w.kernel.size())), ", ")),
        array_of(w.strides), array_of(w.dilations), padding_of(w.pad_before, w.pad_after),
        w.groups);
    return with_bias(emit("convolution", {in[0], in[1]}, in[0].dtype, shape, attributes), in, 1);
  }

  Ssa take(const std::vector<Ssa>& in, int axis, const Ints& shape) {
    const int index_rank = int(in[1].shape.size());
    std::vector<int> others = graph::axis_range(0, int(shape.size()));
    others.erase(others.begin() + axis, others.begin() + axis + index_rank);
    Ints sizes = in[0].shape;
    sizes[axis] = 1;
    return emit("gather", in, in[0].dtype, shape,
                fmt::format("dimension_numbers = #stablehlo.gather<offset_dims = {0}, "
                            "collapsed_slice_dims = [{1}], start_index_map = [{1}], "
                            "index_vector_dim = {2}>, slice_sizes = {3}",
                            others, axis, index_rank, array_of(sizes)));
  }

  Ssa write_node(const Node& node) {
    std::vector<Ssa> in;
    in.reserve(node.operands.size());
    for (const graph::Value operand : node.operands) in.push_back(values_[operand->id]);
    const DType dtype = node.type.dtype;
    const Ints shape = evaluate(node.type.shape);
    const auto whole = [&](std::string_view op, const std::string& attributes = {}) {
      return emit(op, in, dtype, shape, attributes);
    };
    const auto comparison = [&](const char* direction) {
      return whole(
          "compare",
          fmt::format("comparison_direction = #stablehlo<comparison_direction {}>", direction));
    };
    const auto axis = [&] { return node.get<graph::Axis>().axis; };
    if (kPlainOps.contains(node.op)) return whole(kPlainOps.at(node.op));
    if (std::ranges::count(kChloOps, node.op)) return whole(fmt::format("chlo.{}", node.op));
    switch (node.op) {
      case Op::kInput: return input_value(node);
      case Op::kConstant: return constant(node.get<graph::Literal>().tensor, shape);
      case Op::kFull: return filled(node.get<graph::Fill>().value, dtype, shape);
      case Op::kIota: return whole("iota", fmt::format("iota_dimension = {} : i64", axis()));
      case Op::kShiftRight:
        return whole(is_unsigned(dtype) ? "shift_right_logical" : "shift_right_arithmetic");
      case Op::kEq: return comparison("EQ");
      case Op::kNe: return comparison("NE");
      case Op::kLt: return comparison("LT");
      case Op::kLe: return comparison("LE");
      case Op::kBroadcast: return broadcast(in[0], graph::axis_range(0, int(shape.size())), shape);
      case Op::kPermute:
        return whole("transpose", "permutation = " + array_of(node.get<graph::Axes>().axes));
      case Op::kSlice: return slice(in[0], node.get<graph::Slicing>(), shape);
      case Op::kConcat: return whole("concatenate", fmt::format("dimension = {} : i64", axis()));
      case Op::kPad: {
        const auto& [before, value] = node.get<graph::Padding>();
        return pad(in[0], evaluate(before), value, shape);
      }
      case Op::kTake: return take(in, axis(), shape);
      case Op::kScatter:
        return emit("scatter", {in[0], in[2], in[1]}, dtype, shape,
                    "scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], "
                    "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>",
                    region_of(node.get<graph::Indexing>().combine, dtype));
      case Op::kReduce: return reduce(in[0], node.get<graph::Reducing>(), shape);
      case Op::kScan: return scan(in[0], node.get<graph::Reducing>());
      case Op::kMatMul: return matmul(in, shape);
      case Op::kConv: return conv(in, node.get<graph::Window>(), shape);
      case Op::kMaxPool:
      case Op::kAvgPool: return pool(node, in[0], shape);
      default: fail<UnsupportedError>("StableHLO has no {}, which '{}' needs", node.op, node.name);
    }
  }

  const graph::Graph& graph_;
  bool elides_;
  const Node* node_ = nullptr;  // The one at hand.
  std::vector<Ssa> values_;     // By node id.
  int64_t count_ = 0;
  std::string text_;
};

}  // namespace

std::string write(const graph::Graph& graph) {
  const graph::Graph lowered = lower(graph);
  return ModuleWriter(lowered).run();
}

}  // namespace sluice::stablehlo
