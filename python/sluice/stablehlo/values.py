"""StableHLO's tensors. Transposes and broadcasts stay pending until an op needs them done, so a
channels-last network or an einsum reaches the compiler without the copies that it spells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from sluice.stablehlo.layers import pointwise
from sluice.stablehlo.nodes import Graph, Node, Shape

# For each axis of a node, the axis of a tensor that it is. None stands for a spare one of size 1.
Frame = Sequence[int | None]


@dataclass(frozen=True)
class Value:
    graph: Graph
    node: Node
    frame: tuple[int | None, ...]  # Along the axes that it lacks, the tensor repeats.
    shape: Shape

    @staticmethod
    def of(graph: Graph, node: Node) -> "Value":
        return Value(graph, node, (), ()).like(node, range(len(node.shape)), node.shape)

    def like(self, node: Node, frame: Frame, shape: Sequence[int]) -> "Value":
        """Another value of the same graph."""
        axes = (axis if size != 1 else None for axis, size in zip(frame, node.shape, strict=True))
        return Value(self.graph, node, tuple(axes), tuple(shape))

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> list[int]:
        """Those along which it may vary, in the node's order."""
        return [axis for axis in self.frame if axis is not None]

    def moved(self, places: Any, shape: Sequence[int]) -> "Value":
        """Axis i becomes axis places[i] of `shape`."""
        return self.like(self.node, [a if a is None else places[a] for a in self.frame], shape)

    def sizes(self, frame: Frame) -> list[int]:
        return [1 if axis is None else self.shape[axis] for axis in frame]

    def arranged(self, frame: Frame) -> Node:
        """With size 1 wherever it repeats."""
        node, own = self.node, self.frame
        wanted = [axis if axis in own else None for axis in frame]
        if [axis for axis in wanted if axis is not None] != self.axes:
            if len(own) != len(wanted):
                own = (*[None] * wanted.count(None), *self.axes)
                node = self.graph.reshape(node, self.sizes(own))
            spare = (index for index, axis in enumerate(own) if axis is None)
            order = [next(spare) if axis is None else own.index(axis) for axis in wanted]
            node = self.graph.add("Transpose", [node], self.sizes(wanted), perm=order)
        return self.graph.reshape(node, self.sizes(wanted))

    def dense(self, frame: Frame | None = None) -> Node:
        frame = range(self.rank) if frame is None else frame
        node, sizes = self.arranged(frame), self.sizes(frame)
        return node if list(node.shape) == sizes else self.graph.add("Expand", [node, sizes], sizes)

    def varying_along(self, axes: Sequence[int]) -> "Value":
        """The same tensor, with a node that has these axes in full."""
        missing = [axis for axis in axes if axis not in self.frame]
        frame = (*missing, *self.frame)
        return Value(self.graph, self.dense(frame), frame, self.shape)

    def reshaped(self, shape: Sequence[int]) -> "Value":
        old, new = ([a for a, size in enumerate(s) if size != 1] for s in (self.shape, shape))
        if not self.axes or self.sizes(old) == [shape[axis] for axis in new]:
            return self.moved(dict(zip(old, new, strict=False)), shape)
        return Value.of(self.graph, self.graph.reshape(self.dense(), shape))

    def cast(self, dtype: Any) -> "Value":
        if self.dtype == dtype:
            return self
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        node = self.graph.add("Cast", [self.node], self.node.shape, dtype, to=to)
        return self.like(node, self.frame, self.shape)

    def scalar(self, number: float, dtype: Any = None) -> "Value":
        return Value.of(self.graph, self.graph.constant(number, dtype or self.dtype))

    def iota(self, axis: int, shape: Sequence[int]) -> "Value":
        return self.like(self.graph.constant(np.arange(shape[axis])), [axis], shape)

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> "Value":
        """With a negative step, a stop of -1 is before the first element."""
        size = len(range(start, stop, step))
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if axis not in self.frame or (size, step) == (self.shape[axis], 1):
            return self.like(self.node, self.frame, shape)
        stop = stop if stop >= 0 else -self.shape[axis] - 1
        bounds = [[start], [stop], [self.frame.index(axis)], [step]]
        sizes = [1 if a is None else shape[a] for a in self.frame]
        return self.like(self.graph.add("Slice", [self.node, *bounds], sizes), self.frame, shape)

    def flipped(self, axes: Sequence[int]) -> "Value":
        for axis in axes:
            self = self.sliced(axis, self.shape[axis] - 1, -1, -1)
        return self


def apply(op: str, *operands: "Value | float") -> Value:
    """An element-wise op of ONNX, on operands of one shape or of none. A number takes the type of
    the last tensor."""
    last = next(x for x in reversed(operands) if isinstance(x, Value))
    values = [x if isinstance(x, Value) else last.scalar(x) for x in operands]
    leader = max(values, key=lambda x: (len(x.axes), x.node.data is None, math.prod(x.node.shape)))
    varying = {axis for x in values for axis in x.axes}
    frame = leader.frame
    if not varying <= set(frame):
        frame = _with_axes(frame, varying)
    nodes = (x.arranged(frame if x.axes or x is leader else ()) for x in values)
    node = pointwise(last.graph, op, *nodes)
    if not node.shape:
        frame = ()
    return last.like(node, frame, max((x.shape for x in values), key=len))


def _with_axes(frame: Frame, axes: set[int]) -> tuple[int | None, ...]:
    """Spare places that a reduction left take the axes back."""
    missing = sorted(axes - set(frame))
    if frame.count(None) < len(missing):
        return tuple(sorted(axes))
    return tuple(missing.pop() if axis is None and missing else axis for axis in reversed(frame))[
        ::-1
    ]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    leader = max(parts, key=lambda x: (x.node.data is None, len(x.axes)))
    if len(parts) == 1:
        return leader
    shape = list(leader.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    is_whole = axis in leader.frame and math.prod(leader.node.shape) == math.prod(leader.shape)
    frame: Frame = leader.frame if is_whole else range(leader.rank)
    sizes = [1 if a is None else shape[a] for a in frame]
    nodes = [part.dense(frame) for part in parts]
    return leader.like(
        leader.graph.add("Concat", nodes, sizes, axis=frame.index(axis)), frame, shape
    )


def pad(
    x: Value, filler: Value, low: Sequence[int], high: Sequence[int], gaps: Sequence[int]
) -> Value:
    def filled(like: Value, axis: int, size: int) -> Value:
        return filler.moved({}, (*like.shape[:axis], max(size, 0), *like.shape[axis + 1 :]))

    for axis, (before, after, gap) in enumerate(zip(low, high, gaps, strict=True)):
        outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if gap and size > 1:
            x = x.reshaped((*outer, size, 1, *inner))
            x = concatenate([x, filled(x, axis + 1, gap)], axis + 1)
            x = x.reshaped((*outer, size * (gap + 1), *inner))
            x = x.sliced(axis, 0, x.shape[axis] - gap)
        x = concatenate([filled(x, axis, before), x, filled(x, axis, after)], axis)
        x = x.sliced(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x
