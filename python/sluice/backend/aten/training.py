"""The commonest ops of a training step. PyTorch could decompose them, but tracing that is slow."""

import math

from sluice._native import graph as ir
from sluice.backend.aten.context import (
    HALVES,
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
)
from sluice.backend.symbols import Size


@converts("threshold_backward.default")
def threshold_backward(cx: Context, grad: Value, x: Value, threshold: Operand) -> Value:
    return where(cx.tensor(x) <= cx.tensor(threshold), 0, cx.tensor(grad))


@converts("_softmax_backward_data.default")
def softmax_backward(cx: Context, grad: Value, y: Value, axis: int, dtype: object) -> Value:
    grad, y = (widen(at_least_1d(fit(x, cx.shape))) for x in (grad, y))
    return y * (grad - ir.reduce("sum", grad * y, [axis], True))


def _per_channel(vector: Value, x: Value) -> Value:
    """Shaped to broadcast against x, in its type."""
    return ir.reshape(ir.cast(vector, x.dtype), [1, x.shape[1], *[1] * (x.rank - 2)])


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _channel_moments(x: Value) -> tuple[Value, Value]:
    """The mean and the variance."""
    axes, wide = _all_but_channels(x), widen(x)
    if x.dtype not in HALVES:
        mean = ir.mean(wide, axes, True)
        # The second pass also finds the first's rounding error, which gradients would magnify.
        centered = wide - mean
        return mean + ir.mean(centered, axes, True), ir.mean(centered * centered, axes, True)
    # One pass. Measured from one of the elements, the squares cancel little, and float32 has the
    # bits to spare.
    pivot = wide
    for axis in axes:
        pivot = ir.slice(pivot, axis, x.shape[axis] // 2, 1)
    offset = wide - pivot
    shift = ir.mean(offset, axes, True)
    return pivot + shift, (ir.mean(offset * offset, axes, True) - shift * shift).maximum(0)


@converts("_native_batch_norm_legit_functional")
def batch_norm(
    cx: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    require(training)
    mean, variance = _channel_moments(x)
    x = widen(x)
    scale = apply("rsqrt", variance + epsilon)
    y = (x - mean) * (scale * _per_channel(weight, x) if weight else scale)
    count = ir.full_like(mean, math.prod(x.shape[axis] for axis in _all_but_channels(x)))

    def updated(running: Value, observed: Value) -> Value:
        return _per_channel(running, x) * (1 - momentum) + observed * momentum

    return [
        y + _per_channel(bias, x) if bias else y,
        mean,
        scale,
        updated(running_mean, mean),
        updated(running_variance, variance * count / (count - 1)),
    ]


def _wanted(gradients: list[Value], mask: list[bool]) -> list[Value | None]:
    return [gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True)]


@converts("native_batch_norm_backward.default")
def batch_norm_backward(
    cx: Context,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    scale: Value,
    training: bool,
    epsilon: float,
    mask: list[bool],
) -> list[Value | None]:
    x = widen(x)
    grad, axes = cx.tensor(grad, x.dtype, x.shape), _all_but_channels(x)
    if not training:
        mean, scale = running_mean, apply("rsqrt", widen(running_variance) + epsilon)
    centered, scale = x - _per_channel(mean, x), _per_channel(scale, x)
    bias_grad = ir.reduce("sum", grad, axes, True)
    weight_grad = ir.reduce("sum", grad * centered, axes, True) * scale
    if training:
        count = math.prod(x.shape[axis] for axis in axes)
        grad = grad - bias_grad / count - centered * (weight_grad * scale / count)
    x_grad = grad * (scale * _per_channel(weight, x) if weight else scale)
    return _wanted([x_grad, weight_grad, bias_grad], mask)


@converts("native_layer_norm_backward.default")
def layer_norm_backward(
    cx: Context,
    grad: Value,
    x: Value,
    shape: list[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    mask: list[bool],
) -> list[Value | None]:
    x = widen(x)
    grad, mean, scale = (cx.tensor(each, x.dtype, x.shape) for each in (grad, mean, scale))
    outer, inner = list(range(x.rank - len(shape))), list(range(x.rank - len(shape), x.rank))
    normal = (x - mean) * scale
    weighted = grad * cx.tensor(weight, x.dtype, x.shape) if weight else grad
    along = normal * ir.mean(weighted * normal, inner, True)
    x_grad = (weighted - ir.mean(weighted, inner, True) - along) * scale
    sums = [ir.reduce("sum", each, outer, False) for each in (grad * normal, grad)]
    return _wanted([x_grad, *sums], mask)
