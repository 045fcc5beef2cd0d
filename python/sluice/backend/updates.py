"""Finds the writes that change part of an input, so that they are made in the input itself.

AOTAutograd turns each write into an op that gives a whole new tensor, and ends the graph with a
`copy_` of the last of those into the input.
"""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sluice.backend.higher_order import mutated_operands
from sluice.backend.layouts import VIEW_SCATTERS, base_of, example, is_plain, may_overlap, readers

aten = torch.ops.aten

_REARRANGING = "view _unsafe_view permute t transpose squeeze unsqueeze alias detach clone"
_INDEXED_WRITES = "index_put _unsafe_index_put index_fill scatter scatter_add scatter_reduce"
_KEEP_MEMORY = {getattr(aten, name) for name in f"{_REARRANGING} {_INDEXED_WRITES}".split()}


def update_inputs_in_place(graph: Graph, may_return_inputs: bool) -> None:
    """Marks those writes, and follows each by a `copy_` into the input if its old value is dead.

    So the input is up to date wherever a region ends. What a forward pass saves for the backward
    one may not become an alias of an input, which `may_return_inputs` rules out.
    """
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for final in graph.find_nodes(op="call_function", target=aten.copy_.default):
        holder, last = final.args[:2]
        states = list(_states_before(last))
        if holder.op != "placeholder" or holder not in states:
            continue
        if not is_plain(example(holder)) or may_overlap(example(holder)):
            continue
        for state in states:
            _mark(state, positions)
        for state in reversed(states[:-1]):
            is_returned = any(reader.op == "output" for reader in readers(state))
            if (
                _lie_alike(example(state), example(holder))
                and base_of(state, positions) is not holder
                and all(positions[x] <= positions[state] for x in readers(holder, but=final))
                and (not is_returned or (may_return_inputs and state is last))
            ):
                holder = _copy_after(state, holder)
                positions[holder] = positions[state]
        final.update_arg(0, holder)
        if final.args[1] is holder:
            final.replace_all_uses_with(holder)
            graph.erase_node(final)


def updates_input(node: Node) -> bool:
    return node.meta.get("updates_input", False)


def _earlier_state(node: Node) -> Node | None:
    """The argument that the node only rearranges, or changes a part of."""
    if node.target is operator.getitem:
        return mutated_operands(node.args[0]).get(node.args[1])
    if node.target is aten.copy.default:
        earlier = node.args[1]
        return earlier if _lie_alike(example(earlier), example(node)) else None
    if node.target is aten.index_put.default and any(
        index is not None and example(index).dtype == torch.bool for index in node.args[1]
    ):
        return None
    is_known = getattr(node.target, "overloadpacket", None) in _KEEP_MEMORY
    keeps_memory = node.target in VIEW_SCATTERS or (is_known and node.target is not aten.view.dtype)
    return node.args[0] if keeps_memory else None


def _states_before(node: Node | None) -> Iterator[Node]:
    while node is not None:
        yield node
        node = _earlier_state(node)


def _mark(node: Node, nodes: dict[Node, int]) -> None:
    """`x[1][2] = y` scatters into a view of `x`, and then scatters that view into `x`."""
    if node.target not in VIEW_SCATTERS:
        return
    node.meta["updates_input"] = True
    inner = next((x for x in _states_before(node.args[1]) if x.target in VIEW_SCATTERS), None)
    if inner is not None and base_of(inner.args[0], nodes) is base_of(node.args[0], nodes):
        _mark(inner, nodes)


def _lie_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    def layout(x: torch.Tensor) -> tuple[int, ...]:
        return (*x.shape, *x.stride(), x.storage_offset())

    return (a.dtype, a.device) == (b.dtype, b.device) and statically_known_true(
        sym_eq(layout(a), layout(b))
    )


def _copy_after(state: Node, holder: Node) -> Node:
    with state.graph.inserting_after(state):
        copy = state.graph.call_function(aten.copy_.default, (holder, state))
    copy.meta["val"] = example(holder)
    state.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy
