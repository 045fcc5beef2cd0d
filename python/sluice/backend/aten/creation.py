"""Ops that make a tensor from nothing: constants, ranges and random numbers."""

import math
from typing import Any

import torch

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    Context,
    Operand,
    Value,
    apply,
    converts,
    is_float,
    require,
    widen,
    widened,
)
from sluice.backend.symbols import Size


def _filled(cx: Context, value: Operand, options: dict[str, Any]) -> Value:
    require(not options.get("pin_memory"))
    return cx.tensor(value)


@converts("""empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided
    prims.empty_strided prims.empty_permuted zeros zeros_like new_zeros""")
def zeros(cx: Context, *_: Any, **options: Any) -> Value:
    return _filled(cx, 0, options)


@converts("ones ones_like new_ones")
def ones(cx: Context, *_: Any, **options: Any) -> Value:
    return _filled(cx, 1, options)


@converts("full full_like new_full scalar_tensor fill")
def full(cx: Context, *arguments: Any, **options: Any) -> Value:
    return _filled(cx, arguments[-1], options)


@converts("prims.iota")
def iota(cx: Context, length: Size, *, start: Size, step: Size, **_: Any) -> Value:
    return cx.graph.iota(cx.shape, 0) * step + start


@converts("arange")
def arange(cx: Context, *bounds: Operand, **_: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    is_whole = not is_float(cx.dtype) or not any(
        isinstance(x, float | Value) for x in (start, step)
    )
    dtype = "int64" if is_whole else "float64"
    count = ir.cast(cx.graph.iota(cx.shape, 0), dtype)
    return count * cx.tensor(step, dtype) + cx.tensor(start, dtype)


# Random numbers are SplitMix64 (Steele, Lea and Flood, 2014), whose n-th output is a hash of n.
# So they are plain element-wise arithmetic, which fuses. The seed is from PyTorch's generator.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_DRAW_SPACING = 1 << 44  # Each draw in a graph has its own stretch of the sequence.


def _random_bits(cx: Context) -> Value:
    seed, draw = cx.region.draw_seed()
    position = cx.graph.iota([math.prod(cx.shape)], 0) + draw * _DRAW_SPACING
    x = ir.cast(ir.reshape(position, cx.shape), "uint64") * _GOLDEN_GAMMA + ir.cast(seed, "uint64")
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _uniform(cx: Context, dtype: str) -> Value:
    """In [0, 1), with only as many bits as `dtype` holds, so that none rounds up to 1."""
    bits = 1 - int(math.log2(torch.finfo(getattr(torch, dtype)).eps))
    whole = ir.cast(_random_bits(cx) >> (64 - bits), "int64" if bits > 31 else "int32")
    return ir.cast(whole, widened(dtype)) * 2.0**-bits


@converts("rand.default rand_like.default")
def rand(cx: Context, *_: Any, **__: Any) -> Value:
    return _uniform(cx, cx.dtype)


@converts("randn.default randn_like.default")
def randn(cx: Context, *_: Any, **__: Any) -> Value:
    dtype = widened(cx.dtype)
    radius = apply("sqrt", apply("log", 1 - _uniform(cx, dtype)) * -2)
    return radius * apply("cos", _uniform(cx, dtype) * math.tau)


@converts("randint.default randint.low")
def randint(cx: Context, *arguments: Any, **_: Any) -> Value:
    low, high = (0, *arguments)[-3:-1]
    span = cx.tensor(high - low, "uint64")
    return ir.cast(apply("rem", _random_bits(cx), span), "int64") + low


@converts("bernoulli.p")
def bernoulli(cx: Context, x: Value, p: Operand, generator: Any = None) -> Value:
    require(generator is None)
    return _uniform(cx, "float32") < cx.tensor(p, "float32")


@converts("native_dropout")
def dropout(cx: Context, x: Value, p: float, train: bool | None) -> list[Value]:
    require(isinstance(p, int | float))
    if train is False:
        return [x, cx.tensor(1, "bool")]
    kept = _uniform(cx, "float32") >= p
    scale = 1 / (1 - p) if p < 1 else 0
    return [widen(x) * (ir.cast(kept, widened(x.dtype)) * scale), kept]
