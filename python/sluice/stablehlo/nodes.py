"""The ONNX model that is being made, as nodes that know their shapes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from sluice._native import UnsupportedError

Shape = tuple[int, ...]

OPSET = 21
VIEWS = ("Expand", "Reshape", "Transpose")  # They leave an op's own name to its real work.
LARGEST_FOLDED = 1 << 16  # In elements, unless an operand is as large.
MOST_CONSTANT_BYTES = 2040 << 20  # A ModelProto ends at 2 GiB.


@dataclass(eq=False, repr=False)
class Node:
    op: str  # ONNX's, or "Input" or "Constant".
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    data: Any = None  # Of a constant.

    @property
    def number(self) -> Any:
        """The value of a constant with one element, or else None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None


def _as_proto(node: Node, inputs: Sequence[str], output: str, name: str = "") -> Any:
    # Of TopK, only the positions are ever used.
    outputs = [output + "values", output] if node.op == "TopK" else [output]
    return helper.make_node(node.op, inputs, outputs, name, **node.attributes)


def evaluate(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    named = {f"x{index}": x for index, x in enumerate(operands)}
    evaluator = ReferenceEvaluator(_as_proto(node, list(named), "y"), opsets={"": OPSET})
    with np.errstate(all="ignore"):
        return np.asarray(evaluator.run(["y"], named)[0], node.dtype)


class Graph:
    """Makes each node once, and works out at once those whose operands are constant."""

    def __init__(self) -> None:
        self.scope = ""  # Names the nodes that are added.
        self._nodes: dict[Any, Node] = {}  # Operands come before their users.

    def input(self, name: str, shape: Shape, dtype: np.dtype) -> Node:
        return self._nodes.setdefault(name, Node("Input", (), shape, dtype, name=name))

    def constant(self, values: Any, dtype: Any = None) -> Node:
        data = np.asarray(values, dtype)
        key = (data.dtype, data.shape, data.tobytes() if data.size <= 64 else id(data))
        return self._nodes.setdefault(key, Node("Constant", (), data.shape, data.dtype, data=data))

    def add(
        self,
        op: str,
        inputs: Sequence[Any],
        shape: Sequence[int],
        dtype: Any = None,
        **attributes: Any,
    ) -> Node:
        """An input that is no Node is a list of int64. The type is by default the first input's."""
        operands = tuple(x if isinstance(x, Node) else self.constant(x, np.int64) for x in inputs)
        key = (op, operands, repr(attributes))
        if key not in self._nodes:
            dtype = operands[0].dtype if dtype is None else np.dtype(dtype)
            node = Node(op, operands, tuple(shape), dtype, attributes, self.scope)
            largest = max(LARGEST_FOLDED, *(math.prod(x.shape) for x in operands))
            if all(x.data is not None for x in operands) and math.prod(shape) <= largest:
                node = self.constant(evaluate(node, [x.data for x in operands]).reshape(shape))
            self._nodes[key] = node
        return self._nodes[key]

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        source = x.inputs[0] if x.op == "Reshape" else x
        if source.shape == tuple(shape):
            return source
        return self.add("Reshape", [source, shape], shape, allowzero=1)

    def serialize(self, outputs: dict[str, Node]) -> bytes:
        nodes = list(dict.fromkeys(self._nodes.values()))
        needed = set(outputs.values())
        for node in reversed(nodes):
            needed.update(node.inputs if node in needed else ())
        if sum(x.data.nbytes for x in needed if x.data is not None) > MOST_CONSTANT_BYTES:
            raise UnsupportedError("its constants take over 2 GiB")

        def port(name: str, node: Node) -> Any:
            element = helper.np_dtype_to_tensor_dtype(node.dtype)
            return helper.make_tensor_value_info(name, element, node.shape)

        names = {x: x.name if x.op == "Input" else f"%{index}" for index, x in enumerate(nodes)}
        inputs = [port(x.name, x) for x in nodes if x.op == "Input"]
        graph = helper.make_graph([], "main", inputs, [port(*each) for each in outputs.items()])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        seen: Counter[str] = Counter()
        for node in (x for x in nodes if x in needed and x.op != "Input"):
            if node.data is not None:
                model.graph.initializer.append(numpy_helper.from_array(node.data, names[node]))
                continue
            stem = f"{node.name}.{node.op.lower()}" if node.op in VIEWS else node.name
            name = f"{stem}.{seen[stem]}" if stem in seen else stem
            seen[stem] += 1
            operands = [names[x] for x in node.inputs]
            model.graph.node.append(_as_proto(node, operands, names[node], name))
        model.graph.node.extend(
            helper.make_node("Identity", [names[node]], [name]) for name, node in outputs.items()
        )
        return model.SerializeToString()
