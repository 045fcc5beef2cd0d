#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

using AxisList = std::vector<int>;

// `kFold` reduces x over the axes, and keeps them.
template <Value (*kFold)(Value x, const AxisList& axes)>
Value reduction(Call& call) {
  const Value x = call[0];
  AxisList axes = normalize_axes(call.list("axes", 1), x.rank());
  if (axes.empty() && !call.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  std::ranges::sort(axes);
  const Value result = cast(kFold(x, axes), x.dtype());
  return call.flag("keepdims", true) ? result : squeeze(result, axes);
}

Value as_real(Value x) { return is_floating(x.dtype()) ? widen(x) : cast(x, DType::kFloat64); }

template <Reducer kReducer>
Value fold_plainly(Value x, const AxisList& axes) {
  return reduce(kReducer, x, axes);
}

Value fold_mean(Value x, const AxisList& axes) {
  return mean(is_floating(x.dtype()) ? x : as_real(x), axes);
}

Value fold_l1(Value x, const AxisList& axes) { return sum(map(Op::kAbs, x), axes); }

Value fold_squares(Value x, const AxisList& axes) { return sum(widen(x) * widen(x), axes); }

Value fold_l2(Value x, const AxisList& axes) {
  return map(Op::kSqrt, fold_squares(as_real(x), axes));
}

Value fold_log_sum(Value x, const AxisList& axes) { return map(Op::kLog, sum(as_real(x), axes)); }

Value fold_log_sum_exp(Value x, const AxisList& axes) {
  x = as_real(x);
  const Value top = reduce(Reducer::kMax, x, axes);
  const Value shift = where(eq(map(Op::kAbs, top), kInfinity), full_like(top, 0), top);
  return fold_log_sum(map(Op::kExp, x - shift), axes) + shift;
}

template <Reducer kReducer>
Value arg_reduction(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), 0);
  const bool keep = call.flag("keepdims", true);
  if (!call.flag("select_last_index")) return reduce(kReducer, x, {axis}, keep);
  return (x.size(axis) - 1) - reduce(kReducer, flip(x, axis), {axis}, keep);
}

// x, moved `steps` later along the axis.
Value delayed(Value x, int axis, int64_t steps, const Scalar& filler) {
  const Shape none(x.rank());
  return pad(x, with_size(none, axis, steps), with_size(none, axis, -steps), filler);
}

template <Reducer kReducer>
Value cumulative(Call& call) {
  const int axis = normalize_axis(call.size(1).value(), call[0].rank());
  const auto orient = [&](Value x) { return call.flag("reverse") ? flip(x, axis) : x; };
  Value x = orient(call[0]);
  if (call.flag("exclusive")) x = delayed(x, axis, 1, identity_of(kReducer, x.dtype()));
  return orient(scan(kReducer, x, axis));
}

Value log_add_exp(Value a, Value b) {
  const Value gap = where(eq(a, b), full_like(a, 0), map(Op::kAbs, a - b));
  return maximum(a, b) + map(Op::kLog1p, map(Op::kExp, -gap));
}

// A scan by doubling, since no one shift keeps every prefix in range.
Value convert_log_cum_sum_exp(Call& call) {
  Value x = widen(call[0]);
  const int axis = call.axis(x.rank(), 0);
  for (int64_t reach = 1; call.known().less(reach, x.size(axis)); reach *= 2)
    x = log_add_exp(x, delayed(x, axis, reach, -kInfinity));
  return cast(x, call[0].dtype());
}

Value hardmax(Value x, int axis) {
  return cast(eq(iota(x.graph(), x.shape(), axis), reduce(Reducer::kArgMax, x, {axis})), x.dtype());
}

// Before opset 13 these run over all the axes from `axis` on, as one.
template <Value (*kApply)(Value x, int axis)>
Value softmax_like(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), call.opset() < 13 ? 1 : -1);
  if (call.opset() >= 13 || axis == x.rank() - 1) return kApply(x, axis);
  return reshape(kApply(flatten(x, axis), 1), x.shape());
}

Value likelihood_loss(const Call& call, Value log_probabilities) {
  Value target = as_index(call[1]);
  const Value none = full(call.graph(), {log_probabilities.dtype(), target.shape()}, 0);
  const Value counts =
      call.has("ignore_index") ? ne(target, call.integer("ignore_index")) : eq(target, target);
  target = where(counts, target, full_like(target, 0));
  const Value class_weight = call.optional(2) ? take(call[2], target, 0) : full_like(none, 1);
  const Value picked = squeeze(gather_along(log_probabilities, unsqueeze(target, 1), 1), {1});
  const Value loss = where(counts, -picked * class_weight, none);

  const auto mode = call.choice("reduction", {"mean", "sum", "none"});
  if (mode == "none") return loss;
  const auto total = [](Value x) { return sum(x, axis_range(0, x.rank()), false); };
  return mode == "sum" ? total(loss) : total(loss) / total(where(counts, class_weight, none));
}

Value convert_cross_entropy(Call& call) {
  const Value log_probabilities = log_softmax(call[0], 1);
  call.set(1, log_probabilities);
  return likelihood_loss(call, log_probabilities);
}

}  // namespace

OpFamily reduction_ops() {
  return {
      "Reductions and losses",
      {
          {"ArgMax", arg_reduction<Reducer::kArgMax>},
          {"ArgMin", arg_reduction<Reducer::kArgMin>},
          {"CumProd", cumulative<Reducer::kProd>},
          {"CumSum", cumulative<Reducer::kSum>},
          {"Hardmax", softmax_like<hardmax>},
          {"LogCumSumExp", convert_log_cum_sum_exp},
          {"LogSoftmax", softmax_like<log_softmax>},
          {"NegativeLogLikelihoodLoss", [](Call& call) { return likelihood_loss(call, call[0]); }},
          {"ReduceL1", reduction<fold_l1>},
          {"ReduceL2", reduction<fold_l2>},
          {"ReduceLogSum", reduction<fold_log_sum>},
          {"ReduceLogSumExp", reduction<fold_log_sum_exp>},
          {"ReduceMax", reduction<fold_plainly<Reducer::kMax>>},
          {"ReduceMean", reduction<fold_mean>},
          {"ReduceMin", reduction<fold_plainly<Reducer::kMin>>},
          {"ReduceProd", reduction<fold_plainly<Reducer::kProd>>},
          {"ReduceSum", reduction<fold_plainly<Reducer::kSum>>},
          {"ReduceSumSquare", reduction<fold_squares>},
          {"Softmax", softmax_like<softmax>},
          {"SoftmaxCrossEntropyLoss", convert_cross_entropy},
      }};
}

}  // namespace sluice::onnx
