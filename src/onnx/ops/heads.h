#pragma once

#include "onnx/ops/common.h"

// The pieces of every kind of attention. Tensors of heads are [batch, heads, tokens, size].
namespace sluice::onnx {

// From and to [batch, tokens, heads * size].
Value split_heads(Value x, const Size& heads);
Value join_heads(Value x);
// Each head as many times in a row as makes `heads`.
Value repeated_heads(Value x, const Size& heads);

// Turns the first `width` elements of each head in pairs. The tables are [batch, tokens, pairs].
Value rotated(Value x, Value cos, Value sin, const Size& width, bool interleaved);

// A mask as a term of the scores: a bool one gives `hidden` where it is false.
Value additive(Value mask, DType dtype, double hidden = -kInfinity);

// The steps of an attention that the graph's Attention can't do whole, in at least float32.
Value attention_scores(Value q, Value k, double scale);
Value soft_capped(Value scores, double cap);  // A cap of 0 is none.
Value weighted_values(Value weights, Value v);

}  // namespace sluice::onnx
