"""Products, convolutions, attention, norms and pools, which the IR takes whole."""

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
    require,
    where,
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


def _per_axis(values: int | list[int], count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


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
        _per_axis(values, x.rank - 2) for values in (strides, padding, dilations, output_padding)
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


def _pool_window(
    cx: Context, kernel: Any, strides: Any, padding: Any, dilations: Any, **flags: bool
) -> ir.Window:
    count = 3 if "3d" in cx.node.target.__name__ else 2
    lists = (kernel, strides or kernel, dilations, padding, padding)
    return ir.Window(*(_per_axis(values, count) for values in lists), **flags)


def _batched(x: Value, window: ir.Window) -> Value:
    return x if x.rank == len(window.kernel) + 2 else ir.unsqueeze(x, 0)


@converts("avg_pool2d avg_pool3d")
def avg_pool(
    cx: Context,
    x: Value,
    kernel: Any,
    strides: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    require(divisor is None)
    window = _pool_window(
        cx, kernel, strides, padding, 1, ceil_mode=ceil_mode, count_padding=count_padding
    )
    return ir.avg_pool(_batched(x, window), window)


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(
    cx: Context,
    x: Value,
    kernel: Any,
    strides: Any = (),
    padding: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    window = _pool_window(cx, kernel, strides, padding, dilations, ceil_mode=ceil_mode)
    x = _batched(x, window)
    largest = ir.max_pool(x, window)
    return [largest, _positions_of(cx, largest, x, window) if cx.uses_result(1) else None]


def _positions_of(cx: Context, largest: Value, x: Value, window: ir.Window) -> Value:
    """Where in its image each window first has its largest value."""
    image = x.shape[2:]
    nowhere = math.prod(image)
    positions = fit(ir.reshape(cx.graph.iota([nowhere], 0), image), x.shape)

    def windows(of: Value, fill: Operand) -> Value:
        reach = [
            (count - 1) * stride + (size - 1) * dilation + 1
            for count, stride, size, dilation in zip(
                largest.shape[2:], window.strides, window.kernel, window.dilations, strict=True
            )
        ]
        after = [r - n - b for r, n, b in zip(reach, image, window.pad_before, strict=True)]
        of = ir.pad(of, [0, 0, *window.pad_before], [0, 0, *after], fill)
        for i, size in enumerate(window.kernel):
            of = ir.unfold(of, i + 2, size, window.strides[i], window.dilations[i])
        return of

    values = windows(x, 0)
    found = values.eq(ir.reshape(largest, largest.shape + [1] * len(image))) | values.ne(values)
    candidates = where(found, windows(positions, nowhere), nowhere)
    return ir.reduce("min", candidates, list(range(x.rank, values.rank)), False)


@converts("max_pool2d_with_indices_backward")
def max_pool_backward(
    cx: Context,
    grad: Value,
    x: Value,
    kernel: Any,
    strides: Any,
    padding: Any,
    dilations: Any,
    ceil_mode: bool,
    positions: Value,
) -> Value:
    """Each element gathers from the few windows that cover it, so no atomics are needed."""
    window = _pool_window(cx, kernel, strides, padding, dilations)
    covering = [
        (size - 1) * dilation // stride + 1
        for size, dilation, stride in zip(
            window.kernel, window.dilations, window.strides, strict=True
        )
    ]
    require(math.prod(covering) <= 25)

    def candidates(i: int) -> list[tuple[Value, Value]]:
        last = (cx.graph.iota([x.shape[i - 2]], 0) + window.pad_before[i]) / window.strides[i]
        windows = [last - back for back in range(covering[i])]
        clamped = [w.maximum(0).minimum(grad.shape[i - 2] - 1) for w in windows]
        return [
            (c, ir.broadcast_along(c.eq(w), x.shape, i - 2))
            for c, w in zip(clamped, windows, strict=True)
        ]

    own = cx.graph.iota(x.shape, -2) * x.shape[-1] + cx.graph.iota(x.shape, -1)
    follows = [*range(x.rank - 2), -1, -1]
    total = cx.tensor(0, widened(cx.dtype))
    for row, row_exists in candidates(0):
        for column, column_exists in candidates(1):
            at = [ir.unsqueeze(row, 1), column]
            chosen = ir.gather(positions, at, follows, x.shape).eq(own) & row_exists & column_exists
            total = total + where(chosen, widen(ir.gather(grad, at, follows, x.shape)), 0)
    return total
