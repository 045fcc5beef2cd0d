"""Pools."""

import itertools
import math
from collections.abc import Callable, Iterator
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


def _covering_windows(
    cx: Context, window: ir.Window, pooled: Value
) -> Iterator[tuple[Callable[..., Value], Value]]:
    """A pool's gradient gathers from the few windows that span each element, and needs no atomics.

    For each such window: what picks its entry of a pooled tensor, and where the window exists.
    """

    def along(i: int) -> Iterator[tuple[Value, Value]]:
        stride, span = window.strides[i], (window.kernel[i] - 1) * window.dilations[i] + 1
        require(span <= 5 * stride)
        position = cx.graph.iota([cx.shape[i - 2]], 0) + window.pad_before[i]
        for back in range((span - 1) // stride + 1):
            index = position / stride - back
            clamped = index.maximum(0).minimum(pooled.shape[i - 2] - 1)
            exists = clamped.eq(index) & (position - index * stride < span)
            yield clamped, ir.broadcast_along(exists, cx.shape, i - 2)

    follows = [*range(pooled.rank - 2), -1, -1]
    for (row, row_exists), (column, column_exists) in itertools.product(along(0), along(1)):
        at = [ir.unsqueeze(row, 1), column]
        yield (lambda x, at=at: ir.gather(x, at, follows, cx.shape)), row_exists & column_exists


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
    own = cx.graph.iota(x.shape, -2) * x.shape[-1] + cx.graph.iota(x.shape, -1)
    window = _pool_window(cx, kernel, strides, padding, dilations)
    total = cx.tensor(0, widened(cx.dtype))
    for pick, exists in _covering_windows(cx, window, grad):
        total = total + where(exists & pick(positions).eq(own), widen(pick(grad)), 0)
    return total


def _counted_along(
    cx: Context, window: ir.Window, pooled: Value, i: int, count_padding: bool
) -> Value:
    """How many rows or columns each window of an average pool divides by."""
    margin = window.pad_before[i] if count_padding else 0
    start = cx.graph.iota(pooled.shape, i - 2) * window.strides[i] - window.pad_before[i]
    return (start + window.kernel[i]).minimum(cx.shape[i - 2] + margin) - start.maximum(-margin)


@converts("avg_pool2d_backward.default")
def avg_pool_backward(
    cx: Context,
    grad: Value,
    x: Value,
    kernel: Any,
    strides: Any,
    padding: Any,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    window = _pool_window(cx, kernel, strides, padding, 1)
    grad = widen(grad)
    if not divisor and (ceil_mode or (any(window.pad_before) and not count_padding)):
        rows, columns = (_counted_along(cx, window, grad, i, count_padding) for i in range(2))
        grad, divisor = grad / ir.cast(rows * columns, grad.dtype), 1
    total = cx.tensor(0, widened(cx.dtype))
    for pick, exists in _covering_windows(cx, window, grad):
        total = total + where(exists, pick(grad), 0)
    return total / (divisor or math.prod(window.kernel))
