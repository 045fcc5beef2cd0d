"""Reductions, pools and sorts. A region of several ops is known by its results for a few values."""

import math
from typing import Any

import numpy as np

from sluice.stablehlo.call import Call, converts
from sluice.stablehlo.ops.pointwise import FUNCTIONS
from sluice.stablehlo.values import Frame, Value, apply, pad

REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
ON_BOOLEANS = {"or": "Max", "add": "Max", "maximum": "Max"}
ON_BOOLEANS |= {"and": "Min", "multiply": "Min", "minimum": "Min"}
# The values and positions that argmax and argmin pick from the pairs in `arg_reduce`.
EXTREMES = {"Max": [[1, 1, 1, 1], [2, 1, 1, 1]], "Min": [[0, 0, 1, 1], [1, 2, 1, 1]]}


def is_identity(start: Value, reduction: str) -> bool:
    lowest: float
    highest: float
    if start.dtype.kind in "iu":
        lowest, highest = np.iinfo(start.dtype).min, np.iinfo(start.dtype).max
    else:
        lowest, highest = (0, 1) if start.dtype == bool else (-math.inf, math.inf)
    return start.node.number == {"Sum": 0, "Prod": 1, "Max": lowest, "Min": highest}[reduction]


def reduction_of(call: Call) -> str:
    reduction = (ON_BOOLEANS if call[0].dtype == bool else REDUCTIONS).get(call.combiner())
    if reduction is None:
        call.refuse("it must add, multiply, or take the larger or smaller of two values")
    return reduction


def reduced(x: Value, op: str, axes: list[int]) -> Value:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    x = x.varying_along(axes)
    own = sorted(x.frame.index(axis) for axis in axes)
    sizes = [1 if index in own else size for index, size in enumerate(x.node.shape)]
    if op.startswith("Arg"):
        node = x.graph.add(op, [x.node], sizes, np.int64, axis=own[0])
    else:
        node = x.graph.add(op, [x.node, own], sizes) if own else x.node
    return x.like(node, [kept.index(a) if a in kept else None for a in x.frame], x.sizes(kept))


def results_for(call: Call, *arguments: tuple[Value, list[int]]) -> list[list[int] | None]:
    """What the op's region gives, for arguments of the types of some values."""
    given = [call.constant(numbers, like.dtype) for like, numbers in arguments]
    nodes = [result.dense() for result in call.run(call.op.regions[0], given)]
    return [None if node.data is None else node.data.tolist() for node in nodes]


def arg_reduce(call: Call) -> list[Value]:
    x, places, (axis, *more) = call[0], call[1], call.ints("dimensions")
    counts = set(places.axes) <= {axis} and np.array_equal(
        np.ravel(places.node.data), range(x.shape[axis])
    )
    if len(call.operands) == 4 and counts and not more:
        firsts = (x, [0, 1, 1, 1]), (places, [1, 1, 1, 2])
        seconds = (x, [1, 0, 1, 1]), (places, [2, 2, 2, 1])
        found = results_for(call, *firsts, *seconds)
        numbers = x.cast("int32") if x.dtype == bool else x
        for extreme, expected in EXTREMES.items():
            if found == expected:
                return [
                    reduced(numbers, f"Reduce{extreme}", [axis]).cast(x.dtype),
                    reduced(numbers, f"Arg{extreme}", [axis]).cast(places.dtype),
                ]
    call.refuse("of reductions over several tensors, only argmax and argmin are supported")


@converts("reduce")
def reduce(call: Call) -> Value | list[Value]:
    if len(call.operands) > 2:
        return arg_reduce(call)
    x, start, reduction = call[0], call[1], reduction_of(call)
    numbers = x.cast("int32" if x.dtype == bool else call.dtype)
    result = reduced(numbers, f"Reduce{reduction}", call.ints("dimensions")).cast(call.dtype)
    if is_identity(start, reduction):
        return result
    return FUNCTIONS[call.combiner()](result, start.cast(call.dtype))


@converts("reduce_window")
def reduce_window(call: Call) -> Value:
    x, reduction = call[0], reduction_of(call)
    if reduction == "Prod" or not is_identity(call[1], reduction):
        call.refuse("it must be a sum that starts from 0, or a plain maximum or minimum")
    ones = [1] * x.rank
    kernel, strides, gaps, dilations = (
        call.ints(name, ones)
        for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    )
    pads = [tuple(pair) for pair in call.ints("padding", [(0, 0)] * x.rank)]
    if gaps != ones or any(
        not 0 <= n < k for k, pair in zip(kernel, pads, strict=True) for n in pair
    ):
        low, high = zip(*pads, strict=True)
        x, pads = pad(x, call[1], low, high, [gap - 1 for gap in gaps]), [(0, 0)] * x.rank
    sliding = [axis for axis in range(x.rank) if kernel[axis] > 1 or strides[axis] > 1]
    if not sliding:
        return x

    axis, last = sliding[0], x.shape[sliding[0]] - 1
    is_running = kernel[axis] == last + 1 and pads[axis] in ((last, 0), (0, last))
    if reduction == "Sum" and sliding == [axis] and is_running and strides == dilations == ones:
        node = x.graph.add("CumSum", [x.dense(), axis], x.shape, reverse=int(pads[axis][0] == 0))
        return Value.of(x.graph, node)

    still: Frame = [None, None, *(axis for axis in range(x.rank) if axis not in sliding)]
    channels: Frame = [still[min(2, len(still) - 2)], still[-1]]
    spatial = [axis for axis in range(x.rank) if axis not in channels]
    frame = [*channels, *spatial]
    window: dict[str, Any] = {
        "kernel_shape": [kernel[a] for a in spatial],
        "strides": [strides[a] for a in spatial],
        "dilations": [dilations[a] for a in spatial],
        "pads": [pads[a][side] for side in (0, 1) for a in spatial],
    }
    if reduction == "Sum":
        window["count_include_pad"] = 1
    x = x if x.dtype.kind == "f" else x.cast("float32")
    image = (apply("Neg", x) if reduction == "Min" else x).dense(frame)
    sizes = [1 if a is None else call.shape[a] for a in frame]
    node = x.graph.add("AveragePool" if reduction == "Sum" else "MaxPool", [image], sizes, **window)
    result = x.like(node, frame, call.shape)
    if reduction != "Max":
        result = apply("Mul", result, math.prod(kernel) if reduction == "Sum" else -1)
    return (result if call.dtype.kind == "f" else apply("Round", result)).cast(call.dtype)


def best(keys: Value, others: list[Value], axis: int, count: int, largest: bool) -> list[Value]:
    """The first `count` of each tensor in the order of the keys. Ties keep their order."""
    graph, shape = keys.graph, (*keys.shape[:axis], count, *keys.shape[axis + 1 :])
    order = graph.add(
        "TopK", [keys.dense(), [count]], shape, np.int64, axis=axis, largest=int(largest)
    )
    nodes = (graph.add("GatherElements", [x.dense(), order], shape, axis=axis) for x in others)
    return [Value.of(graph, node) for node in (order, *nodes)]


@converts("chlo.top_k")
def top_k(call: Call) -> list[Value]:
    order, values = best(call[0], [call[0]], call[0].rank - 1, call.shape[-1], largest=True)
    return [values, order.cast("int32")]


@converts("sort")
def sort(call: Call) -> list[Value]:
    keys, *others = call.operands
    lowest = 0 if keys.dtype.kind == "u" else -3
    arguments = [(keys, [1, 2, 1, 1, lowest]), (keys, [2, 1, 1, 1, 1])]
    for other in others:
        arguments += [(other, [0, 0, 0, 1, 0]), (other, [0, 0, 1, 0, 0])]
    (found,) = results_for(call, *arguments)
    if found not in ([1, 0, 0, 0, 1], [0, 1, 0, 0, 0]):
        call.refuse("it must sort by its first operand alone, rising or falling")
    axis = (
        call.attribute("dimension").value if "dimension" in call.op.attributes else -1
    ) % keys.rank
    return best(keys, call.operands, axis, keys.shape[axis], largest=found == [0, 1, 0, 0, 0])[1:]
