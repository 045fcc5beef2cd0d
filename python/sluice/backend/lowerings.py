"""Lowerings that users add."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sluice._native import InputError
from sluice.loops import wrap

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
    overloads = overloads_of(op)

    def register(lowering: Lowering) -> Lowering:
        USER_LOWERINGS.update(
            dict.fromkeys(overloads, wrap(lowering, broadcast, type_promotion_kind))
        )
        return lowering

    return register
