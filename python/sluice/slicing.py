"""Library calls in slices, so that a background job can yield to a higher client between them.

`seconds` is about how long a slice should take, and zero means that there is no limit. These cuts
change the order of sums, so only a client with `--slice always` is given a limit. The scheduler
itself cuts matmuls along their rows and columns.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sluice._native import cost_model

_CHANNEL_TILE = 64


def _sm_count() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def _estimate(flops: float, elements: int, dtype: torch.dtype, flops_per_sm: float) -> float:
    rate = cost_model.for_element_size(flops_per_sm, dtype.itemsize)
    return cost_model.estimate(flops, elements * dtype.itemsize, rate, _sm_count())


def _may_cut(seconds: float) -> bool:
    return seconds > 0 and not torch.are_deterministic_algorithms_enabled()


def _pieces(whole_seconds: float, seconds: float) -> int:
    """Each as long as work that would be left whole, since a call costs more than a launch."""
    return max(math.ceil(whole_seconds / (cost_model.SLICES_LEFT_WHOLE * seconds)), 1)


def pieces_of_depth(rows: int, columns: int, depth: int, seconds: float) -> int:
    """More than one if a single block would take too long, which no other cut can mend."""
    block = depth * cost_model.SECONDS_PER_DEPTH
    if not (_may_cut(seconds) and cost_model.is_worth_cutting(block, seconds)):
        return 1
    whole = _estimate(2 * rows * columns * depth, 0, torch.float16, cost_model.MATMUL_FLOPS)
    return _pieces(min(whole, 2 * block), seconds)


def matmul_by_depth(pieces: int, a: Any, b: Any, out: Any) -> None:
    """The sum stays in float32 until it is whole."""
    step = math.ceil(a.shape[1] / pieces / _CHANNEL_TILE) * _CHANNEL_TILE
    first, *rest = zip(a.split(step, 1), b.split(step), strict=True)
    total = torch.mm(*first, out_dtype=torch.float32)
    for left, right in rest:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    out.copy_(total)


product_by_depth = matmul_by_depth  # Its name in release 0.1.


def images_per_slice(
    x: Sequence[int], weight: Sequence[int], y: Sequence[int], dtype: torch.dtype, seconds: float
) -> int:
    """Of a convolution from shape `x` to `y`, or of one of its gradients."""
    if not _may_cut(seconds):
        return max(x[0], 1)
    channels = math.prod(weight[:2])
    if channels == x[1] * y[1]:  # With no groups, a few channels take as long as a whole tile.
        channels = math.prod(math.ceil(c / _CHANNEL_TILE) * _CHANNEL_TILE for c in weight[:2])
    positions = x[0] * min(math.prod(x[2:]), math.prod(y[2:]))
    flops = 2 * positions * channels * math.prod(weight[2:])
    whole = _estimate(flops, math.prod(x) + math.prod(y), dtype, cost_model.MATMUL_FLOPS)
    return max(math.ceil(x[0] / _pieces(whole, seconds)), 1)


def convolution_backward(seconds: float, grad: Any, x: Any, weight: Any, *settings: Any) -> Any:
    op = torch.ops.aten.convolution_backward.default
    step = images_per_slice(x.shape, weight.shape, grad.shape, x.dtype, seconds)
    if step >= len(x):
        return op(grad, x, weight, *settings)
    pairs = zip(grad.split(step), x.split(step), strict=True)
    of_x, *summed = zip(*(op(*pair, weight, *settings) for pair in pairs), strict=True)
    wanted = settings[-1]
    return torch.cat(of_x) if wanted[0] else None, *(
        torch.stack(parts).sum(0) if is_wanted else None
        for parts, is_wanted in zip(summed, wanted[1:], strict=True)
    )


def attention(
    seconds: float,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Any:
    """`scaled_dot_product_attention`, cut along the batch and then the heads."""

    def attend(tensors: Sequence[Any], axis: int, pieces: int) -> Any:
        if pieces == 1 or axis == 2:
            return torch.nn.functional.scaled_dot_product_attention(
                *tensors, dropout_p, is_causal, **settings
            )
        groups = tensors[1].shape[axis]
        step = math.ceil(groups / pieces)
        count = math.ceil(groups / step)
        cut = (_cut(tensor, axis - 4, groups, step, count) for tensor in tensors)
        within = round(pieces / count) if step == 1 else 1
        return _joined([attend(part, axis + 1, within) for part in zip(*cut, strict=True)], axis)

    tensors = (query, key, value, attn_mask)
    sizes = [*query.shape, *key.shape, *value.shape]
    is_plain = (
        query.ndim == key.ndim == value.ndim == 4
        and all(isinstance(size, int) for size in sizes)
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.shape[1] >= key.shape[1] == value.shape[1]
    )
    if not (is_plain and _may_cut(seconds)):
        return attend(tensors, 0, 1)
    whole = _estimate(4 * query.numel() * key.shape[2], 0, query.dtype, cost_model.ATTENTION_FLOPS)
    whole *= (2.5 if query.requires_grad else 1) * (1.5 if dropout_p else 1)
    return attend(tensors, 0, _pieces(whole, seconds))


def _cut(tensor: Any, axis: int, groups: int, step: int, count: int) -> Sequence[Any]:
    """Into parts of `step` groups each, unless it is broadcast along that axis."""
    if tensor is None or tensor.ndim < -axis or tensor.shape[axis] == 1:
        return [tensor] * count
    return tensor.split(tensor.shape[axis] // groups * step, axis)


def _joined(parts: list[Any], axis: int) -> Any:
    """It lies in memory as its parts do, with the heads inside the positions or outside."""
    if parts[0].stride(1) >= parts[0].stride(2):
        return torch.cat(parts, axis)
    return torch.cat([part.transpose(1, 2) for part in parts], 2 * axis).transpose(1, 2)
