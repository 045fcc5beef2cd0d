"""Matmuls, convolutions and attention through PyTorch's own libraries.

Each function is called once for a set of sizes and gives the routine that every run calls. The
operands lie as runtime/library.h promises.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from sluice import slicing
from sluice._native import InputError, runtime

# From the operands to the results. One that stores its result gets it as a last operand.
Routine = Callable[[list[Any]], Any]

_KERNEL_ALIGNMENT = 16
_ROW_UNIT = 8  # Halves in 16 bytes.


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


def _staggered_matmul(a: Any, b: Any, out: Any) -> None:
    """For rows of the result that don't start on 16 bytes, which tensor cores need for speed.

    Every eighth row is as far off, so each of eight matmuls skips a few columns to make up for
    it. Small matmuls fill in the edges.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    shift, edge = -columns % _ROW_UNIT, _ROW_UNIT * _ROW_UNIT
    height, width = rows // _ROW_UNIT, (columns - (_ROW_UNIT - 1) * shift) // _ROW_UNIT * _ROW_UNIT
    torch.bmm(
        a.as_strided((_ROW_UNIT, height, depth), (a.stride(0), _ROW_UNIT * a.stride(0), 1)),
        b.as_strided((_ROW_UNIT, depth, width), (shift * b.stride(1), 1, b.stride(1))),
        out=out.as_strided((_ROW_UNIT, height, width), (columns + shift, _ROW_UNIT * columns, 1)),
    )
    out[:, :edge] = a @ b[:, :edge]
    out[:, -edge:] = a @ b[:, -edge:]
    if left_over := rows % _ROW_UNIT:
        torch.mm(a[-left_over:], b, out=out[-left_over:])


def _plain_matmul(
    a: Spec, b: Spec, has_bias: bool, activation: str, slice_seconds: float
) -> Callable[..., Any]:
    """Of two matrices. It takes the arguments of `torch.mm`, or with a bias of `torch.addmm`."""
    rows, (depth, columns) = math.prod(a.sizes[:-1]), b.sizes
    if activation:
        return partial(torch._addmm_activation, use_gelu=activation != "relu")
    if has_bias:
        return torch.addmm
    if a.dtype.itemsize != 2:
        return torch.mm
    if (pieces := slicing.pieces_of_depth(rows, columns, depth, slice_seconds)) > 1:
        return partial(slicing.matmul_by_depth, pieces)
    has_odd_rows = columns % _ROW_UNIT and depth % _ROW_UNIT == 0
    is_large = runtime.keeps_odd_rows(rows, columns)
    if has_odd_rows and is_large and a.strides[-1] == b.strides[0] == 1:
        return _staggered_matmul
    return torch.mm


def _matmul(
    operands: list[Spec], result: Spec, *, activation: str, slice_seconds: float
) -> Routine:
    a, b, *bias = operands
    if len(b.sizes) == 2:
        matmul = _plain_matmul(a, b, bool(bias), activation, slice_seconds)
        rows = math.prod(a.sizes[:-1])

        def folded(tensors: list[Any]) -> None:
            left, right, *addend, out = tensors
            if len(a.sizes) > 2:
                left, out = left.view(rows, a.sizes[-1]), out.view(rows, b.sizes[1])
            matmul(*addend, left, right, out=out)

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
    slice_seconds: float,
    has_out: bool = False,
) -> Routine:
    extra = [before - after for before, after in zip(pad_before, pad_after, strict=True)]
    no_bias = [None] * (3 - len(operands))
    settings = (*no_bias, strides, pad_before, dilations, transposed, extra, groups)
    x, weight = operands[:2]
    step = slicing.images_per_slice(x.sizes, weight.sizes, result.sizes, x.dtype, slice_seconds)
    is_whole = step >= x.sizes[0]

    def allocating(tensors: list[Any]) -> list[Any]:
        x, *rest = tensors
        if is_whole:
            return [_laid_out(torch.convolution(x, *rest, *settings), result)]
        pieces = [torch.convolution(piece, *rest, *settings) for piece in x.split(step)]
        return [_laid_out(torch.cat(pieces), result)]

    suits_cudnn = (
        x.dtype != torch.float64  # It has no channels-last kernels for that.
        and max(math.prod(x.sizes), math.prod(result.sizes)) < 2**31
        and torch.backends.cudnn.is_available()
    )

    def convolve(x: Any, weight: Any, out: Any) -> None:
        if not (suits_cudnn and torch._C._get_cudnn_enabled()):
            out.copy_(torch.convolution(x, weight, *settings))
            return
        flags = (
            torch._C._get_cudnn_benchmark(),
            torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms(),
            torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
        )
        torch.cudnn_convolution(x, weight, pad_before, strides, dilations, groups, *flags, out=out)

    def storing(tensors: list[Any]) -> None:
        x, weight, out = tensors
        if is_whole:
            return convolve(x, weight, out)
        for piece, place in zip(x.split(step), out.split(step), strict=True):
            convolve(piece, weight, place)

    return storing if has_out else allocating


def _attention(
    operands: list[Spec], result: Spec, *, scale: float, causal: bool, slice_seconds: float
) -> Routine:
    attend = partial(
        partial(slicing.attention, slice_seconds)
        if slice_seconds
        else torch.nn.functional.scaled_dot_product_attention,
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
    callee: Callable[..., Sequence[Any]],
    results: list[Spec],
    *,
    name: str,
    sizes: list[int],
    is_used: list[bool],
    slice_seconds: float = 0,
) -> Routine:
    """Any other op. Its results are checked, since kernels read them with no bounds test."""
    if slice_seconds and name == "aten.convolution_backward.default":
        callee = partial(callee, op=partial(slicing.convolution_backward, slice_seconds))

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
