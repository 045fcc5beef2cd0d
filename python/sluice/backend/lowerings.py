"""Lowerings that users add."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from sluice._native import InputError

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

USER_LOWERINGS: dict[torch._ops.OpOverload, Callable[..., Any]] = {}


def overloads_of(op: Any) -> list[torch._ops.OpOverload]:
    """Of an overload, a packet such as `torch.ops.aten.add`, a custom op, or a list of those."""
    op = getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, list | tuple):
        return [overload for item in op for overload in overloads_of(item)]
    raise InputError(f"register_lowering wants an op from torch.ops, not {op!r}")


def register_lowering(
    op: Any, broadcast: bool = False, type_promotion_kind: Any = None
) -> Callable[[Lowering], Lowering]:
    """Has the decorated function lower `op` to loops, ahead of any decomposition.

    The function gets the op's arguments, with a `TensorBox` for each tensor, and returns a
    `TensorBox` for each result. `broadcast` first gives the tensors one shape, and
    `type_promotion_kind`, one of PyTorch's `ELEMENTWISE_TYPE_PROMOTION_KIND`, one dtype.
    """
    from sluice.loops import wrap

    overloads = overloads_of(op)

    def register(lowering: Lowering) -> Lowering:
        USER_LOWERINGS.update(
            dict.fromkeys(overloads, wrap(lowering, broadcast, type_promotion_kind))
        )
        return lowering

    return register


def kept_opaque(trains: bool) -> AbstractContextManager[Any]:
    """Stops the dispatcher from expanding composite ops that have a user's lowering.

    Such an op has no derivative but that of its parts, so in training it expands all the same.
    """
    composites = list(_composites(USER_LOWERINGS))
    if trains or not composites:
        return nullcontext()
    return _override_composite_implicit_decomp(
        dict.fromkeys(composites, _special_op_to_preserve_cia)
    )


def _composites(ops: Iterable[Any]) -> Iterable[Any]:
    return (op for op in ops if torch._C._dispatch_has_kernel(op.name()) and op._can_decompose())
