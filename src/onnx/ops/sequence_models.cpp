// The layers of language models that carry a state in place of a cache of keys.

#include "onnx/ops/heads.h"
#include "onnx/ops/loops.h"

namespace sluice::onnx {
namespace {

Value convert_causal_conv(Call& call) {
  const Value x = call.ranked(0, 3, 3), weight = call.ranked(1, 3, 3);
  const int64_t dilation = call.integer("dilation", 1);
  const Size history = (weight.size(2) - 1) * dilation;
  const Value past = call.optional(3)
                         ? call[3]
                         : full(call.graph(), {x.dtype(), with_size(x.shape(), 2, history)}, 0);
  if (past.shape() != with_size(x.shape(), 2, history))
    fail("its past {} doesn't fit {}", past.type(), x.type());
  const Value all = concat({past, x}, 2);
  call.set(1, slice(all, 2, x.size(2), history));
  if (x.size(2) == 0) return x;
  const Value y =
      conv(all, weight, call.optional(2), {.dilations = {dilation}, .groups = x.size(1).value()});
  return call.choice("activation", {"none", "silu", "swish"}) == "none" ? y : map(Op::kSilu, y);
}

Value convert_linear_attention(Call& call) {
  const auto rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const Size key_heads = call.integer("kv_num_heads");
  const Size heads = call.integer("v_num_heads", 0) ? call.integer("v_num_heads") : key_heads;
  const Size output_heads = max(heads, call.integer("q_num_heads"));
  // [tokens, batch, heads, size], in float32.
  const auto by_time = [&](int index, const Size& given, const Size& wanted) {
    const Value x = split_heads(cast(call.ranked(index, 3, 3), DType::kFloat32), given);
    return move_axis(repeated_heads(x, wanted), 2, 0);
  };
  const Value q = by_time(0, call.integer("q_num_heads"), output_heads);
  const Value k = by_time(1, key_heads, heads), v = by_time(2, heads, heads);
  const Value decay = rule.starts_with("gated") ? map(Op::kExp, by_time(4, heads, heads)) : Value();
  const Value beta = rule.ends_with("delta") ? by_time(5, call[5].size(-1), heads) : Value();
  const double given_scale = call.real("scale", 0);
  const double scale = given_scale != 0 ? given_scale : 1 / std::sqrt(q.size(3).value());

  const auto step = [&](const Turn& turn, const std::vector<Value>& before) {
    const auto column = [&](Value x) { return unsqueeze(turn.of(x), 3); };
    Value state = decay ? before[0] * column(decay) : before[0];
    Value update = turn.of(v);
    if (beta) update = turn.of(beta) * (update - sum(state * column(k), {2}, false));
    state = state + column(k) * unsqueeze(update, 2);
    Carried next{{state},
                 {sum(repeated_heads(state, output_heads) * column(q), {2}, false) * scale}};
    if (call.wants(2)) next.slices.push_back(state);
    return next;
  };
  const Type state{DType::kFloat32, {q.size(1), heads, k.size(3), v.size(3)}};
  const Value past = call.optional(3) ? cast(call[3], state.dtype) : full(call.graph(), state, 0);
  if (past.type() != state) fail("its past is {}, not {}", past.type(), state);
  const Carried last = repeat(call, q.size(0), {past}, step);

  const DType state_dtype = (call.optional(3) ? call[3] : call[0]).dtype();
  call.set(1, cast(last.state[0], state_dtype));
  if (call.wants(2)) call.set(2, cast(transpose(last.slices[1], 0, 1), state_dtype));
  return cast(join_heads(move_axis(last.slices[0], 0, 2)), call[0].dtype());
}

}  // namespace

OpFamily sequence_model_ops() {
  return {"State-space layers",
          {
              {"CausalConvWithState", convert_causal_conv},
              {"LinearAttention", convert_linear_attention, "Token by token, not in chunks."},
          }};
}

}  // namespace sluice::onnx
