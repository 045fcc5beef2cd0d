#include "onnx/ops/heads.h"

namespace sluice::onnx {
namespace {

Value input_heads(const Call& call, int index, std::string_view heads_attribute) {
  const Value x = call.ranked(index, 3, 4);
  return x.rank() == 4 ? x : split_heads(x, call.integer(heads_attribute));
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
  const Value scores = attention_scores(q, k, scale);
  const Value capped = soft_capped(scores, call.real("softcap", 0));
  const Value biased = bias ? capped + widen(bias) : capped;
  const Value sees_nothing = eq(reduce(Reducer::kMax, biased, {3}), -kInfinity);
  const Value weights = where(sees_nothing, full_like(biased, 0), softmax(biased, 3));

  const Value stages[] = {scores, capped, biased, weights};
  const int64_t shown = call.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown >= std::ssize(stages)) fail("its qk_matmul_output_mode is {}", shown);
  call.set(3, cast(stages[shown], q.dtype()));
  return cast(weighted_values(weights, v), q.dtype());
}

Value convert_attention(Call& call) {
  const Value q = input_heads(call, 0, "q_num_heads");
  Value k = input_heads(call, 1, "kv_num_heads");
  Value v = input_heads(call, 2, "kv_num_heads");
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

Value convert_flex_attention(Call& call) {
  const Value q = call.ranked(0, 4, 4), k = call.ranked(1, 4, 4), v = call.ranked(2, 4, 4);
  const double scale = call.has("scale") ? call.real("scale") : 1 / std::sqrt(q.size(3).value());
  if (!call.has("score_mod") && !call.has("prob_mod"))
    return attention(q, k, v, {}, {.scale = scale});
  const auto modified = [&](std::string_view name, Value x) {
    if (!call.has(name)) return x;
    const std::vector<Item> results = call.run(name, {x});
    if (results.size() != 1 || !results[0].tensor) fail("its {} must give one tensor", name);
    return results[0].tensor;
  };
  Value scores = attention_scores(q, k, scale);
  if (call.has("softmax_precision"))
    scores = cast(scores, element_type(call.integer("softmax_precision")).dtype);
  const Value weights = modified("prob_mod", softmax(modified("score_mod", scores), 3));
  return cast(weighted_values(weights, v), v.dtype());
}

Value convert_rotary_embedding(Call& call) {
  const Value x = input_heads(call, 0, "num_heads");
  const int64_t given_width = call.integer("rotary_embedding_dim", 0);
  const Size width = given_width ? given_width : x.size(3);
  const auto table = [&](int index) {
    return call.optional(3) ? take(call[index], call[3], 0) : call[index];
  };
  const Value y = rotated(x, table(1), table(2), width, call.flag("interleaved"));
  return call[0].rank() == 3 ? join_heads(y) : y;
}

}  // namespace

OpFamily attention_ops() {
  return {"Attention",
          {
              {"Attention", convert_attention, "The softmax is at least float32."},
              {"ai.onnx.preview.FlexAttention", convert_flex_attention},
              {"RotaryEmbedding", convert_rotary_embedding},
          }};
}

}  // namespace sluice::onnx
