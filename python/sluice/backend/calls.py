"""Ops that the executable hands back to Python: library calls, fallbacks and users' lowerings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from sluice.backend.layouts import reinterpret

aten = torch.ops.aten

# Vendor kernels that the IR has no op for. They neither synchronise nor read tensors on the host.
_LIBRARY_NAMES = """
    convolution_backward _int_mm
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
"""
LIBRARY_OPS = {getattr(aten, name).default for name in _LIBRARY_NAMES.split()}
LIBRARY_OPS |= {aten.mm.dtype, aten.bmm.dtype, aten.addmm.dtype}


def argument(node: Node, name: str) -> Any:
    """By its name in the op's schema. None if the op has no such argument."""
    for position, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            given = position < len(node.args)
            return node.args[position] if given else node.kwargs.get(name, declared.default_value)
    return None


def idle_seeds(node: Node) -> tuple[int, ...]:
    is_efficient_attention = node.target is aten._scaled_dot_product_efficient_attention.default
    return (2, 3) if is_efficient_attention and not argument(node, "dropout_p") else ()


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and op not in LIBRARY_OPS


def has_effects(node: Node) -> bool:
    if node.target in LIBRARY_OPS:
        return bool(argument(node, "dropout_p"))
    return is_random(node.target) or node.is_impure() or not node.users


@dataclass(frozen=True)
class Slot:
    """An argument that is known only at run time."""

    fetch: Callable[[Sequence[Any], Sequence[Any]], Any]  # From the operands and the sizes.

    @staticmethod
    def operand(index: int) -> "Slot":
        return Slot(lambda operands, sizes: operands[index])

    @staticmethod
    def size(index: int) -> "Slot":
        return Slot(lambda operands, sizes: sizes[index])

    @staticmethod
    def view(index: int, first_size: int, rank: int) -> "Slot":
        """Of an operand. Its shape, strides and offset follow each other among the sizes."""
        shape = slice(first_size, first_size + rank)
        strides = slice(shape.stop, shape.stop + rank)
        return Slot(
            lambda operands, sizes: reinterpret(
                operands[index], tuple(sizes[shape]), tuple(sizes[strides]), sizes[strides.stop]
            )
        )


def bind(function: Callable[..., Any], node: Node, slots: dict[Node, Any]) -> Callable[..., Any]:
    """`function` on the node's arguments, as a function of operands and sizes.

    `slots` has a Slot or a constant for each node among the arguments.
    """
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), slots.__getitem__)

    def call(operands: Sequence[Any], sizes: Sequence[Any]) -> Any:
        def fill(item: Any) -> Any:
            return item.fetch(operands, sizes) if isinstance(item, Slot) else item

        return function(*map_aggregate(args, fill), **map_aggregate(kwargs, fill))

    return call


def picking(call: Callable[..., Any], indices: Sequence[int]) -> Callable[..., list[Any]]:
    """Keeps some results of `call`, which gives one or a sequence."""

    def pick(operands: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        results = call(operands, sizes)
        results = results if isinstance(results, list | tuple) else [results]
        return [results[index] for index in indices]

    return pick
