"""One op of the module as its converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from jaxlib.mlir import ir

from sluice._native import UnsupportedError
from sluice.stablehlo.nodes import Graph, Shape
from sluice.stablehlo.values import Value

DTYPES = {"i1": "bool", "f16": "float16", "bf16": "float32", "f32": "float32", "f64": "float64"}
DTYPES |= {f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}


def type_of(value: Any, what: str) -> tuple[Shape, np.dtype]:
    tensor = value.type
    if not isinstance(tensor, ir.RankedTensorType) or str(tensor.element_type) not in DTYPES:
        raise UnsupportedError(f"{what} has the type {tensor}, which the NPU lacks")
    if not tensor.has_static_shape:
        raise UnsupportedError(f"{what} is {tensor}: export the model with fixed sizes")
    return tuple(tensor.shape), np.dtype(DTYPES[str(tensor.element_type)])


@dataclass
class Call:
    graph: Graph
    op: Any
    kind: str  # Its key among the converters.
    operands: list[Value]
    run: Callable[[Any, Sequence[Value]], list[Value]]  # A region, or a function by its name.

    def __getitem__(self, index: int) -> Value:
        return self.operands[index]

    def __str__(self) -> str:
        return f"{self.op.name} ('{self.graph.scope}')"

    @property
    def shape(self) -> Shape:
        return type_of(self.op.results[0], str(self))[0]

    @property
    def dtype(self) -> np.dtype:
        return type_of(self.op.results[0], str(self))[1]

    def attribute(self, name: str) -> Any:
        return self.op.attributes[name]

    def ints(self, name: str, default: Any = None) -> list[Any]:
        if name not in self.op.attributes:
            return default
        found = self.attribute(name)
        return np.array(found).tolist() if isinstance(found, ir.DenseElementsAttr) else list(found)

    def constant(self, values: Any, dtype: Any = None) -> Value:
        return Value.of(self.graph, self.graph.constant(values, dtype))

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self}: {reason}")

    def combiner(self) -> str:
        """What the op's region does with two values, such as "add"; "replace" gives the second."""
        block = self.op.regions[0].blocks[0]
        *steps, end = block.operations
        if len(block.arguments) == 2 and len(steps) <= 1:
            if list(end.operands) == [block.arguments[1]]:
                return "replace"
            is_plain = steps and set(steps[0].operands) == set(block.arguments)
            if is_plain and list(end.operands) == list(steps[0].results):
                return steps[0].operation.name.removeprefix("stablehlo.")
        return "several ops"


Converter = Callable[[Call], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}  # By an op's name, less "stablehlo.".


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register
