"""The `_foreach_` ops of optimizers, as one op for each tensor, so that a whole step fuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten

_AS_IN_TORCH = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc
"""
_FOR_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}
# These take their scalars in a tensor on the host.
_LEFT_WHOLE = (aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor)


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _FOR_ONE_TENSOR.items():
        packet = getattr(aten, f"_foreach_{name}")
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if not op._schema.is_mutable and op not in _LEFT_WHOLE:
                table[op] = partial(_for_each, function)
    return table


def _for_each(function: Callable[..., Any], *arguments: Any, **settings: Any) -> list[Any]:
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
    return [function(*row, **settings) for row in zip(*columns, strict=True)]
