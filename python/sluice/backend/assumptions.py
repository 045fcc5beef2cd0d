"""Checks what tracing assumed of numbers that come from data.

Kernels rely on it for their bounds, and the ATen graph has lost its own assertions: to a second
trace they are known to hold.
"""

from collections.abc import Iterator, Set
from typing import Any

import sympy
import torch

from sluice._native import InputError
from sluice.backend.layouts import with_strides


def assumptions(symbol: sympy.Symbol, shape_env: Any, known: Set[sympy.Symbol]) -> Iterator[Any]:
    """The conditions on `symbol` that need no other symbols than the `known`."""
    bounds = shape_env.bound_sympy(symbol)
    for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
        if isinstance(bound, sympy.Integer):
            yield relation(symbol, bound, evaluate=False)
    for group in shape_env.deferred_runtime_asserts.values():
        for assertion in group:
            condition = shape_env.replace(assertion.expr)
            if symbol in condition.free_symbols and condition.free_symbols <= known:
                yield condition


def check(holds: bool, condition: str, origin: str, value: Any) -> None:
    if not holds:
        raise InputError(f"{origin} gave {value}, but the program was traced for {condition}")


def as_traced(
    tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], origin: str
) -> torch.Tensor:
    """A result of PyTorch's, as kernels expect it."""
    if tensor.shape != shape:
        check(False, f"the shape {list(shape)}", origin, f"the shape {list(tensor.shape)}")
    return with_strides(tensor, strides)
