"""Tells attention when its mask is causal, so that the kernel skips half of the scores.

Models that pass `is_causal` in eager build a mask instead while they are traced, since they can't
look at their padding then.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sluice.backend.calls import LIBRARY_OPS, argument, is_random
from sluice.backend.layouts import example

aten = torch.ops.aten

# What PyTorch makes of False for cuDNN, in float16 and bfloat16. For other kernels it is -inf.
_CUDNN_FILLS = (-65504, -65536)
_VIEWS = (aten.alias, aten.expand, aten.slice, aten.unsqueeze, aten.view, aten._unsafe_view)
_KEY, _QUERY = -1, -2


def mark_causal_attention(graph: Graph) -> None:
    """A mask that says no more than `is_causal` is dropped, and so is one that hides nothing."""
    constants = _Constants(graph)
    for node in list(graph.nodes):
        if node.target not in LIBRARY_OPS or argument(node, "is_causal") is not False:
            continue
        name = "attn_bias" if argument(node, "attn_bias") else "attn_mask"
        if not (mask := argument(node, name)):
            continue
        sizes = [example(argument(node, one)).shape[-2] for one in ("query", "key")]
        fills = (-math.inf, *(_CUDNN_FILLS if "cudnn" in str(node.target) else ()))
        with unset_fake_temporarily():
            is_causal, says_more = _meaning(_parts(mask, fills, constants), sizes, constants)
        # The fused kernels take both, but the op that chooses among them may not.
        if says_more and node.target is aten.scaled_dot_product_attention.default:
            continue
        if is_causal:
            _set_argument(node, "is_causal", True)
        if not says_more:
            _set_argument(node, name, None)
            for source in reversed(_ancestry(mask)):
                if not source.users and not source.is_impure():
                    graph.erase_node(source)


class _Constants:
    """The nodes that depend on no input, and what they say."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: set[Node] = set()
        for node in graph.nodes:
            if self.nodes.issuperset(node.all_input_nodes) and _is_repeatable(node):
                self.nodes.add(node)
        self.meaning = cache(_meaning_of_constant)  # Layers share their mask.

    def scalar(self, node: Node) -> float | None:
        return _evaluate(node).item() if node in self.nodes and example(node).ndim == 0 else None


def _is_repeatable(node: Node) -> bool:
    if node.op == "get_attr":  # A literal, as in `mask[row] = True`.
        return all(user.target is aten.lift_fresh_copy.default for user in node.users)
    return getattr(node.target, "namespace", "") == "aten" and not (
        is_random(node.target) or node.target in LIBRARY_OPS or "empty" in str(node.target)
    )


def _evaluate(node: Node) -> torch.Tensor:
    graph, copies = Graph(), dict[Node, Node]()
    for source in _ancestry(node):
        copies[source] = graph.node_copy(source, copies.__getitem__)
    graph.output(copies[node])
    return Interpreter(node.graph.owning_module, graph=graph).run()


def _ancestry(node: Node) -> list[Node]:
    """The node and all that it depends on, in the graph's order."""
    found, pending = {node}, [node]
    while pending:
        sources = set(pending.pop().all_input_nodes) - found
        found |= sources
        pending += sources
    return sorted(found)


def _meaning(parts: Iterator[Node], sizes: list[Any], constants: _Constants) -> tuple[bool, bool]:
    """Whether the mask hides all later keys, and whether it does anything else."""
    length = sizes[0] if _are_equal(*sizes) else None
    meanings = []
    for part in parts:
        if length is not None and _compares_positions(part, length):
            meanings.append((True, False))
        elif part in constants.nodes:
            meanings.append(constants.meaning(part, length if isinstance(length, int) else None))
        else:
            meanings.append((False, True))
    is_causal, says_more = map(any, zip(*meanings, strict=True))
    return is_causal, says_more


def _meaning_of_constant(node: Node, length: int | None) -> tuple[bool, bool]:
    mask = _evaluate(node)
    is_bias = mask.is_floating_point()
    untouched = mask == 0 if is_bias else mask
    if length is None:
        return False, not untouched.all()

    is_later = torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)
    shown = mask = mask.expand(*mask.shape[:-2], length, length)
    if is_bias:  # A finite one hides a key only beside another that it shows.
        shown = (mask > max(_CUDNN_FILLS)) | mask.diagonal(0, _QUERY, _KEY).ne(0).unsqueeze(_KEY)
    is_causal = not (shown & is_later).any()
    return is_causal, not (untouched | is_later if is_causal else untouched).all()


def _parts(mask: Node, fills: tuple[float, ...], constants: _Constants) -> Iterator[Node]:
    """The tensors, of bias or of booleans, that must all show a key for the mask to show it."""
    mask = _without_copies(mask)
    if mask.target is aten.bitwise_and.Tensor:
        for operand in mask.args:
            yield from _parts(operand, fills, constants)
    elif (
        mask.target is aten.where.self
        and constants.scalar(mask.args[1]) == 0
        and constants.scalar(mask.args[2]) in fills
    ):
        yield from _parts(mask.args[0], fills, constants)
    else:
        yield mask


def _without_copies(node: Node) -> Node:
    """Looks through the ops that leave each query and key in its place."""
    while getattr(node.target, "overloadpacket", None) in (*_VIEWS, aten.clone):
        source = node.args[0]
        if node.target is aten.slice.Tensor and argument(node, "start") not in (0, None):
            break
        # The efficient kernel wants rows that are padded to 16 bytes.
        if source.target is aten.constant_pad_nd.default and not any(source.args[1][::2]):
            is_unpadded = _are_equal(example(node).shape, example(source.args[0]).shape)
            if is_unpadded and argument(node, "step") == 1:
                source = source.args[0]
        if not _are_equal(example(node).shape[-2:], example(source).shape[-2:]):
            break
        node = source
    return node


def _compares_positions(node: Node, length: Any) -> bool:
    """Whether it is `key <= query`, which can be told even if the length varies."""
    axes = {aten.le.Tensor: (_KEY, _QUERY), aten.ge.Tensor: (_QUERY, _KEY)}.get(node.target)
    return axes is not None and all(map(_counts_along, node.args, axes, (length, length)))


def _counts_along(node: Node, axis: int, length: Any) -> bool:
    """Whether each element is its own index along that axis."""
    view = example(node)
    is_exact = view.dtype in (torch.int32, torch.int64)
    if not (is_exact and view.ndim >= -axis and _are_equal(view.shape[axis], length)):
        return False
    while _are_equal(example(node).numel(), length):
        adds_nothing = node.target is aten.add.Tensor and node.args[1] == 0
        if not adds_nothing and getattr(node.target, "overloadpacket", None) not in _VIEWS:
            return node.target is aten.arange.default
        node = node.args[0]
    return False


def _are_equal(one: Any, other: Any) -> bool:
    return statically_known_true(sym_eq(one, other))


def _set_argument(node: Node, name: str, value: Any) -> None:
    position = [declared.name for declared in node.target._schema.arguments].index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)
