// onnxruntime's fused activations, norms and products, taken apart again. The back ends fuse them
// in their own ways.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

constexpr double kBertEpsilon = 1e-12;

template <Op kGelu>
Value biased_gelu(Call& call) {
  return map(kGelu, plus(call[0], call.optional(1)));
}

Value convert_quick_gelu(Call& call) {
  return call.apply("Swish", {call[0]}, {{"alpha", std::vector{call.real("alpha", 1.702)}}});
}

Value inverse_rms(Value x, int axis, double epsilon) {
  return map(Op::kRsqrt, mean(x * x, axis_range(axis, x.rank())) + epsilon);
}

Value convert_simplified_layer_norm(Call& call) {
  if (call.wants(1)) {
    const int axis = call.axis(call[0].rank(), -1);
    call.set(1, inverse_rms(widen(call[0]), axis, call.real("epsilon", 1e-5)));
  }
  return call.apply("RMSNormalization", {call[0], call[1]});
}

// A norm of input + skip + bias. The simplified one is an RMS norm, and has no beta.
template <bool kSimplified>
Value skip_norm(Call& call) {
  const Value x = plus(call.ranked(0, 1), call.optional(kSimplified ? 3 : 4)) + call[1];
  const int last = x.rank() - 1;
  const double epsilon = call.real("epsilon", kBertEpsilon);
  if (call.wants(1) || call.wants(2)) {
    const Value average = mean(widen(x), {last});
    const Value centre = kSimplified ? full_like(average, 0) : average;
    call.set(1, centre);
    call.set(2, inverse_rms(widen(x) - centre, last, epsilon));
  }
  call.set(3, x);
  return kSimplified ? rms_norm(x, call[2], last, epsilon)
                     : layer_norm(x, call[2], call.optional(3), last, epsilon);
}

Value convert_embed_layer_norm(Call& call) {
  const Value ids = call.ranked(0, 2, 2);
  const Value positions =
      call.optional(8) ? take(call[3], call[8], 0) : slice(call[3], 0, 0, ids.size(1));
  if (!call.optional(8) && call.known().less(call[3].size(0), ids.size(1)))
    fail("it has {} tokens, but embeddings for {} positions", ids.size(1), call[3].size(0));
  Value x = take(call[2], ids, 0) + positions;
  if (call.optional(1)) x = x + take(call[4], call[1], 0);

  call.set(1, call.optional(7) ? sum(cast(eq(call[7], 1), DType::kInt32), {1}, false)
                               : full(call.graph(), {DType::kInt32, {ids.size(0)}}, 0));
  call.set(2, x);
  return layer_norm(x, call[5], call[6], -1, call.real("epsilon", kBertEpsilon));
}

Value convert_fused_matmul(Call& call) {
  const auto operand = [&](int index, const char* batch_transposed, const char* transposed) {
    Value x = call[index];
    if (x.rank() > 2 && call.flag(batch_transposed)) x = move_axis(x, 0, -2);
    return x.rank() > 1 && call.flag(transposed) ? transpose(x, -2, -1) : x;
  };
  return scaled(matmul(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB")),
                call.real("alpha", 1));
}

// The op that the attribute "activation" names, applied to x.
Value activated(const Call& call, Value x, const AttributeMap& parameters) {
  const auto op = call.choice(
      "activation", {"", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu",
                     "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"});
  return op.empty() ? x : call.apply(op, {x}, parameters);
}

Value convert_fused_gemm(Call& call) {
  AttributeMap parameters;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (call.has("activation_" + name)) parameters[name] = call.reals("activation_" + name);
  }
  return activated(call, call.apply("Gemm", call.items()), parameters);
}

Value convert_fused_conv(Call& call) {
  const bool clips = call.has("activation") && call.text("activation") == "Clip";
  const std::vector<double> values = call.reals("activation_params");
  AttributeMap parameters;
  if (!values.empty()) parameters[clips ? "min" : "alpha"] = std::vector{values[0]};
  if (values.size() > 1) parameters[clips ? "max" : "beta"] = std::vector{values[1]};
  return activated(call, plus(call.apply("Conv", call.items()), call.optional(3)), parameters);
}

}  // namespace

OpFamily contrib_fused_ops() {
  return {"onnxruntime: fused layers",
          {
              {"com.microsoft.BiasGelu", biased_gelu<Op::kGelu>},
              {"com.microsoft.EmbedLayerNormalization", convert_embed_layer_norm},
              {"com.microsoft.FastGelu", biased_gelu<Op::kGeluTanh>},
              {"com.microsoft.FusedConv", convert_fused_conv},
              {"com.microsoft.FusedGemm", convert_fused_gemm},
              {"com.microsoft.FusedMatMul", convert_fused_matmul},
              {"com.microsoft.Gelu", biased_gelu<Op::kGelu>},
              {"com.microsoft.QuickGelu", convert_quick_gelu},
              {"com.microsoft.SkipLayerNormalization", skip_norm<false>},
              {"com.microsoft.SkipSimplifiedLayerNormalization", skip_norm<true>},
              {"com.microsoft.TransposeMatMul", convert_fused_matmul},
              {"SimplifiedLayerNormalization", convert_simplified_layer_norm},
          }};
}

}  // namespace sluice::onnx
