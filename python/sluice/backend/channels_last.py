"""Keeps a training step's images channels-last, as convolution kernels want them.

The IR has no layouts of its own. The example values decide how tensors lie where the forward graph
saves them and where the backward graph calls a library, so those are what this pass changes.
"""

import operator

import torch
from torch.fx import Graph, Node

from sluice.backend.aten import CONVERTERS
from sluice.backend.calls import argument
from sluice.backend.layouts import example, is_view

aten = torch.ops.aten


def prefer_channels_last(joint: Graph) -> None:
    """Changes only tensors inside the joint graph, so the caller sees eager's strides."""
    convolutions = joint.find_nodes(op="call_function", target=aten.convolution.default)
    # One convolution gains less than the transposes cost, and grouped ones may lose.
    if len(convolutions) < 2 or any(argument(node, "groups") != 1 for node in convolutions):
        return
    # Spreads from the convolutions, so that attention's 4-D tensors, say, are left alone.
    pending, seen = list(convolutions), set(convolutions)
    while pending:
        node = pending.pop()
        producer = node.args[0] if node.target is operator.getitem else node
        if not _takes_any_layout(producer):
            continue
        if _is_image(node) and all(map(_takes_any_layout, node.users)):
            _restride(node)
        if _is_image(node) or isinstance(example(node), tuple):
            neighbours = {*node.all_input_nodes, *node.users} - seen
            pending += neighbours
            seen |= neighbours


def _is_image(node: Node) -> bool:
    value = example(node)
    return (
        isinstance(value, torch.Tensor)
        and value.ndim == 4
        and not value._has_symbolic_sizes_strides
    )


def _takes_any_layout(node: Node) -> bool:
    if node.target is aten.convolution_backward.default:
        return True
    reads_memory_order = is_view(node) or node.target is aten.as_strided_scatter.default
    return node.target in CONVERTERS and not reads_memory_order


def _restride(node: Node) -> None:
    image = torch.empty_like(example(node), memory_format=torch.channels_last)
    node.meta["eager_val"], node.meta["val"] = example(node), image
    if node.target is operator.getitem:
        producer, index = node.args
        results = list(example(producer))
        results[index] = image
        producer.meta["val"] = tuple(results)
