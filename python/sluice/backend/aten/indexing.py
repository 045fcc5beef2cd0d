"""Gathers and scatters."""

import math
from functools import reduce
from typing import Any

import torch

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    at_least_1d,
    converts,
    fit,
    is_float,
    reducer_for,
    require,
    where,
)
from sluice.backend.symbols import Size

_INDEXED = -1


@converts("embedding")
def embedding(cx: Context, weight: Value, indices: Value, *_: Any) -> Value:
    return ir.take(weight, _never_from_the_end(indices, weight.shape[0]), 0)


@converts("index_select.default")
def index_select(cx: Context, x: Value, axis: int, indices: Value) -> Value:
    x = at_least_1d(x)
    return ir.take(x, _never_from_the_end(at_least_1d(indices), x.shape[axis]), axis)


@converts("take.default")
def take(cx: Context, x: Value, indices: Value) -> Value:
    return ir.take(ir.reshape(x, [math.prod(x.shape)]), indices, 0)


@converts("gather.default")
def gather(cx: Context, x: Value, axis: int, indices: Value, **_: Any) -> Value:
    if 0 in indices.shape:
        return cx.tensor(0)
    x = at_least_1d(x)
    return ir.gather_along(x, _never_from_the_end(at_least_1d(indices), x.shape[axis]), axis)


def _never_from_the_end(indices: Value, size: Size) -> Value:
    """For ops in which a negative index is an error: moves those out of range."""
    indices = ir.cast(indices, "int64")
    return where(indices < 0, indices - size, indices)


def _advanced_indexing(
    x: Value, indices: list[Value | None]
) -> tuple[list[Value], list[int], list[Size]]:
    """NumPy's rules: the index operands, the axes that x follows, and the shape selected."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and all(index.dtype in ("int32", "int64") for index in given.values()))
    common = reduce(_broadcast, (index.shape for index in given.values()))
    adjacent = max(given) - min(given) + 1 == len(given)
    first = min(given) if adjacent else 0

    kept = [axis for axis in range(x.rank) if axis not in given]
    shape = [x.shape[axis] for axis in kept]
    shape[first:first] = common
    place = {axis: i if i < first else i + len(common) for i, axis in enumerate(kept)}
    trailing = [1] * (len(kept) - first)
    aligned = [ir.reshape(fit(index, common), common + trailing) for index in given.values()]
    return aligned, [place.get(axis, _INDEXED) for axis in range(x.rank)], shape


def _broadcast(a: list[Size], b: list[Size]) -> list[Size]:
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b
    return [m if m != 1 else n for m, n in zip(a, b, strict=True)]


@converts("index.Tensor _unsafe_index.Tensor")
def index(cx: Context, x: Value, indices: list[Value | None]) -> Value:
    return ir.gather(x, *_advanced_indexing(x, indices))


def _combiner(cx: Context, name: str | None) -> str | None:
    is_ordered = cx.region.device.type == "cpu" or not torch.are_deterministic_algorithms_enabled()
    require(is_ordered)
    return name and reducer_for(name, cx.dtype)


@converts("index_put.default _unsafe_index_put")
def index_put(
    cx: Context, x: Value, indices: list[Value | None], values: Value, accumulate: bool = False
) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype == "bool":
        require(not any(skipped) and all(size == 1 for size in values.shape))
        mask = ir.reshape(mask, mask.shape + [1] * (x.rank - len(skipped) - mask.rank))
        value = cx.tensor(ir.reshape(values, []))
        return where(fit(mask, x.shape), x + value if accumulate else value, x)
    operands, follows, shape = _advanced_indexing(x, indices)
    if values.rank > len(shape):
        values = ir.reshape(values, values.shape[values.rank - len(shape) :])
    combine = _combiner(cx, "sum" if accumulate else None)
    return ir.scatter(x, cx.tensor(values, shape=shape), operands, follows, combine)


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(cx: Context, x: Value, axis: int, indices: Value, value: Operand) -> Value:
    """PyTorch's decomposition fails to trace unless x is contiguous."""
    x = at_least_1d(x)
    operands, follows, shape = _advanced_indexing(
        x, [*[None] * (axis % x.rank), at_least_1d(indices)]
    )
    return ir.scatter(x, cx.tensor(value, shape=shape), operands, follows, None)


def _scattered(
    cx: Context, x: Value, axis: int, indices: Value, updates: Operand, combine: str | None
) -> Value:
    if 0 in indices.shape:
        return x
    x, indices = at_least_1d(x), at_least_1d(indices)
    if not isinstance(updates, ir.Value) or updates.rank == 0:
        updates = cx.tensor(updates, x.dtype, indices.shape)
    indices = _never_from_the_end(indices, x.shape[axis])
    return ir.scatter_along(x, updates, indices, axis, _combiner(cx, combine))


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    cx: Context, x: Value, axis: int, indices: Value, updates: Operand, reduce: str = ""
) -> Value:
    return _scattered(cx, x, axis, indices, updates, {"add": "sum", "multiply": "prod"}.get(reduce))


@converts("scatter_add.default")
def scatter_add(cx: Context, x: Value, axis: int, indices: Value, updates: Value) -> Value:
    return _scattered(cx, x, axis, indices, updates, "sum")


@converts("scatter_reduce.two")
def scatter_reduce(
    cx: Context,
    x: Value,
    axis: int,
    indices: Value,
    updates: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    combine = {"amax": "max", "amin": "min", "mean": "sum"}.get(reduce, reduce)
    if not include_self:
        # Any one of its updates is neutral to an extreme.
        x = _scattered(cx, x, axis, indices, {"sum": 0, "prod": 1}.get(combine, updates), None)
    total = _scattered(cx, x, axis, indices, updates, combine)
    if reduce != "mean":
        return total
    counts = _scattered(cx, cx.tensor(int(include_self)), axis, indices, 1, "sum").maximum(1)
    return total / counts if is_float(cx.dtype) else total // counts
