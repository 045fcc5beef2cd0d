"""Corrects and shrinks what a forward pass saves for the backward one."""

import math

import torch
from torch.fx import Graph, Node

from sluice.backend.layouts import eager_example, example, is_view

aten = torch.ops.aten


def drop_aliases(joint: Graph) -> None:
    """Autograd detaches the results that it saves, and the partitioner recomputes none of those."""
    for op in (aten.alias.default, aten.detach.default):
        for node in joint.find_nodes(op="call_function", target=op):
            if not _is_returned(node):
                node.replace_all_uses_with(node.args[0])
                joint.erase_node(node)


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in node.users)


def widen_attention_sums(joint: Graph) -> None:
    """PyTorch traces them as float32 on the CPU, even where its kernel gives float64."""
    attend = aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in joint.find_nodes(op="call_function", target=attend):
        result, sums = example(node)
        if result.dtype == torch.float64:
            node.meta["val"] = (result, sums.double())
            for user in node.users:
                user.meta["val"] = example(node)[user.args[1]]


def narrow_pool_positions(joint: Graph) -> None:
    """Passes a max pool's int64 positions through a narrow type, for the partitioner to save."""
    backward = aten.max_pool2d_with_indices_backward.default
    for node in joint.find_nodes(op="call_function", target=backward):
        pixels = math.prod(example(node).shape[-2:])
        if not isinstance(pixels, int) or pixels >= 2**31:
            continue
        positions = node.args[-1]
        with joint.inserting_after(positions):
            narrow = _cast(positions, torch.int16 if pixels < 2**15 else torch.int32, positions)
        with joint.inserting_before(node):
            node.replace_input_with(positions, _cast(narrow, torch.int64, node))


def _cast(source: Node, dtype: torch.dtype, neighbour: Node) -> Node:
    node = source.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
    node.meta = {**neighbour.meta, "val": example(source).to(dtype)}
    node.meta["eager_val"] = eager_example(source).to(dtype)
    node.meta.pop("tensor_meta", None)
    return node
