"""The Python function that runs a compiled graph, written out as straight-line source."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class _Statement:
    targets: Sequence[str]
    source: str
    is_pure: bool


def variable(node: Node) -> str:
    return f"{node.name}_"


def expression(value: Any) -> str:
    """Source for a number, which may be symbolic, or for a sequence of them."""
    if isinstance(value, list | tuple):
        return f"({''.join(f'{expression(item)}, ' for item in value)})"
    if isinstance(value, SYMBOLIC):
        source = PythonPrinter().doprint(value.node.expr)
        return (
            source if isinstance(value, torch.SymInt) else f"{value.node.pytype.__name__}({source})"
        )
    if isinstance(value, sympy.Basic):
        return PythonPrinter().doprint(value)
    return f"float('{value}')" if isinstance(value, float) else repr(value)


class Script:
    def __init__(self, **names: Any) -> None:
        self._statements: list[_Statement] = []
        self._globals: dict[str, Any] = {"torch": torch, "math": math, **names}

    def refer(self, thing: Any) -> str:
        """A name by which statements can use a Python object."""
        name = f"object{len(self._globals)}"
        self._globals[name] = thing
        return name

    def assign(self, target: str, value: str, is_pure: bool = True) -> None:
        """A pure statement is left out unless its target is used."""
        self._statements.append(_Statement([target], f"{target} = {value}", is_pure))

    def unpack(self, targets: Sequence[str], values: str) -> None:
        self._statements.append(_Statement(targets, f"[{', '.join(targets)}] = {values}", False))

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        """It drops each variable after its last use, so that a backward pass frees activations."""
        variables = {target for statement in self._statements for target in statement.targets}

        def mentioned(source: str) -> set[str]:
            return variables.intersection(re.findall(r"\w+", source))

        lines, live = [f"return {result}"], mentioned(result)
        for statement in reversed(self._statements):
            if statement.is_pure and live.isdisjoint(statement.targets):
                continue
            if dead := mentioned(statement.source) - live:
                lines.append(f"del {', '.join(sorted(dead))}")
            lines.append(statement.source)
            live |= dead
        source = "\n    ".join([f"def run({parameters}):", *reversed(lines)])
        exec(compile(source, "<sluice>", "exec"), self._globals)
        return self._globals.pop("run")
