"""Ops that the executable hands back to Python: library calls, fallbacks and users' lowerings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from sluice.backend.layouts import example, reinterpret
from sluice.backend.script import Script

aten = torch.ops.aten

# Vendor kernels that the IR has no op for. They neither synchronise nor read tensors on the host.
_LIBRARY_NAMES = """
    convolution_backward _int_mm scaled_dot_product_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
"""
LIBRARY_OPS = {getattr(aten, name).default for name in _LIBRARY_NAMES.split()}
LIBRARY_OPS |= {aten.mm.dtype, aten.bmm.dtype, aten.addmm.dtype}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}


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


def operand_slot(index: int) -> str:
    return f"operands[{index}]"


def size_slot(index: int) -> str:
    return f"sizes[{index}]"


def view_slot(index: int, first_size: int, rank: int) -> str:
    """A view of an operand. Its shape, strides and offset follow each other among the sizes."""
    middle, last = first_size + rank, first_size + 2 * rank
    layout = f"tuple(sizes[{first_size}:{middle}]), tuple(sizes[{middle}:{last}]), sizes[{last}]"
    return f"reinterpret(operands[{index}], {layout})"


def empty_slot(tensor: torch.Tensor, first_size: int) -> str:
    """A new tensor like this one. Its shape and strides follow each other among the sizes."""
    middle, last = first_size + tensor.ndim, first_size + 2 * tensor.ndim
    layout = f"sizes[{first_size}:{middle}], sizes[{middle}:{last}]"
    return f"torch.empty_strided({layout}, dtype={tensor.dtype}, device='{tensor.device}')"


def is_uninitialized(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _ALLOCATIONS


def call_source(function: Any, node: Node, source_of: Callable[[Node], str], script: Script) -> str:
    """Python that calls `function` on the node's arguments."""
    return script.refer(function) + _arguments_source(node, source_of, script)


def _arguments_source(node: Node, source_of: Callable[[Node], str], script: Script) -> str:
    def spell(item: Any) -> str:
        if isinstance(item, Node):
            return script.refer(item.meta["object"]) if "object" in item.meta else source_of(item)
        if isinstance(item, list | tuple):
            items = "".join(f"{spell(each)}, " for each in item)
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{key!r}: {spell(value)}' for key, value in item.items())}}}"
        return script.refer(item)

    keywords = f", **{spell(node.kwargs)}" if node.kwargs else ""
    return f"(*{spell(node.args)}{keywords})"


def callee(
    function: Any, node: Node, slots: dict[Node, str], picked: Iterable[int | str]
) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """`function` on the node's arguments, as a function from operands and sizes to some results.

    Its argument `op` takes the place of `function`.
    """
    script = Script(reinterpret=reinterpret)
    script.assign(
        "result", "op" + _arguments_source(node, slots.__getitem__, script), is_pure=False
    )
    has_parts = isinstance(example(node), list | tuple | dict)
    results = ", ".join(f"result[{key!r}]" if has_parts else "result" for key in picked)
    return script.function(f"operands, sizes, op={script.refer(function)}", f"[{results}]")
