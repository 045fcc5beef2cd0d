"""Products, convolutions, attention and norms, which the IR takes whole."""

import math
from typing import Any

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
    widen,
    widened,
)
from sluice.backend.calls import argument
from sluice.backend.symbols import Size


@converts("mm.default bmm.default")
def product(cx: Context, a: Value, b: Value, bias: Value | None = None) -> Value:
    *batch, rows, columns = cx.shape
    inner = a.shape[-1]
    return ir.matmul(fit(a, [*batch, rows, inner]), fit(b, [*batch, inner, columns]), bias)


@converts("addmm.default baddbmm.default")
def add_product(
    cx: Context, addend: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    if alpha == 1 and beta == 1 and addend.shape == cx.shape[-1:]:
        return product(cx, a, b, addend)
    dtype = widened(cx.dtype)
    result = widen(product(cx, a, b)) * cx.tensor(alpha, dtype)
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


@converts("""_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention.default
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""")
def attention(cx: Context, q: Value, k: Value, v: Value, *_: Any, **__: Any) -> list[Value]:
    def given(name: str) -> Any:
        return argument(cx.node, name)

    # Training needs the kernel's other results too.
    require(
        not given("dropout_p") and not any(user.args[1] and user.users for user in cx.node.users)
    )
    causal, scale = bool(given("is_causal")), given("scale")
    if cx.node.target.__name__ == "_scaled_dot_product_flash_attention.default":
        require(not causal or q.shape[2] == k.shape[2])  # It aligns the diagonal otherwise.
    if scale is None:
        require(isinstance(q.shape[3], int))
        scale = 1 / math.sqrt(q.shape[3])
    mask = given("attn_mask") or given("attn_bias")
    return [ir.attention(q, k, v, mask and cx.region.operand(mask), scale, causal)]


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
