"""Pools."""

import math
from typing import Any

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    converts,
    fit,
    per_axis,
    require,
    where,
    widen,
    widened,
)


def _pool_window(
    cx: Context, kernel: Any, strides: Any, padding: Any, dilations: Any, **flags: bool
) -> ir.Window:
    count = 3 if "3d" in cx.node.target.__name__ else 2
    lists = (kernel, strides or kernel, dilations, padding, padding)
    return ir.Window(*(per_axis(values, count) for values in lists), **flags)


def _batched(x: Value, window: ir.Window) -> Value:
    return x if x.rank == len(window.kernel) + 2 else ir.unsqueeze(x, 0)


def _windows(cx: Context, x: Value, window: ir.Window, fill: Operand) -> Value:
    """As [batch, channels, windows..., kernel...], with `fill` outside the image."""
    for i, size in enumerate(window.kernel):
        stride, dilation, axis = window.strides[i], window.dilations[i], i + 2
        reach = (cx.shape[i - len(window.kernel)] - 1) * stride + (size - 1) * dilation + 1
        before, after = [0] * x.rank, [0] * x.rank
        before[axis] = window.pad_before[i]
        after[axis] = reach - before[axis] - x.shape[axis]
        x = ir.unfold(ir.pad(x, before, after, fill), axis, size, stride, dilation)
    return x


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
    window = _pool_window(
        cx, kernel, strides, padding, 1, ceil_mode=ceil_mode, count_padding=count_padding
    )
    x = _batched(x, window)
    if divisor is None:
        return ir.avg_pool(x, window)
    windows = _windows(cx, widen(x), window, 0)
    return ir.reduce("sum", windows, list(range(x.rank, windows.rank)), False) / divisor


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

    values = _windows(cx, x, window, 0)
    found = values.eq(ir.reshape(largest, largest.shape + [1] * len(image))) | values.ne(values)
    candidates = where(found, _windows(cx, positions, window, nowhere), nowhere)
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
