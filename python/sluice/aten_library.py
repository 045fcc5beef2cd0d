"""Products, convolutions and attention through PyTorch's own libraries.

Each function is called once for a set of sizes and gives the routine that every run calls. The
operands lie as runtime/library.h promises.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from sluice._native import InputError

# From the operands to the results. A product's result is its last operand instead.
Routine = Callable[[list[Any]], Any]

_KERNEL_ALIGNMENT = 16


class Spec(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


def _laid_out(tensor: Any, spec: Spec, must_copy: bool = False) -> Any:
    """`tensor`, or a copy of it that lies as generated kernels expect."""
    strides = tensor.stride()
    fits = strides == spec.strides or all(
        size == 1 or a == b for size, a, b in zip(spec.sizes, strides, spec.strides, strict=True)
    )
    if fits and not must_copy and tensor.data_ptr() % _KERNEL_ALIGNMENT == 0:
        return tensor if strides == spec.strides else tensor.as_strided(spec.sizes, spec.strides)
    copy = torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in spec.strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def _matmul(operands: list[Spec], result: Spec) -> Routine:
    a, b, *bias = operands
    if len(b.sizes) == 2:
        product = torch.addmm if bias else torch.mm
        rows = math.prod(a.sizes[:-1])

        def folded(tensors: list[Any]) -> None:
            left, right, *addend, out = tensors
            if len(a.sizes) > 2:
                left, out = left.view(rows, a.sizes[-1]), out.view(rows, b.sizes[1])
            product(*addend, left, right, out=out)

        return folded

    def batched(tensors: list[Any]) -> None:
        left, right, *addend, out = tensors
        if len(a.sizes) > 3:
            left, right, out = (x.flatten(0, -3) for x in (left, right, out))
        (torch.baddbmm if addend else torch.bmm)(*addend, left, right, out=out)

    return batched


def _convolution(
    operands: list[Spec],
    result: Spec,
    *,
    transposed: bool,
    strides: list[int],
    dilations: list[int],
    pad_before: list[int],
    pad_after: list[int],
    groups: int,
) -> Routine:
    extra = [before - after for before, after in zip(pad_before, pad_after, strict=True)]
    no_bias = [None] * (3 - len(operands))
    settings = (*no_bias, strides, pad_before, dilations, transposed, extra, groups)
    return lambda tensors: [_laid_out(torch.convolution(*tensors, *settings), result)]


def _attention(operands: list[Spec], result: Spec, *, scale: float, causal: bool) -> Routine:
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=causal,
        scale=scale,
        enable_gqa=operands[0].sizes[1] != operands[1].sizes[1],
    )
    return lambda tensors: [_laid_out(attend(*tensors), result)]


ROUTINES: dict[str, Callable[..., Routine]] = {
    "matmul": _matmul,
    "conv": partial(_convolution, transposed=False),
    "conv_transpose": partial(_convolution, transposed=True),
    "attention": _attention,
}


def host_call(
    callee: Callable[[list[Any], Sequence[int]], Sequence[Any]],
    results: list[Spec],
    *,
    name: str,
    sizes: list[int],
    is_used: list[bool],
) -> Routine:
    """Any other op. Its results are checked, since kernels read them with no bounds test."""

    def own(tensor: Any, spec: Spec, others: list[Any]) -> Any:
        if tensor.shape != spec.sizes or tensor.dtype != spec.dtype:
            raise InputError(
                f"{name} gave {tensor.dtype}{list(tensor.shape)}, "
                f"but its fake implementation gives {spec.dtype}{list(spec.sizes)}"
            )
        shared = any(torch._C._is_alias_of(tensor, other) for other in others)
        others.append(tensor)
        return _laid_out(tensor, spec, shared or tensor.is_neg())

    def call(tensors: list[Any]) -> list[Any]:
        given = callee(tensors, sizes)
        return [
            own(given[i], spec, tensors) if is_used[i] else None for i, spec in enumerate(results)
        ]

    return call
