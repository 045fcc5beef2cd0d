"""Ops whose arguments are graphs or other ops: control flow, and wrappers of ops that mutate.

Loops and branches in Python run the first kind, on compiled graphs. The second kind would copy
what it is about to change, so a region runs the op inside it instead.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
from torch._higher_order_ops.scan import generic_scan
from torch._higher_order_ops.while_loop import while_loop_stack_output_op
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_unflatten

from sluice._native import InputError
from sluice.backend.layouts import example, hint, span

hops = torch.ops.higher_order

_DENSE = torch._C.DispatchKey.CompositeExplicitAutograd
# How each runs. PyTorch's own first three refuse the dispatch mode of a graph's first call.
_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    hops.invoke_subgraph: lambda graph, _name, *operands: graph(*operands),
    hops.cond: lambda holds, then, otherwise, operands: (then if holds else otherwise)(*operands),
    hops.scan: lambda step, first, xs, others: generic_scan(step, first, xs, 0, others),
    **{
        op: op.py_kernels[_DENSE]
        for op in (hops.map_impl, hops.while_loop, while_loop_stack_output_op)
    },
}
_FUNCTIONALIZED = auto_functionalize.auto_functionalized_v2
_TRITON = triton_kernel_wrap.triton_kernel_wrapper_functional


@dataclass
class Subprogram:
    """A compiled graph that is an argument of control flow."""

    function: Callable[..., Any]
    is_recordable: bool  # In its caller's CUDA graph.
    returns_arguments: bool


def wrapped_op(node: Node) -> Any:
    """The op that does the node's work."""
    wrappers = ("auto_functionalized", "auto_functionalized_v2", "with_effects")
    if not isinstance(node.target, HigherOrderOperator) or node.target.name() not in wrappers:
        return node.target
    return next(x for x in node.args if isinstance(x, torch._ops.OperatorBase))


def is_control_flow(node: Node) -> bool:
    op = wrapped_op(node)
    return op in _CONTROL_FLOW and node.target in (op, _FUNCTIONALIZED)


def subprograms(node: Node) -> list[Subprogram]:
    return [x.meta["subprogram"] for x in node.all_input_nodes if "subprogram" in x.meta]


def may_run_in_region(node: Node) -> bool:
    """A region's results are tensors of their own, so one that is an argument would be copied."""
    if is_control_flow(node):
        return not any(each.returns_arguments for each in subprograms(node))
    return node.target in (_FUNCTIONALIZED, _TRITON)


def is_recordable(node: Node) -> bool:
    """Whether it only launches kernels, and the same ones at each call."""
    is_plain_call = is_control_flow(node) and wrapped_op(node) is hops.invoke_subgraph
    return node.target is _TRITON or (is_plain_call and subprograms(node)[0].is_recordable)


def name_of(node: Node) -> str:
    if node.target is _TRITON:
        kernel = triton_kernel_wrap.get_kernel(node.kwargs["kernel_idx"])
        return f"triton.{getattr(kernel, 'base_fn', kernel.fn).__name__}"
    return str(wrapped_op(node))


def mutated_operands(node: Node) -> dict[Any, Node]:
    """The operands that the op inside changes, by their keys among the node's results."""
    if node.target is _TRITON:
        return {name: node.kwargs["kwargs"][name] for name in example(node)}
    if node.target is not _FUNCTIONALIZED or not (bases := node.kwargs.get("_all_bases")):
        return {}
    return dict(enumerate(bases, len(example(node)) - len(bases)))


def function_of(node: Node, in_place: bool) -> Callable[..., Any]:
    """What to call on the node's arguments. If `in_place`, it changes the `mutated_operands`."""
    op = _CONTROL_FLOW.get(wrapped_op(node), wrapped_op(node))
    if node.target is _FUNCTIONALIZED:
        return partial(_call_mutating, op, in_place)
    if node.target is _TRITON and in_place:
        return _launch_triton
    return op if node.target is wrapped_op(node) else node.target


def place_views_from_their_bases(graph: Graph) -> None:
    """Tracing places the views that an op mutates from the start of a storage, even its slices.

    A base may start elsewhere at each call, or lie in the arena.
    """
    for node in graph.find_nodes(op="call_function", target=_FUNCTIONALIZED):
        given = node.kwargs
        for key, index in given.items():
            if not key.endswith("_base_index") or index is None:
                continue
            view, base = key.removesuffix("_base_index"), example(given["_all_bases"][index])
            if f"{view}_storage_offset" in given:
                _subtract(node, f"{view}_storage_offset", base.storage_offset())
                _check_inside(node, view, base)
            elif f"{view}_slice_dim" in given:
                skipped = base.storage_offset() // base.stride(given[f"{view}_slice_dim"])
                _subtract(node, f"{view}_slice_start", skipped)
                _subtract(node, f"{view}_slice_end", skipped)


def _check_inside(node: Node, view: str, base: torch.Tensor) -> None:
    """An in-place op may change its input's traced layout, which older views know nothing of."""
    shape, strides, offset = (
        map_arg(node.kwargs[f"{view}_{part}"], example)
        for part in ("size", "stride", "storage_offset")
    )
    room = span(base.shape, base.stride())
    if 0 not in map(hint, shape) and not 0 <= hint(offset) <= hint(room - span(shape, strides)):
        raise InputError(
            f"PyTorch has lost the place of a view that {name_of(node)} changes; "
            "take the view after the last write to its tensor"
        )


def _subtract(node: Node, key: str, amount: int | torch.SymInt) -> None:
    """A program computes a symbolic number from its example, so its node needs no operands."""
    difference = map_arg(node.kwargs[key], example) - amount
    if isinstance(difference, torch.SymInt):
        with node.graph.inserting_before(node):
            number = node.graph.call_function(torch.sym_int)
        number.meta["val"], difference = difference, number
    node.update_kwarg(key, difference)


def _call_mutating(
    function: Callable[..., Any], in_place: bool, op: Any, /, **given: Any
) -> tuple[Any, ...]:
    bases = given.pop("_all_bases", [])
    for key in given:
        index = given.get(key.removesuffix("storage_offset") + "base_index")
        if key.endswith("_storage_offset") and index is not None:
            given[key] += bases[index].storage_offset()
    copied = () if in_place else tuple(range(len(bases)))
    if isinstance(op, torch._ops.OpOverload):
        return _FUNCTIONALIZED.py_kernels[_DENSE](op, copied, _all_bases=bases, **given)

    schema = tree_unflatten([], given.pop("_op_schema")).schema
    with_views = auto_functionalize._generate_new_op_kwargs_from_bases
    is_out = {"_is_out": False} if "_is_out" in inspect.signature(with_views).parameters else {}
    given, bases = with_views(schema, given, bases, copied, **is_out)
    flat = [given[argument.name] for argument in schema.arguments]
    args, kwargs = tree_unflatten(flat, schema.tree_spec) if schema.tree_spec else (flat, {})
    result = function(*args, **kwargs)
    return (*result, *bases) if isinstance(result, tuple) else (result, *bases)


def _launch_triton(
    *, tensors_to_clone: list[str], tensor_bases: Any = None, **launch: Any
) -> dict[str, Any]:
    """The two named arguments tell PyTorch how to copy what the kernel changes."""
    triton_kernel_wrap.triton_kernel_wrapper_mutation.py_kernels[_DENSE](**launch)
    return launch["kwargs"]
