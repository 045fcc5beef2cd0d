#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

struct Moments {
  Moments(Value x, const std::vector<int>& axes)
      : mean(graph::mean(x, axes)), variance(graph::mean((x - mean) * (x - mean), axes)) {}

  Value mean, variance;
};

double epsilon_of(const Call& call) { return call.real("epsilon", 1e-5); }

// Whether the graph's norms can take it as a weight or a bias.
bool spans_normalized_axes(Value parameter, Value x, int axis) {
  return !parameter || (parameter.dtype() == x.dtype() && parameter.rank() <= x.rank() - axis);
}

Value convert_layer_norm(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), -1);
  if (call.wants(1) || call.wants(2)) {
    const DType stash = element_type(call.integer("stash_type", 1)).dtype;
    const Moments moments(cast(x, stash), axis_range(axis, x.rank()));
    call.set(1, moments.mean);
    call.set(2, map(Op::kRsqrt, moments.variance + epsilon_of(call)));
  }
  const Value bias = call.optional(2);
  if (spans_normalized_axes(call[1], x, axis) && spans_normalized_axes(bias, x, axis))
    return layer_norm(x, call[1], bias, axis, epsilon_of(call));
  const Value scaled = layer_norm(x, {}, {}, axis, epsilon_of(call)) * call[1];
  return bias ? scaled + bias : scaled;
}

Value convert_rms_norm(Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x.rank(), -1);
  if (spans_normalized_axes(call[1], x, axis)) return rms_norm(x, call[1], axis, epsilon_of(call));
  return cast(rms_norm(x, {}, axis, epsilon_of(call)), call[1].dtype()) * call[1];
}

Value convert_batch_norm(Call& call) {
  if (!call.flag("spatial", true)) fail<UnsupportedError>("spatial=0 is not supported");
  const Value x = call[0].rank() == 1 ? unsqueeze(call[0], 1) : call.ranked(0, 2);
  Value mean = call[3];
  Value variance = call[4];
  if (call.flag("training_mode")) {
    std::vector<int> axes = axis_range(0, x.rank());
    axes.erase(axes.begin() + 1);
    const Moments batch(widen(x), axes);
    const double momentum = call.real("momentum", 0.9);
    const auto blend = [&](Value running, Value fresh) {
      return running * momentum + cast(fresh, running.dtype()) * (1 - momentum);
    };
    mean = squeeze(batch.mean, axes);
    variance = squeeze(batch.variance, axes);
    call.set(1, blend(call[3], mean));
    call.set(2, blend(call[4], variance));
  }
  return reshape(batch_norm(x, call[1], call[2], mean, variance, epsilon_of(call)),
                 call[0].shape());
}

// `parameter_count` weights and biases cover the channels evenly.
Value group_norm(const Call& call, const Size& groups, const Size& parameter_count) {
  const Value x = call.ranked(0, 2);
  const Size per_sample = product(sub_shape(x.shape(), 1, x.rank()));
  const auto split = [&](Value tensor, const Size& parts) {
    return reshape(tensor, {x.size(0), parts, floor_div(per_sample, parts)});
  };
  const Value normal = layer_norm(split(x, groups), {}, {}, 2, epsilon_of(call));
  return reshape(split(normal, parameter_count) * per_channel(call[1], 3) + per_channel(call[2], 3),
                 x.shape());
}

Value convert_group_norm(Call& call) {
  return group_norm(call, call.integer("num_groups"), call[1].size(0));
}

Value convert_instance_norm(Call& call) {
  return group_norm(call, call[0].size(1), call[0].size(1));
}

Value convert_mean_variance_norm(Call& call) {
  const Value x = widen(call[0]);
  const Shape given = call.has("axes") ? to_shape(call.integers("axes")) : Shape{0, 2, 3};
  const Moments moments(x, normalize_axes(given, x.rank()));
  const Value deviation = map(Op::kSqrt, moments.variance) + call.real("epsilon", 1e-9);
  return cast((x - moments.mean) / deviation, call[0].dtype());
}

Value convert_lp_norm(Call& call) {
  const Value x = widen(call[0]);
  const int axis = call.axis(x.rank(), -1);
  const int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) fail("its p is {}, not 1 or 2", p);
  const Value norm = p == 1 ? sum(map(Op::kAbs, x), {axis}) : map(Op::kSqrt, sum(x * x, {axis}));
  return cast(where(eq(norm, 0), norm, x / norm), call[0].dtype());
}

Value convert_local_response_norm(Call& call) {
  const Value x = widen(call.ranked(0, 2));
  const Size size = call.integer("size");
  const Shape none(x.rank());
  const Value padded = pad(x * x, with_size(none, 1, floor_div(size - 1, 2)),
                           with_size(none, 1, floor_div(size, 2)));
  const Value energy = mean(unfold(padded, 1, size), {x.rank()}, false);
  const Value base = energy * call.real("alpha", 1e-4) + call.real("bias", 1);
  const Value divisor = elementwise(Op::kPow, {base, full_like(base, call.real("beta", 0.75))});
  return cast(x / divisor, call[0].dtype());
}

}  // namespace

OpFamily normalization_ops() {
  return {"Normalization",
          {
              {"BatchNormalization", convert_batch_norm, "Not spatial=0."},
              {"GroupNormalization", convert_group_norm},
              {"InstanceNormalization", convert_instance_norm},
              {"LayerNormalization", convert_layer_norm},
              {"LpNormalization", convert_lp_norm},
              {"LRN", convert_local_response_norm},
              {"MeanVarianceNormalization", convert_mean_variance_norm},
              {"RMSNormalization", convert_rms_norm},
          }};
}

}  // namespace sluice::onnx
