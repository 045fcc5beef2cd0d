"""PyTorch's symbolic sizes as the IR's."""

import math
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from sluice._native import graph as ir
from sluice.backend.layouts import hint_of
from sluice.backend.script import expression

Size = Any  # An int or an ir.SymbolicSize.

_COMBINERS = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    functions.FloorDiv: lambda a, b: a // b,
    functions.CleanDiv: lambda a, b: a // b,
    functions.Mod: lambda a, b: a % b,
    functions.PythonMod: lambda a, b: a % b,
    functions.Min: lambda *sizes: reduce(ir.min_size, sizes),
    functions.Max: lambda *sizes: reduce(ir.max_size, sizes),
    sympy.Min: lambda *sizes: reduce(ir.min_size, sizes),
    sympy.Max: lambda *sizes: reduce(ir.max_size, sizes),
}


class Symbols:
    """A graph's symbols. What the IR can't express is a symbol too, which Python computes."""

    def __init__(self, graph: ir.Graph) -> None:
        self.sources: list[str] = []  # For each symbol, the Python that gives its value.
        self._graph = graph
        self._sizes: dict[sympy.Expr, Size] = {}

    def size(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, torch.SymInt):
            return self._convert(value.node.expr, value.node.shape_env)
        return value

    def shape(self, values: Any) -> list[Size]:
        return [self.size(value) for value in values]

    def _convert(self, expr: sympy.Expr, shape_env: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._sizes:
            self._sizes[expr] = self._convert_new(expr, shape_env)
        return self._sizes[expr]

    def _convert_new(self, expr: sympy.Expr, shape_env: Any) -> Size:
        if expr.func in _COMBINERS and all(arg.is_integer for arg in expr.args):
            return _COMBINERS[expr.func](*(self._convert(arg, shape_env) for arg in expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return math.prod([self._convert(expr.base, shape_env)] * int(expr.exp))
        source, hint = expression(expr), hint_of(expr, shape_env)
        if shape_env.bound_sympy(expr).lower >= 0:
            return self._add(source, hint)
        # The IR's symbols are never negative.
        return self._add(f"max({source}, 0)", hint) - self._add(f"max(-({source}), 0)", -hint)

    def _add(self, source: str, hint: int) -> Size:
        self.sources.append(source)
        return self._graph.add_symbol(source, max(hint, 0))
