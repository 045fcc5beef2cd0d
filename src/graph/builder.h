#pragma once

#include <concepts>

#include "graph/graph.h"

// Adds nodes to the graph of their operands, working out the result's type. Axes may be negative,
// element-wise operands broadcast as in NumPy, and a null Value is an absent operand. Dtypes never
// promote. A request that changes nothing adds nothing. A bad one is an InputError.
namespace sluice::graph {

// `axis` in [0, rank).
int normalize_axis(int64_t axis, int rank);
// Sizes that are neither equal nor 1 don't broadcast, even if they are symbols.
Shape broadcast_shapes(const Shape& a, const Shape& b);

Value constant(Graph& graph, Tensor tensor);
Value full(Graph& graph, Type type, Scalar value);
Value full_like(Value like, Scalar value);
Value iota(Graph& graph, Shape shape, int axis);
// The value of a Full, or of a Constant with one element, seen through any views.
std::optional<Scalar> uniform_value(Value value);

// Any element-wise op but Cast and Bitcast, as in elementwise(Op::kExp, {x}).
Value elementwise(Op op, std::vector<Value> operands);
Value cast(Value x, DType dtype);
Value bitcast(Value x, DType dtype);
Value where(Value condition, Value then, Value otherwise);

// A Scalar takes the type of the other operand. Comparisons are functions, as == compares handles.
#define SLUICE_BINARY(function, op)                                           \
  inline Value function(Value a, Value b) { return elementwise(op, {a, b}); } \
  Value function(Value a, const std::convertible_to<Scalar> auto& b) {        \
    return function(a, full_like(a, b));                                      \
  }                                                                           \
  Value function(const std::convertible_to<Scalar> auto& a, Value b) {        \
    return function(full_like(b, a), b);                                      \
  }
SLUICE_BINARY(operator+, Op::kAdd)
SLUICE_BINARY(operator-, Op::kSub)
SLUICE_BINARY(operator*, Op::kMul)
SLUICE_BINARY(operator/, Op::kDiv)
SLUICE_BINARY(operator%, Op::kRem)
SLUICE_BINARY(operator&, Op::kAnd)
SLUICE_BINARY(operator|, Op::kOr)
SLUICE_BINARY(operator^, Op::kXor)
SLUICE_BINARY(maximum, Op::kMaximum)
SLUICE_BINARY(minimum, Op::kMinimum)
SLUICE_BINARY(eq, Op::kEq)
SLUICE_BINARY(ne, Op::kNe)
SLUICE_BINARY(lt, Op::kLt)
SLUICE_BINARY(le, Op::kLe)
#undef SLUICE_BINARY
inline Value operator-(Value x) { return elementwise(Op::kNeg, {x}); }
inline Value operator~(Value x) { return elementwise(Op::kNot, {x}); }

Value reshape(Value x, Shape shape);
Value unsqueeze(Value x, int axis);
Value squeeze(Value x, std::vector<int> axes);
// Adds leading axes if need be.
Value broadcast_to(Value x, Shape shape);
// A vector as a tensor of `shape` that varies along `axis` only.
Value broadcast_along(Value vector, Shape shape, int axis);
Value permute(Value x, std::vector<int> axes);
Value transpose(Value x, int a, int b);
// `length` elements from `start` on. Nothing is clamped, and `start` does not count from the end.
Value slice(Value x, int axis, Size start, Size length, int64_t step = 1);
Value flip(Value x, int axis);
// As many whole windows of `size` elements as fit.
Value unfold(Value x, int axis, Size size, int64_t step = 1, int64_t dilation = 1);

Value concat(std::vector<Value> parts, int axis);
Value pad(Value x, Shape before, const Shape& after, Scalar value = 0);

// Indices may have any integer type. They broadcast to `shape`, or to the shape of `updates`.
Value gather(Value x, std::vector<Value> indices, std::vector<int> follows, Shape shape);
Value scatter(Value x, Value updates, std::vector<Value> indices, Indexing indexing);
// As torch.gather and GatherElements, and as torch.scatter and ScatterElements.
Value gather_along(Value x, Value indices, int axis);
Value scatter_along(Value x, Value updates, Value indices, int axis,
                    std::optional<Reducer> combine = {});
Value take(Value x, Value indices, int axis);

// With no axes, nothing is reduced.
Value reduce(Reducer reducer, Value x, std::vector<int> axes, bool keep_axes = true);
Value mean(Value x, std::vector<int> axes, bool keep_axes = true);
Value scan(Reducer reducer, Value x, int axis);

Value softmax(Value x, int axis);
Value log_softmax(Value x, int axis);
// Weight and bias may be absent, and broadcast to the normalized axes.
Value layer_norm(Value x, Value weight, Value bias, int axis, double epsilon);
Value rms_norm(Value x, Value weight, int axis, double epsilon);
Value batch_norm(Value x, Value weight, Value bias, Value mean, Value variance, double epsilon);
// As numpy.matmul: vectors are allowed and batch axes broadcast. The bias is a vector.
Value matmul(Value a, Value b, Value bias = {});
Value conv(Value x, Value weight, Value bias, Window window);
Value conv_transpose(Value x, Value weight, Value bias, Window window);
Value max_pool(Value x, Window window);
Value avg_pool(Value x, Window window);
// The mask may have a lower rank.
Value attention(Value q, Value k, Value v, Value mask, Attending attending);
Value contraction(Value a, Value b, Value bias, DType dtype);
// A WeightedSum, SoftmaxSum or, with no values, LogSumExp. `visible` broadcasts.
Value attention_sum(Op op, Value visible, Value weights, Value values, DType dtype);
// x [B, G, S, D] with each of its heads repeated, to make `heads` of them.
Value repeat_heads(Value x, const Size& heads);
Value quantize(Value x, Value scale, Value zero_point, Quantizing quantizing);
// The zero point may be absent.
Value dequantize(Value q, Value scale, Value zero_point, Quantizing quantizing);

// One Result for each of `results`, which pairs a type with its strides.
std::vector<Value> call(Graph& graph, Callee callee, std::vector<Value> operands,
                        const std::vector<std::pair<Type, Shape>>& results);

}  // namespace sluice::graph
