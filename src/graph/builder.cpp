#include "graph/builder.h"

#include <algorithm>

#include "graph/shapes.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

// A node of the dtype of its first operand. Absent operands at the end are dropped.
Value emit(Op op, std::vector<Value> operands, Attributes attributes, Shape shape) {
  if (!operands.back()) operands.pop_back();
  const Value first = operands.front();
  return first.graph().add(op, std::move(operands), std::move(attributes),
                           {first.dtype(), std::move(shape)});
}

std::vector<int> sorted_axes(std::vector<int> axes, int rank) {
  for (int& axis : axes) axis = normalize_axis(axis, rank);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) fail("an axis is named twice");
  return axes;
}

Value with_rank(Value x, size_t rank) {
  if (x.shape().size() > rank) fail("{} has more than {} axes", x.type(), rank);
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return reshape(x, shape);
}

Value as_indices(Value indices) {
  if (!is_integer(indices.dtype())) fail("indices must be integers, not {}", indices.dtype());
  return cast(indices, DType::kInt64);
}

std::vector<int> follow_all_but(int axis, int rank) {
  std::vector<int> follows = axis_range(0, rank);
  follows[normalize_axis(axis, rank)] = Indexing::kIndexed;
  return follows;
}

Value norm_parameter(Value given, Value x, int axis, int otherwise) {
  const Shape shape(x.shape().begin() + axis, x.shape().end());
  if (!given) return full(x.graph(), {x.dtype(), shape}, otherwise);
  while (given.shape().size() > shape.size() && given.size(0) == 1) given = squeeze(given, {0});
  return broadcast_to(given, shape);
}

Value windowed(Op op, std::vector<Value> operands, const Size& channels, Window window) {
  const size_t spatial = window.kernel.size();
  for (Ints* list : {&window.strides, &window.dilations}) {
    if (list->empty()) list->assign(spatial, 1);
  }
  for (Ints* list : {&window.pad_before, &window.pad_after}) {
    if (list->empty()) list->assign(spatial, 0);
  }
  Shape shape = windowed_shape(op, operands[0].shape(), channels, window);
  return emit(op, std::move(operands), std::move(window), std::move(shape));
}

Window with_kernel_of(Value weight, Window window) {
  if (!window.kernel.empty()) return window;
  for (int axis = 2; axis < weight.rank(); ++axis)
    window.kernel.push_back(weight.size(axis).value());
  return window;
}

}  // namespace

int normalize_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Size& size = shape[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (b[i] != 1 && b[i] != size) {
      fail("shapes {} and {} don't broadcast", to_string(a), to_string(b));
    }
  }
  return shape;
}

Value constant(Graph& graph, Tensor tensor) {
  Type type{tensor.dtype(), to_shape(tensor.shape())};
  return graph.add(Op::kConstant, {}, Literal{std::move(tensor)}, std::move(type));
}

Value full(Graph& graph, Type type, Scalar value) {
  return graph.add(Op::kFull, {}, Fill{std::move(value)}, std::move(type));
}

Value full_like(Value like, Scalar value) {
  return full(like.graph(), like.type(), std::move(value));
}

Value iota(Graph& graph, Shape shape, int axis) {
  axis = normalize_axis(axis, static_cast<int>(shape.size()));
  return graph.add(Op::kIota, {}, Axis{axis}, {DType::kInt64, std::move(shape)});
}

std::optional<Scalar> uniform_value(Value value) {
  while (is_view(value->op)) value = value->operands[0];
  if (value->op == Op::kFull) return value->get<Fill>().value;
  if (value->op != Op::kConstant) return std::nullopt;
  const Tensor& tensor = value->get<Literal>().tensor;
  if (tensor.numel() != 1) return std::nullopt;
  if (is_floating(tensor.dtype())) return tensor.to_vector<double>()[0];
  return tensor.to_vector<int64_t>()[0];
}

Value elementwise(Op op, std::vector<Value> operands) {
  if (operands.empty() || std::ranges::count(operands, Value()) > 0) {
    fail("{}: an operand is missing", op);
  }
  Type type{info(op).form == Form::kCompare ? DType::kBool : operands.back().dtype(), {}};
  for (const Value operand : operands) type.shape = broadcast_shapes(type.shape, operand.shape());
  for (Value& operand : operands) operand = broadcast_to(operand, type.shape);
  Graph& graph = operands[0].graph();
  return graph.add(op, std::move(operands), None{}, std::move(type));
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.graph().add(Op::kCast, {x}, None{}, {dtype, x.shape()});
}

Value bitcast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.graph().add(Op::kBitcast, {x}, None{}, {dtype, x.shape()});
}

Value where(Value condition, Value then, Value otherwise) {
  return elementwise(Op::kWhere, {condition, then, otherwise});
}

Value reshape(Value x, Shape shape) {
  return shape == x.shape() ? x : emit(Op::kReshape, {x}, None{}, std::move(shape));
}

Value unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + normalize_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, std::vector<int> axes) {
  axes = sorted_axes(std::move(axes), x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!std::ranges::binary_search(axes, axis)) {
      shape.push_back(x.size(axis));
    } else if (x.size(axis).constant().value_or(1) != 1) {
      fail("squeeze: axis {} of {} is not of size 1", axis, x.type());
    }
  }
  return reshape(x, shape);
}

Value broadcast_to(Value x, Shape shape) {
  x = with_rank(x, shape.size());
  return shape == x.shape() ? x : emit(Op::kBroadcast, {x}, None{}, std::move(shape));
}

Value broadcast_along(Value vector, Shape shape, int axis) {
  axis = normalize_axis(axis, static_cast<int>(shape.size()));
  const Value aligned = reshape(vector, with_size(Shape(shape.size(), 1), axis, vector.size(0)));
  return broadcast_to(aligned, std::move(shape));
}

Value permute(Value x, std::vector<int> axes) {
  Shape shape;
  for (int& axis : axes) {
    axis = normalize_axis(axis, x.rank());
    shape.push_back(x.size(axis));
  }
  if (axes == axis_range(0, x.rank())) return x;
  return emit(Op::kPermute, {x}, Axes{std::move(axes)}, std::move(shape));
}

Value transpose(Value x, int a, int b) {
  std::vector<int> axes = axis_range(0, x.rank());
  std::swap(axes[normalize_axis(a, x.rank())], axes[normalize_axis(b, x.rank())]);
  return permute(x, axes);
}

Value slice(Value x, int axis, Size start, Size length, int64_t step) {
  axis = normalize_axis(axis, x.rank());
  if (length == 1) step = 1;
  if (start == 0 && length == x.size(axis) && step == 1) return x;
  Slicing slicing{with_size(Shape(x.rank(), 0), axis, std::move(start)), Ints(x.rank(), 1)};
  slicing.steps[axis] = step;
  return emit(Op::kSlice, {x}, std::move(slicing), with_size(x.shape(), axis, std::move(length)));
}

Value flip(Value x, int axis) { return slice(x, axis, x.size(axis) - 1, x.size(axis), -1); }

Value unfold(Value x, int axis, Size size, int64_t step, int64_t dilation) {
  axis = normalize_axis(axis, x.rank());
  const Size windows = floor_div(x.size(axis) - (size - 1) * dilation - 1, step) + 1;
  Shape shape = with_size(x.shape(), axis, windows);
  shape.push_back(std::move(size));
  return emit(Op::kUnfold, {x}, Unfolding{axis, step, dilation}, std::move(shape));
}

Value concat(std::vector<Value> parts, int axis) {
  if (parts.empty() || std::ranges::count(parts, Value()) > 0)
    fail("concat: an operand is missing");
  axis = normalize_axis(axis, parts[0].rank());
  if (parts.size() == 1) return parts[0];
  Size total = 0;
  for (const Value part : parts) total = total + part.size(axis);
  Shape shape = with_size(parts[0].shape(), axis, total);
  return emit(Op::kConcat, std::move(parts), Axis{axis}, std::move(shape));
}

Value pad(Value x, Shape before, const Shape& after, Scalar value) {
  Shape shape = x.shape();
  if (before.size() != shape.size() || after.size() != shape.size()) {
    fail("pad: {} and {} don't fit {}", to_string(before), to_string(after), x.type());
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = shape[axis] + before[axis] + after[axis];
  }
  if (shape == x.shape() && before == after) return x;
  return emit(Op::kPad, {x}, Padding{std::move(before), std::move(value)}, std::move(shape));
}

Value gather(Value x, std::vector<Value> indices, std::vector<int> follows, Shape shape) {
  for (Value& index : indices) index = broadcast_to(as_indices(index), shape);
  indices.insert(indices.begin(), x);
  return emit(Op::kGather, std::move(indices), Indexing{std::move(follows)}, std::move(shape));
}

Value scatter(Value x, Value updates, std::vector<Value> indices, Indexing indexing) {
  for (Value& index : indices) index = broadcast_to(as_indices(index), updates.shape());
  indices.insert(indices.begin(), {x, updates});
  return emit(Op::kScatter, std::move(indices), std::move(indexing), x.shape());
}

Value gather_along(Value x, Value indices, int axis) {
  return gather(x, {indices}, follow_all_but(axis, indices.rank()), indices.shape());
}

Value scatter_along(Value x, Value updates, Value indices, int axis,
                    std::optional<Reducer> combine) {
  for (int a = 0; a < indices.rank(); ++a) updates = slice(updates, a, 0, indices.size(a));
  return scatter(x, updates, {indices}, {follow_all_but(axis, indices.rank()), combine});
}

Value take(Value x, Value indices, int axis) {
  axis = normalize_axis(axis, x.rank());
  return emit(Op::kTake, {x, as_indices(indices)}, Axis{axis},
              taken_shape(x.shape(), indices.shape(), axis));
}

Value reduce(Reducer reducer, Value x, std::vector<int> axes, bool keep_axes) {
  const bool finds = reducer >= Reducer::kArgMax;
  if (axes.empty() && !finds) return x;
  axes = sorted_axes(std::move(axes), x.rank());
  const Value result =
      x.graph().add(Op::kReduce, {x}, Reducing{reducer, axes},
                    {finds ? DType::kInt64 : x.dtype(), reduced_shape(x.shape(), axes)});
  return keep_axes ? result : squeeze(result, axes);
}

Value mean(Value x, std::vector<int> axes, bool keep_axes) {
  if (axes.empty()) return x;
  axes = sorted_axes(std::move(axes), x.rank());
  const Value result = emit(Op::kMean, {x}, Axes{axes}, reduced_shape(x.shape(), axes));
  return keep_axes ? result : squeeze(result, axes);
}

Value scan(Reducer reducer, Value x, int axis) {
  return emit(Op::kScan, {x}, Reducing{reducer, {normalize_axis(axis, x.rank())}}, x.shape());
}

Value softmax(Value x, int axis) {
  return emit(Op::kSoftmax, {x}, Axis{normalize_axis(axis, x.rank())}, x.shape());
}

Value log_softmax(Value x, int axis) {
  return emit(Op::kLogSoftmax, {x}, Axis{normalize_axis(axis, x.rank())}, x.shape());
}

Value layer_norm(Value x, Value weight, Value bias, int axis, double epsilon) {
  axis = normalize_axis(axis, x.rank());
  return emit(Op::kLayerNorm,
              {x, norm_parameter(weight, x, axis, 1), norm_parameter(bias, x, axis, 0)},
              Normalizing{axis, epsilon}, x.shape());
}

Value rms_norm(Value x, Value weight, int axis, double epsilon) {
  axis = normalize_axis(axis, x.rank());
  return emit(Op::kRmsNorm, {x, norm_parameter(weight, x, axis, 1)}, Normalizing{axis, epsilon},
              x.shape());
}

Value batch_norm(Value x, Value weight, Value bias, Value mean, Value variance, double epsilon) {
  if (!weight) weight = full_like(mean, 1);
  if (!bias) bias = full_like(mean, 0);
  return emit(Op::kBatchNorm, {x, weight, bias, mean, variance}, Normalizing{1, epsilon},
              x.shape());
}

Value matmul(Value a, Value b, Value bias) {
  if (a.rank() == 0 || b.rank() == 0) fail("matmul: can't multiply {} by {}", a.type(), b.type());
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1), bias), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b, bias), {-2});
  if (b.rank() > 2) {
    const auto batch_of = [](Value x) { return Shape(x.shape().begin(), x.shape().end() - 2); };
    const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
    for (Value* x : {&a, &b}) {
      Shape shape = batch;
      shape.insert(shape.end(), {x->size(-2), x->size(-1)});
      *x = broadcast_to(*x, shape);
    }
  }
  return emit(Op::kMatMul, {a, b, bias}, None{}, with_size(a.shape(), a.rank() - 1, b.size(-1)));
}

Value conv(Value x, Value weight, Value bias, Window window) {
  return windowed(Op::kConv, {x, weight, bias}, weight.size(0),
                  with_kernel_of(weight, std::move(window)));
}

Value conv_transpose(Value x, Value weight, Value bias, Window window) {
  const Size channels = weight.size(1) * window.groups;
  return windowed(Op::kConvTranspose, {x, weight, bias}, channels,
                  with_kernel_of(weight, std::move(window)));
}

Value max_pool(Value x, Window window) {
  return windowed(Op::kMaxPool, {x}, x.size(1), std::move(window));
}

Value avg_pool(Value x, Window window) {
  return windowed(Op::kAvgPool, {x}, x.size(1), std::move(window));
}

Value attention(Value q, Value k, Value v, Value mask, Attending attending) {
  return emit(Op::kAttention, {q, k, v, mask ? with_rank(mask, 4) : mask}, attending,
              with_size(q.shape(), q.rank() - 1, v.size(-1)));
}

Value contraction(Value a, Value b, Value bias, DType dtype) {
  std::vector<Value> operands = {a, b};
  if (bias) operands.push_back(bias);
  const Shape shape = with_size(a.shape(), normalize_axis(-1, a.rank()), b.size(-2));
  return a.graph().add(Op::kContraction, std::move(operands), None{}, {dtype, shape});
}

Value attention_sum(Op op, Value visible, Value weights, Value values, DType dtype) {
  std::vector<Value> operands = {broadcast_to(visible, weights.shape()), weights};
  if (values) operands.push_back(values);
  const int last = normalize_axis(-1, weights.rank());
  const Shape shape = with_size(weights.shape(), last, values ? values.size(-1) : 1);
  return weights.graph().add(op, std::move(operands), None{}, {dtype, shape});
}

Value repeat_heads(Value x, const Size& heads) {
  if (x.size(1) == heads) return x;
  const Value single = unsqueeze(x, 2);
  return reshape(broadcast_to(single, with_size(single.shape(), 2, floor_div(heads, x.size(1)))),
                 with_size(x.shape(), 1, heads));
}

Value quantize(Value x, Value scale, Value zero_point, Quantizing quantizing) {
  quantizing.axis = scale.rank() > 0 ? normalize_axis(quantizing.axis, x.rank()) : 0;
  return x.graph().add(Op::kQuantize, {x, scale, zero_point}, quantizing,
                       {zero_point.dtype(), x.shape()});
}

Value dequantize(Value q, Value scale, Value zero_point, Quantizing quantizing) {
  quantizing.axis = scale.rank() > 0 ? normalize_axis(quantizing.axis, q.rank()) : 0;
  if (!zero_point) zero_point = full(q.graph(), {q.dtype(), scale.shape()}, 0);
  return q.graph().add(Op::kDequantize, {q, scale, zero_point}, quantizing,
                       {scale.dtype(), q.shape()});
}

std::vector<Value> call(Graph& graph, Callee callee, std::vector<Value> operands,
                        const std::vector<std::pair<Type, Shape>>& results) {
  const Value made = graph.add(Op::kCall, std::move(operands), std::move(callee), {});
  std::vector<Value> values;
  for (const auto& [type, strides] : results) {
    const int index = static_cast<int>(values.size());
    values.push_back(graph.add(Op::kResult, {made}, Placement{index, strides}, type));
  }
  return values;
}

}  // namespace sluice::graph
