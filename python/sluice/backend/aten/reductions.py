"""Reductions and scans."""

import math
from typing import Any

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    at_least_1d,
    converts,
    reducer_for,
    widen,
)

Axes = int | list[int] | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """No axes at all mean every axis."""
    if x.rank == 0:
        return []
    return [axes] if isinstance(axes, int) else list(axes or range(x.rank))


def _define(names: str, reducer: str) -> None:
    @converts(names)
    def convert(cx: Context, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
        x = widen(ir.cast(x, cx.dtype))
        return ir.reduce(reducer_for(reducer, cx.dtype), x, _axes(x, dim), keepdim)


_define("sum.default sum.dim_IntList", "sum")
_define("prod.default prod.dim_int", "prod")
_define("amax max.default", "max")
_define("amin min.default", "min")


@converts("prims.sum")
def sum_over_exactly(cx: Context, x: Value, axes: list[int], **_: Any) -> Value:
    return ir.reduce("sum", widen(ir.cast(x, cx.dtype)), axes, False)


@converts("any.default any.dim any.dims")
def any_of(cx: Context, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return ir.reduce("max", ir.cast(x, "bool"), [] if dim == [] else _axes(x, dim), keepdim)


@converts("mean.default mean.dim")
def mean(cx: Context, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    return ir.mean(ir.cast(x, cx.dtype), _axes(x, dim), keepdim)


def _define_search(reducer: str) -> None:
    @converts(f"arg{reducer}")
    def position(cx: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is None or x.rank == 0:
            x, dim = ir.reshape(x, [math.prod(x.shape)]), 0
        return ir.reduce(f"arg{reducer}", x, [dim], keepdim)

    @converts(f"{reducer}.dim")
    def extreme_and_position(cx: Context, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        return [ir.reduce(reducer, at_least_1d(x), [dim], keepdim), position(cx, x, dim, keepdim)]


_define_search("max")
_define_search("min")


@converts("var_mean.correction")
def variance_and_mean(
    cx: Context, x: Value, dim: Axes = None, correction: Operand = None, keepdim: bool = False
) -> list[Value]:
    x, axes = widen(x), _axes(x, dim)
    center = ir.mean(x, axes, True)
    squares = ir.reduce("sum", (x - center) * (x - center), axes, True)
    count = ir.full_like(squares, math.prod(x.shape[axis] for axis in axes))
    freedom = (count - (1 if correction is None else correction)).maximum(0)
    return [ir.reshape(value, cx.shape) for value in (squares / freedom, center)]


@converts("var.correction prims.var")
def variance(cx: Context, *arguments: Any, output_dtype: Any = None, **options: Any) -> Value:
    return variance_and_mean(cx, *arguments, **options)[0]


def _define_scan(name: str, reducer: str) -> None:
    @converts(name)
    def convert(cx: Context, x: Value, axis: int, **_: Any) -> Value:
        x = widen(ir.cast(at_least_1d(x), cx.dtype))
        return ir.scan(reducer_for(reducer, cx.dtype), x, axis)


_define_scan("cumsum.default", "sum")
_define_scan("cumprod.default", "prod")
