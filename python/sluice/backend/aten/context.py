"""The table of converters, and what they share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch.fx import Node

from sluice._native import graph as ir
from sluice.backend.layouts import DTYPE_NAMES, example, tensors_of
from sluice.backend.symbols import Size

if TYPE_CHECKING:
    from sluice.backend.region import Region

Value: TypeAlias = ir.Value
Operand = Any  # A Value, a size or a number.
Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[torch._ops.OpOverload, Callable[..., Any]] = {}
HALVES = ("float16", "bfloat16")


class Declined(Exception):
    """The converter does not cover these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def converts(names: str) -> Callable[[Converter], Converter]:
    """Each name is as "add.Tensor", as "add" for every overload, or as "prims.iota"."""

    def register(converter: Converter) -> Converter:
        for name in names.split():
            namespace = torch.ops.prims if name.startswith("prims.") else torch.ops.aten
            packet_name, _, overload = name.removeprefix("prims.").partition(".")
            packet = getattr(namespace, packet_name)
            for op in (
                getattr(packet, each) for each in ([overload] if overload else packet.overloads())
            ):
                if not op._schema.is_mutable:
                    CONVERTERS[op] = converter
        return converter

    return register


class Context:
    """The node being converted. `dtype` and `shape` are those of its first result."""

    def __init__(self, region: "Region", node: Node) -> None:
        self.region = region
        self.graph = region.graph
        self.node = node
        results = tensors_of(node)
        require(results)
        self.dtype = DTYPE_NAMES[results[0].dtype]
        self.shape = region.symbols.shape(results[0].shape)

    def example_argument(self, position: int) -> Any:
        return torch.fx.map_arg(self.node.args[position], example)

    def result_shape(self, index: int) -> list[Size]:
        return self.region.symbols.shape(example(self.node)[index].shape)

    def uses_result(self, index: int) -> bool:
        return any(user.args[1] == index and user.users for user in self.node.users)

    def tensor(
        self, x: Operand, dtype: str | None = None, shape: list[Size] | None = None
    ) -> Value:
        """An operand as a tensor, by default of the result's type."""
        dtype, shape = dtype or self.dtype, self.shape if shape is None else shape
        if isinstance(x, ir.Value):
            return fit(ir.cast(x, dtype), shape)
        return self.graph.full(dtype, shape, scalar(x, dtype))


def fit(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts. PyTorch's guards may make sizes equal that the IR sees as different."""
    if x.shape == shape:
        return x
    for axis, (have, want) in enumerate(zip(reversed(x.shape), reversed(shape), strict=False)):
        if have != want and have != 1:
            require(not (isinstance(have, int) and isinstance(want, int)))
            x = ir.slice(x, -1 - axis, 0, want)
    return ir.broadcast_to(x, shape)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def scalar(x: Operand, dtype: str) -> Operand:
    """The IR's whole numbers wrap at 2**63, which suits only integer types."""
    return float(x) if is_float(dtype) and isinstance(x, int) and x >= 2**63 else x


def reducer_for(name: str, dtype: str) -> str:
    return {"sum": "max", "prod": "min"}.get(name, name) if dtype == "bool" else name


def widened(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def widen(x: Value) -> Value:
    return ir.cast(x, widened(x.dtype))


def at_least_1d(x: Value) -> Value:
    """PyTorch lets a scalar have axis 0 or -1."""
    return x if x.rank else ir.reshape(x, [1])


def per_axis(values: int | list[int], count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def apply(op: str, *operands: Value) -> Value:
    return ir.elementwise(op, operands)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    if not isinstance(then, ir.Value):
        then = ir.full_like(otherwise, then)
    if not isinstance(otherwise, ir.Value):
        otherwise = ir.full_like(then, otherwise)
    return apply("where", condition, then, otherwise)
