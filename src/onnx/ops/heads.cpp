#include "onnx/ops/heads.h"

namespace sluice::onnx {

Value split_heads(Value x, const Size& heads) {
  return transpose(reshape(x, {x.size(0), x.size(1), heads, floor_div(x.size(2), heads)}), 1, 2);
}

Value join_heads(Value x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

Value repeated_heads(Value x, const Size& heads) {
  if (x.size(1) == heads) return x;
  const Value single = unsqueeze(x, 2);
  const Shape groups = with_size(single.shape(), 2, floor_div(heads, x.size(1)));
  return reshape(broadcast_to(single, groups), with_size(x.shape(), 1, heads));
}

Value rotated(Value x, Value cos, Value sin, const Size& width, bool interleaved) {
  const Size half = floor_div(width, 2);
  const int step = interleaved ? 2 : 1;
  const Value real = widen(slice(x, 3, 0, half, step));
  const Value imaginary = widen(slice(x, 3, interleaved ? 1 : half, half, step));
  for (Value* table : {&cos, &sin})
    *table = unsqueeze(cast(slice(*table, -1, 0, half), real.dtype()), 1);
  const Value turned =
      stack({real * cos - imaginary * sin, real * sin + imaginary * cos}, interleaved ? 4 : 3);
  return concat({cast(reshape(turned, with_size(x.shape(), 3, width)), x.dtype()),
                 slice(x, 3, width, x.size(3) - width)},
                3);
}

Value additive(Value mask, DType dtype, double hidden) {
  if (mask.dtype() != DType::kBool) return cast(mask, dtype);
  const Value zero = full(mask.graph(), {dtype, {}}, 0);
  return where(mask, zero, full_like(zero, hidden));
}

Value attention_scores(Value q, Value k, double scale) {
  return matmul(widen(q), transpose(repeated_heads(widen(k), q.size(1)), 2, 3)) * scale;
}

Value soft_capped(Value scores, double cap) {
  return cap > 0 ? map(Op::kTanh, scores / cap) * cap : scores;
}

Value weighted_values(Value weights, Value v) {
  return matmul(weights, repeated_heads(cast(v, weights.dtype()), weights.size(1)));
}

}  // namespace sluice::onnx
