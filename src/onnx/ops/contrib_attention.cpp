// onnxruntime's attentions. Each becomes the graph's Attention, with its masks as one bias.

#include "onnx/ops/heads.h"

namespace sluice::onnx {
namespace {

double score_scale(const Call& call, Value q) {
  const double given = call.real("scale", 0);
  return given != 0 ? given : 1 / std::sqrt(q.size(3).value());
}

// A mask's length is a symbol of its own, though it must equal the count of past and new keys.
Value over_keys(const Call& call, Value mask, const Size& keys) {
  if (mask.size(-1) == 1) return mask;
  if (!call.known().equal(mask.size(-1), keys))
    fail("its mask {} does not fit {} keys", mask.type(), call.known().hint(keys));
  return slice(mask, -1, 0, keys);
}

// True for the keys that are not padding. A vector holds each row's end, then perhaps its start.
Value unpadded_keys(const Call& call, Value mask, const Size& batch, const Size& keys) {
  if (mask.rank() == 2 || mask.rank() == 3) {
    const Value kept = unsqueeze(lt(0, over_keys(call, mask, keys)), 1);
    return mask.rank() == 2 ? unsqueeze(kept, 1) : kept;
  }
  const bool has_starts = mask.rank() == 1 && !call.known().equal(mask.size(0), batch);
  if (mask.rank() != 1 || (has_starts && !call.known().equal(mask.size(0), batch * 2)))
    fail<UnsupportedError>("a mask of {} is not supported", mask.type());
  const Value key = iota(call.graph(), {keys}, 0);
  const auto bound = [&](const Size& first) {
    return reshape(as_index(slice(mask, 0, first, batch)), {batch, 1, 1, 1});
  };
  return has_starts ? lt(key, bound(0)) & le(bound(batch), key) : lt(key, bound(0));
}

// What Attention and MultiHeadAttention share. k and v start with `past` old tokens.
Value padded_attention(const Call& call, Value q, Value k, Value v, const Size& past, Value mask,
                       Value bias) {
  if (bias) bias = over_keys(call, bias, k.size(2));
  if (mask) {
    const Value kept = unpadded_keys(call, mask, q.size(0), k.size(2));
    bias = plus(additive(kept, q.dtype(), call.real("mask_filter_value", -10000)), bias);
  }
  bool causal = call.flag("unidirectional") && q.size(2) != 1;
  if (causal && (bias || past != 0)) {
    const Shape pairs = {q.size(2), k.size(2)};
    const Value earlier = le(iota(call.graph(), pairs, 1), iota(call.graph(), pairs, 0) + past);
    bias = plus(additive(earlier, q.dtype()), bias);
    causal = false;
  }
  return join_heads(attention(q, k, v, bias, {.scale = score_scale(call, q), .causal = causal}));
}

// `projected` holds queries, keys and values side by side. The past is keys and values stacked.
Value self_attention(Call& call, Value projected, Value mask, Value past, Value bias) {
  call.refuse_flags({"do_rotary", "past_present_share_buffer"});
  const Ints widths = call.integers("qkv_hidden_sizes", 3, projected.size(2).value() / 3);
  const auto part = [&](const Size& start, int64_t width) {
    return split_heads(slice(projected, 2, start, width), call.integer("num_heads"));
  };
  Value k = part(widths[0], widths[1]);
  Value v = part(Size(widths[0]) + widths[1], widths[2]);
  if (past) {
    k = concat({pick(past, 0, 0), k}, 2);
    v = concat({pick(past, 0, 1), v}, 2);
  }
  if (call.wants(1)) call.set(1, stack({k, v}, 0));
  return padded_attention(call, part(0, widths[0]), k, v, past ? past.size(3) : 0, mask, bias);
}

Value convert_self_attention(Call& call) {
  const Value projected = matmul(call.ranked(0, 3, 3), call.ranked(1, 2, 2), call.optional(2));
  return self_attention(call, projected, call.optional(3), call.optional(4), call.optional(5));
}

Value convert_quantized_attention(Call& call) {
  const Value unbiased = call.apply(
      "com.microsoft.MatMulIntegerToFloat",
      {call.ranked(0, 3, 3), call[1], call[3], call[4], call.optional(6), call.optional(7)});
  return self_attention(call, unbiased + call[2], call.optional(5), call.optional(8), {});
}

Value convert_multi_head_attention(Call& call) {
  call.refuse_beyond(8, 3);
  if (call[0].rank() != 3 || !call.optional(2))
    fail<UnsupportedError>("packed queries, keys and values are not supported");
  const Size width = call[0].size(2);
  // Keys and values that come as heads already have their bias.
  const auto heads = [&](int index) {
    Value x = call.ranked(index, 3, 4);
    if (x.rank() == 4) return x;
    if (call.optional(3)) x = x + slice(call[3], 0, width * index, x.size(2));
    return split_heads(x, call.integer("num_heads"));
  };
  const Value past = call.optional(6);
  const Value k = past ? concat({past, heads(1)}, 2) : heads(1);
  const Value v = past ? concat({call[7], heads(2)}, 2) : heads(2);
  call.set(1, k);
  call.set(2, v);
  return padded_attention(call, heads(0), k, v, past ? past.size(2) : 0, call.optional(4),
                          call.optional(5));
}

Value convert_positioned_rotary(Call& call) {
  call.refuse_flags({"is_packed_batching"});
  const Value input = call.ranked(0, 3, 4);
  const int64_t given_width = call.integer("rotary_embedding_dim", 0);
  Size heads = call.integer("num_heads", 0);
  if (heads == 0) heads = floor_div(input.size(-1), call[2].size(-1) * 2);
  const Value x = input.rank() == 4 ? input : split_heads(input, heads);

  Value positions = as_index(call.ranked(1, 0, 2));
  if (positions.rank() < 2)  // Only the first is given.
    positions = iota(call.graph(), {1, x.size(2)}, 1) + reshape(positions, {});
  const Value y = rotated(x, take(call[2], positions, 0), take(call[3], positions, 0),
                          given_width ? given_width : x.size(3), call.flag("interleaved"));
  return input.rank() == 3 ? join_heads(y) : y;
}

// Each row of the batch has its own count of past tokens, and its new ones follow them in a cache
// that may have room to spare.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(Call& call) : call_(call) {
    call.refuse_beyond(12, 3);
    call.refuse_flags({"sliding_window_cache"});
    const Value query = call.ranked(0, 3, 3);
    const Size& tokens = query.size(1);
    // A first prompt may be padded on the right, and is then longer than its length.
    lengths_ = reshape(as_index(call[5]), {query.size(0), 1, 1, 1}) + 1;
    past_ = maximum(lengths_ - tokens, 0);
    positions_ = past_ + iota(call.graph(), {1, 1, tokens, 1}, 2);
    capacity_ = call.size(6);
    if (call.optional(3) && !call.known().less(call[3].size(2), capacity_))
      capacity_ = call[3].size(2);
  }

  Value convert() {
    const Size heads = call_.integer("num_heads");
    const Size groups = call_.integer("kv_num_heads");
    Value q, k, v;
    if (call_.optional(1)) {
      q = split_heads(call_[0], heads);
      k = split_heads(call_[1], groups);
      v = split_heads(call_[2], groups);
    } else {
      const Value packed = split_heads(call_[0], heads + groups * 2);
      q = slice(packed, 1, 0, heads);
      k = slice(packed, 1, heads, groups);
      v = slice(packed, 1, heads + groups, groups);
    }
    k = cached(with_rotary(k), call_.optional(3));
    v = cached(v, call_.optional(4));
    call_.set(1, k);
    call_.set(2, v);
    return join_heads(attend(with_rotary(q), k, v));
  }

 private:
  Value with_rotary(Value x) const {
    if (!call_.flag("do_rotary")) return x;
    const Value at = call_.optional(9) ? call_[9] : squeeze(positions_, {1, 3});
    const Value cos = take(call_[7], at, 0);
    return rotated(x, cos, take(call_[8], at, 0), cos.size(-1) * 2,
                   call_.flag("rotary_interleaved"));
  }

  Value key_positions() const { return iota(call_.graph(), {capacity_}, 0); }

  Value cached(Value fresh, Value past) const {
    Value cache = full(call_.graph(), {fresh.dtype(), with_size(fresh.shape(), 2, capacity_)}, 0);
    if (past && past.size(2) != 0) {
      const Value grown = pad(past, Shape(4), {0, 0, capacity_ - past.size(2), 0});
      cache = where(lt(unsqueeze(key_positions(), 1), past_), grown, cache);
    }
    return scatter_along(cache, fresh, broadcast_to(positions_, fresh.shape()), 2);
  }

  Value score_bias(DType dtype) const {
    const Value key = key_positions();
    Value visible = lt(key, lengths_);
    if (call_.flag("causal", true)) visible = visible & le(key, positions_);
    if (const int64_t window = call_.integer("local_window_size", -1); window >= 0)
      visible = visible & lt(positions_ - key, window);
    if (!call_.optional(10)) return additive(visible, dtype);
    const Value given = call_.ranked(10, 4, 4);
    return additive(visible, dtype) + pad(given, Shape(4), {0, 0, 0, capacity_ - given.size(3)});
  }

  Value attend(Value q, Value k, Value v) const {
    const double scale = score_scale(call_, q);
    const double cap = call_.real("softcap", 0);
    const Value bias = score_bias(q.dtype());
    const bool has_sink = call_.optional(11) || call_.integer("smooth_softmax", 0) == 1;
    if (cap <= 0 && !has_sink) return attention(q, k, v, bias, {.scale = scale});

    // A sink is one more score in each softmax, whose value is zero.
    const Value scores = soft_capped(attention_scores(q, k, scale), cap) + widen(bias);
    const Value sink = call_.optional(11)
                           ? per_channel(widen(call_[11]), 4)
                           : full(call_.graph(), {scores.dtype(), {}}, has_sink ? 0 : -kInfinity);
    const Value top = maximum(maximum(reduce(Reducer::kMax, scores, {3}), sink),
                              std::numeric_limits<float>::lowest());
    const Value powers = map(Op::kExp, scores - top);
    const Value total = sum(powers, {3}) + map(Op::kExp, sink - top);
    return cast(weighted_values(powers / maximum(total, 1), v), q.dtype());
  }

  Call& call_;
  Value lengths_, past_;  // [batch, 1, 1, 1]: the tokens with and without the new ones.
  Value positions_;       // [batch, 1, tokens, 1]: of the new tokens.
  Size capacity_;
};

}  // namespace

OpFamily contrib_attention_ops() {
  constexpr auto kSelf = "Not do_rotary, a shared past buffer, or a mask of rank 4.";
  return {"onnxruntime: attention",
          {
              {"com.microsoft.Attention", convert_self_attention, kSelf},
              {"com.microsoft.GroupQueryAttention",
               [](Call& call) { return GroupQueryAttention(call).convert(); },
               "Not a quantized or sliding cache, norm weights, or scores as an output. Compiles "
               "for each total_sequence_length, unless that comes from a shape."},
              {"com.microsoft.MultiHeadAttention", convert_multi_head_attention,
               "Not packed inputs, a shared past buffer, or scores as an output."},
              {"com.microsoft.QAttention", convert_quantized_attention, kSelf},
              {"com.microsoft.RotaryEmbedding", convert_positioned_rotary, "Not packed batches."},
          }};
}

}  // namespace sluice::onnx
