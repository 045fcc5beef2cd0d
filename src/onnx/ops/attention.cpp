#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

// [batch, tokens, heads * size] becomes [batch, heads, tokens, size].
Value split_heads(const Call& call, int index, std::string_view heads_attribute) {
  const Value x = call.ranked(index, 3, 4);
  if (x.rank() == 4) return x;
  const Size heads = call.integer(heads_attribute);
  return transpose(reshape(x, {x.size(0), x.size(1), heads, floor_div(x.size(2), heads)}), 1, 2);
}

Value join_heads(Value x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

// Which keys each query may see by their positions alone; null if it may see all.
Value positional_mask(const Call& call, const Size& queries, const Size& keys) {
  const Value key = iota(call.graph(), {queries, keys}, 1);
  Value query = iota(call.graph(), {queries, keys}, 0);
  Value visible;
  const auto require = [&](Value condition) {
    visible = visible ? visible & condition : condition;
  };
  if (call.optional(4)) query = query + call[4].size(2);
  if (call.optional(6)) {
    const Value filled = reshape(call[6], {call[6].size(0), 1, 1, 1});
    query = query + (filled - queries);
    require(lt(key, filled));
  }
  if (call.flag("is_causal")) require(le(key, query));
  if (const int64_t reach = call.integer("left_window_size", -1); reach >= 0)
    require(le(query - key, reach));
  if (const int64_t reach = call.integer("right_window_size", -1); reach >= 0)
    require(le(key - query, reach));
  return visible;
}

Value additive(Value mask, DType dtype) {
  if (mask.dtype() != DType::kBool) return cast(mask, dtype);
  const Value zero = full(mask.graph(), {dtype, {}}, 0);
  return where(mask, zero, full_like(zero, -kInfinity));
}

// What is added to the scores, or null.
Value attention_bias(const Call& call, Value q, Value k) {
  const Value visible = positional_mask(call, q.size(2), k.size(2));
  if (!call.optional(3)) return visible ? additive(visible, q.dtype()) : Value();

  const Value given = additive(call.ranked(3, 1, 4), q.dtype());
  const Shape none(given.rank());
  const Value bias =
      pad(given, none, with_size(none, given.rank() - 1, k.size(2) - given.size(-1)), -kInfinity);
  return visible ? bias + additive(visible, q.dtype()) : bias;
}

// For what the graph's Attention can't do: capped scores, and scores as an output.
Value spelled_out_attention(Call& call, Value q, Value k, Value v, Value bias, double scale) {
  const Value key_head = iota(call.graph(), {q.size(1)}, 0) / floor_div(q.size(1), k.size(1));
  const auto for_each_head = [&](Value x) { return widen(take(x, key_head, 1)); };
  const Value scores = matmul(widen(q), transpose(for_each_head(k), 2, 3)) * scale;
  const double cap = call.real("softcap", 0);
  const Value capped = cap > 0 ? map(Op::kTanh, scores / cap) * cap : scores;
  const Value biased = bias ? capped + widen(bias) : capped;
  const Value sees_nothing = eq(reduce(Reducer::kMax, biased, {3}), -kInfinity);
  const Value weights = where(sees_nothing, full_like(biased, 0), softmax(biased, 3));

  const Value stages[] = {scores, capped, biased, weights};
  const int64_t shown = call.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown >= std::ssize(stages)) fail("its qk_matmul_output_mode is {}", shown);
  call.set(3, cast(stages[shown], q.dtype()));
  return cast(matmul(weights, cast(for_each_head(v), weights.dtype())), q.dtype());
}

Value convert_attention(Call& call) {
  const Value q = split_heads(call, 0, "q_num_heads");
  Value k = split_heads(call, 1, "kv_num_heads");
  Value v = split_heads(call, 2, "kv_num_heads");
  if (call.optional(4)) {
    k = concat({call[4], k}, 2);
    v = concat({call[5], v}, 2);
  }
  call.set(1, k);
  call.set(2, v);

  const double scale = call.real("scale", 1 / std::sqrt(q.size(3).value()));
  const Value bias = attention_bias(call, q, k);
  const bool is_plain = call.real("softcap", 0) <= 0 && !call.wants(3) && v.dtype() == q.dtype();
  const Value y = is_plain ? attention(q, k, v, bias, {.scale = scale})
                           : spelled_out_attention(call, q, k, v, bias, scale);
  return call[0].rank() == 3 ? join_heads(y) : y;
}

Value convert_rotary_embedding(Call& call) {
  const Value x = split_heads(call, 0, "num_heads");
  const int64_t given_width = call.integer("rotary_embedding_dim", 0);
  const Size width = given_width ? given_width : x.size(3);
  const Size half = floor_div(width, 2);
  const auto table = [&](int index) {
    return unsqueeze(widen(call.optional(3) ? take(call[index], call[3], 0) : call[index]), 1);
  };

  const bool interleaved = call.flag("interleaved");
  const int step = interleaved ? 2 : 1;
  const Value real = widen(slice(x, 3, 0, half, step));
  const Value imaginary = widen(slice(x, 3, interleaved ? 1 : half, half, step));
  const Value cos = table(1);
  const Value sin = table(2);
  const Value turned =
      stack({real * cos - imaginary * sin, real * sin + imaginary * cos}, interleaved ? 4 : 3);
  const Value y = concat({cast(reshape(turned, with_size(x.shape(), 3, width)), x.dtype()),
                          slice(x, 3, width, x.size(3) - width)},
                         3);
  return call[0].rank() == 3 ? join_heads(y) : y;
}

}  // namespace

OpFamily attention_ops() {
  return {"Attention",
          {
              {"Attention", convert_attention, "The softmax is at least float32."},
              {"RotaryEmbedding", convert_rotary_embedding},
          }};
}

}  // namespace sluice::onnx
