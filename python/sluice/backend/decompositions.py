"""Which ops are broken up during tracing, before the converters see them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from sluice.backend.aten import CONVERTERS
from sluice.backend.calls import LIBRARY_OPS, is_random
from sluice.backend.foreach import foreach_decompositions
from sluice.backend.layouts import VIEW_SCATTERS, is_broadcast
from sluice.backend.lowerings import USER_LOWERINGS
from sluice.backend.options import Options

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

_BEYOND_THE_CORE_SET = """
    _adaptive_avg_pool2d _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d addmv as_strided_copy batch_norm_backward
    diag dist elu grid_sampler_2d leaky_relu linalg_vector_norm narrow_copy native_batch_norm
    native_group_norm permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d view_copy
"""
_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)


def decompositions(options: Options, trains: bool) -> Table:
    table = _always() | (_in_training() if trains else {})
    return {
        op: rule
        for op, rule in table.items()
        if op not in USER_LOWERINGS and not (options.fallback_random and is_random(op))
    }


def composites_kept_whole(trains: bool) -> AbstractContextManager[Any]:
    """Stops the dispatcher from expanding attention, and the ops that have a user's lowering.

    Such an op has no derivative but that of its parts, so in training it expands all the same.
    """
    if trains:
        return nullcontext()
    ops = [aten.scaled_dot_product_attention.default, *USER_LOWERINGS]
    composites = [
        op for op in ops if torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()
    ]
    return _override_composite_implicit_decomp(
        dict.fromkeys(composites, _special_op_to_preserve_cia)
    )


@cache
def _always() -> Table:
    more = get_decompositions([getattr(aten, name) for name in _BEYOND_THE_CORE_SET.split()])
    table = {**core_aten_decompositions(), **more, **foreach_decompositions()}
    return {
        op: rule for op, rule in table.items() if op not in CONVERTERS and op not in LIBRARY_OPS
    } | {op: partial(_scatter_into_broadcast, op) for op in VIEW_SCATTERS}


def _scatter_into_broadcast(op: Any, x: torch.Tensor, *arguments: Any, **settings: Any) -> Any:
    """Eager gives each element a place of its own. Tracing would keep the strides of zero."""
    if not is_broadcast(x):
        return NotImplemented
    return op(x.clone(memory_format=torch.contiguous_format), *arguments, **settings)


def _in_training() -> Table:
    # In pieces, the partitioner saves the logits and two numbers a row, not the whole result.
    return {
        **get_decompositions([aten._log_softmax]),
        aten.nll_loss_backward.default: _nll_loss_backward,
        **{op: partial(_mixed_norm, op) for op in _NORMS},
    }


def _mixed_norm(op: Any, x: torch.Tensor, *arguments: Any) -> Any:
    """With halves and float32 weights, eager saves float32 statistics. Tracing would round them."""
    weights = [each for each in arguments if isinstance(each, torch.Tensor)]
    if x.is_cpu and any(weight.itemsize > x.itemsize for weight in weights):
        y, *statistics = op(x.float(), *arguments)
        return y.to(x.dtype), *statistics
    return _always()[op](x, *arguments) if op in _always() else NotImplemented


def _nll_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Element-wise, so that it fuses. PyTorch's version scatters into zeros the size of `x`."""
    if reduction == torch.nn._reduction.get_enum("mean"):
        grad = grad / total_weight
    target, grad = target.unsqueeze(-1).long(), grad.unsqueeze(-1)
    chosen = (target == torch.arange(x.size(-1), device=x.device)) & (target != ignored)
    return torch.where(chosen, -grad if weight is None else -grad * weight, 0).view(x.shape)
