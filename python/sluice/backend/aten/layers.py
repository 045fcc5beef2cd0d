"""Matmuls, convolutions, attention and norms, which the IR takes whole."""

import math

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    apply,
    at_least_1d,
    converts,
    fit,
    per_axis,
    require,
    where,
    widen,
    widened,
)
from sluice.backend.symbols import Size


@converts("mm.default bmm.default")
def matmul(cx: Context, a: Value, b: Value, bias: Value | None = None) -> Value:
    *batch, rows, columns = cx.shape
    inner = a.shape[-1]
    return ir.matmul(fit(a, [*batch, rows, inner]), fit(b, [*batch, inner, columns]), bias)


@converts("addmm.default baddbmm.default")
def add_matmul(
    cx: Context, addend: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    if alpha == 1 and beta == 1 and addend.shape == cx.shape[-1:]:
        return matmul(cx, a, b, addend)
    dtype = widened(cx.dtype)
    result = widen(matmul(cx, a, b)) * cx.tensor(alpha, dtype)
    return result if beta == 0 else result + cx.tensor(addend, dtype) * cx.tensor(beta, dtype)


@converts("convolution")
def convolution(
    cx: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    strides, before, dilations, extra = (
        per_axis(values, x.rank - 2) for values in (strides, padding, dilations, output_padding)
    )
    after = [a - b for a, b in zip(before, extra, strict=True)] if transposed else before
    window = ir.Window([], strides, dilations, before, after, groups)
    return ir.conv(x, weight, bias and ir.cast(bias, x.dtype), window, transposed)


@converts("scaled_dot_product_attention")
def attention(
    cx: Context,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """In training, tracing has picked one of PyTorch's kernels instead, with its derivative."""
    require(dropout_p == 0 and 0 not in k.shape)
    if scale is None:
        require(isinstance(q.shape[-1], int))
        scale = 1 / math.sqrt(q.shape[-1])
    q, k, v = (ir.reshape(x, [1] * (4 - x.rank) + x.shape) for x in (q, k, v))
    if attn_mask is not None and attn_mask.dtype == "bool":
        # Kernels take an additive mask. Made here, one serves all layers.
        attn_mask = where(attn_mask, cx.tensor(0, shape=attn_mask.shape), -math.inf)
    return ir.attention(q, k, v, attn_mask, scale, is_causal)


@converts("_softmax")
def softmax(cx: Context, x: Value, axis: int, half_to_float: bool) -> Value:
    return ir.softmax(ir.cast(at_least_1d(x), cx.dtype), axis)


@converts("_log_softmax")
def log_softmax(cx: Context, x: Value, axis: int, half_to_float: bool) -> Value:
    return ir.log_softmax(ir.cast(at_least_1d(x), cx.dtype), axis)


@converts("native_layer_norm")
def layer_norm(
    cx: Context,
    x: Value,
    shape: list[Size],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> list[Value]:
    first = x.rank - len(shape)
    if any(p is not None and p.dtype != x.dtype for p in (weight, bias)):
        x = widen(x)
    weight, bias = (
        cx.tensor(given or default, x.dtype, x.shape[first:])
        for given, default in ((weight, 1), (bias, 0))
    )
    if not (cx.uses_result(1) or cx.uses_result(2)):
        return [ir.layer_norm(x, weight, bias, first, epsilon), None, None]
    axes = list(range(first, x.rank))
    mean = ir.mean(widen(x), axes, True)
    centered = widen(x) - mean
    scale = apply("rsqrt", ir.mean(centered * centered, axes, True) + epsilon)
    return [centered * scale * widen(weight) + widen(bias), mean, scale]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    cx: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    weight, bias = weight or ir.full_like(mean, 1), bias or ir.full_like(mean, 0)
    saved = [mean, apply("rsqrt", widen(variance) + epsilon)]
    if cx.result_shape(1) == [0]:  # On the CPU.
        saved = [cx.tensor(0, shape=[0])] * 2
    return [ir.batch_norm(x, weight, bias, mean, variance, epsilon), *saved]
