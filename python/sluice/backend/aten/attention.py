"""The IR's parts of attention, as PyTorch ops for `flex_attention` to be spelled out with.

Each is defined by what it does in PyTorch, which runs it only if its sizes depend on data.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sluice._native import graph as ir
from sluice.backend.aten.context import CONVERTERS, Context, Value, fit
from sluice.backend.symbols import Size


def _op(converter: Callable[..., Value]) -> Callable[[Callable[..., Tensor]], Any]:
    def define(function: Callable[..., Tensor]) -> Any:
        op = torch.library.custom_op(f"sluice::{function.__name__}", function, mutates_args=())
        op.register_fake(function)
        CONVERTERS[op._opoverload] = converter
        return op

    return define


def _convert_contraction(cx: Context, a: Value, b: Value, _dtype: torch.dtype) -> Value:
    *batch, rows, columns = cx.shape
    depth = a.shape[-1]
    return ir.contraction(fit(a, [*batch, rows, depth]), fit(b, [*batch, columns, depth]), cx.dtype)


def _sum_converter(op: str) -> Callable[..., Value]:
    def convert(
        cx: Context, visible: Value, weights: Value, values: Value | None = None, *_dtype: Any
    ) -> Value:
        *batch, _, columns = weights.shape
        values = values and fit(values, [*batch, columns, cx.shape[-1]])
        return ir.attention_sum(op, fit(visible, weights.shape), weights, values, cx.dtype)

    return convert


def _convert_blocks(cx: Context, x: Value, axis: int, block: Size, length: Size) -> Value:
    """As a view, which lets a kernel see that a whole tile has one value."""
    before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count == 1:
        return fit(x, cx.shape)
    repeated = ir.broadcast_to(ir.unsqueeze(x, axis + 1), [*before, count, block, *after])
    return ir.slice(ir.reshape(repeated, [*before, count * block, *after]), axis, 0, length)


@_op(_convert_contraction)
def contraction(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.to(dtype) @ b.to(dtype).mT


@_op(_sum_converter("weighted_sum"))
def weighted_sum(visible: Tensor, weights: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    return (weights.where(visible, 0) @ values.to(weights.dtype)).to(dtype)


@_op(_sum_converter("softmax_sum"))
def softmax_sum(visible: Tensor, scores: Tensor, values: Tensor) -> Tensor:
    weights = torch._safe_softmax(scores.where(visible, -math.inf), -1)
    return (weights @ values.to(scores.dtype)).to(values.dtype)


@_op(_sum_converter("log_sum_exp"))
def log_sum_exp(visible: Tensor, scores: Tensor) -> Tensor:
    return scores.where(visible, -math.inf).logsumexp(-1, keepdim=True)


@_op(_convert_blocks)
def spread_blocks(x: Tensor, axis: int, block: int, length: int) -> Tensor:
    """Repeats each element `block` times along the axis, which then has that length."""
    return x.index_select(axis, torch.arange(length, device=x.device) // block)
