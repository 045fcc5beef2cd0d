"""Turns an ATen graph into a function.

Nearly always the whole graph is one region. A node that the IR can't describe, such as one on
complex numbers or with a size that depends on data, runs in Python between two regions.
"""

import logging
import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from sluice.backend import calls
from sluice.backend.artifacts import collecting_kernels, record_kernels
from sluice.backend.flex_attention import expand_flex_attention
from sluice.backend.layouts import example, is_plain, tensors_of, with_strides
from sluice.backend.options import Options
from sluice.backend.reference import interpreted
from sluice.backend.region import Region
from sluice.backend.script import SYMBOLIC, Script, expression, variable

_log = logging.getLogger("sluice")

_CHECKED_WHILE_TRACING = (torch.ops.aten._assert_tensor_metadata.default,)


def build_program(module: GraphModule, options: Options) -> Callable[[list[Any]], Any]:
    build = interpreted if options.interpret else _compiled
    writer = ProgramWriter(module, options, partial(build, options=options))
    program: Any = writer.write()
    if writer.fallbacks and os.environ.get("SLUICE_LOG_LEVEL") not in ("error", "off"):
        _log.warning(
            "sluice: these ops run in PyTorch: %s", ", ".join(sorted(set(writer.fallbacks)))
        )
    program._boxed_call = True  # Tells AOTAutograd to pass a list, which the program empties.
    # Only ops that PyTorch runs could be swayed by autograd or autocast.
    program.ignores_modes = not (writer.uses_pytorch or options.interpret)
    return program


def _compiled(region: Region, options: Options) -> Callable[..., Any]:
    from sluice.executable import Executable

    with collecting_kernels() as kernels:
        executable = Executable(
            region.graph,
            region.device,
            region.callees,
            disable=list(options.disable),
            replay=options.cuda_graphs,
            matmuls=options.matmuls,
        )
    record_kernels(kernels)
    return executable


class ProgramWriter:
    def __init__(
        self, module: GraphModule, options: Options, build: Callable[[Region], Callable[..., Any]]
    ) -> None:
        self.fallbacks: list[str] = []  # One name for each node that PyTorch runs.
        self.uses_pytorch = False  # Outside the executables.
        self._module = module
        self._options = options
        self._build = build
        self._script = Script()
        self._open: dict[torch.device, Region] = {}
        self._bound: set[sympy.Symbol] = set()

    def write(self) -> Callable[[list[Any]], Any]:
        expand_flex_attention(self._module, self._options)
        graph = self._module.graph
        with unset_fake_temporarily():
            self._take_arguments(graph.find_nodes(op="placeholder"))
            for node in graph.nodes:
                if node.op == "get_attr":
                    self._take_attribute(node)
                elif node.op == "call_function" and node.target not in _CHECKED_WHILE_TRACING:
                    self._add(node)
            self._finish(list(self._open.values()))
        results = [self._source_of(x) for x in graph.output_node().args[0]]
        return self._script.function("arguments", f"[{', '.join(results)}]")

    def _source_of(self, result: Any) -> str:
        if not isinstance(result, Node):
            return self._script.refer(result)
        if result.meta.get("ran_in_python") and _has_fixed_layout(result, self._bound):
            # The backward graph counts on the strides of what the forward graph saves.
            strides = expression(example(result).stride())
            return f"{self._script.refer(with_strides)}({variable(result)}, {strides})"
        return variable(result)

    def _take_arguments(self, placeholders: list[Node]) -> None:
        self._script.unpack(
            [variable(node) for node in placeholders], "arguments; arguments.clear()"
        )
        given: list[tuple[Any, str]] = [(example(node), variable(node)) for node in placeholders]
        for tensor, name in list(given):
            if isinstance(tensor, torch.Tensor) and is_plain(tensor):
                given += [(size, f"{name}.size({axis})") for axis, size in enumerate(tensor.shape)]
                given += [
                    (step, f"{name}.stride({axis})") for axis, step in enumerate(tensor.stride())
                ]
                given.append((tensor.storage_offset(), f"{name}.storage_offset()"))
        for value, source in given:
            if isinstance(value, torch.SymInt | torch.SymFloat) and value.node.has_hint():
                symbol = value.node.expr
                if symbol.is_Symbol and symbol not in self._bound:
                    self._bound.add(symbol)
                    self._script.assign(str(symbol), source)

    def _take_attribute(self, node: Node) -> None:
        value = operator.attrgetter(node.target)(self._module)
        if isinstance(value, torch.Tensor):
            node.meta.setdefault("val", value)
            if value.numel() == 1 and is_plain(value):
                node.meta["constant"] = value.item()
        self._script.assign(variable(node), self._script.refer(value))

    def _add(self, node: Node) -> None:
        value = example(node)
        if isinstance(value, (*SYMBOLIC, int, float)) and _is_bound(value, self._bound):
            self._script.assign(variable(node), expression(value))
            return
        region = self._region_for(node)
        elsewhere = [other for other in self._regions_of(node) if other is not region]
        self._finish(elsewhere)
        if region is None or not region.add(node):
            self._run_in_python(node)
        elif value is None:
            self._script.assign(variable(node), "None")

    def _regions_of(self, node: Node) -> list[Region]:
        """The open regions that compute the node's arguments."""
        sources = node.all_input_nodes
        return [r for r in self._open.values() if any(source in r.values for source in sources)]

    def _region_for(self, node: Node) -> Region | None:
        if node.target is operator.getitem:
            return next(iter(self._regions_of(node)), None)
        involved = [node, *node.all_input_nodes]
        tensors = tensors_of(*involved)
        if (
            not isinstance(node.target, torch._ops.OpOverload)
            or not tensors
            or not all(is_plain(tensor) for tensor in tensors)
            or not all(_is_bound(example(x), self._bound) for x in involved)
            or any(x.meta.get("val") is None and x.op != "call_function" for x in involved)
        ):
            return None
        device = tensors[0].device
        if any(tensor.device not in (device, torch.device("cpu")) for tensor in tensors):
            return None
        if device not in self._open:
            self._open[device] = Region(device, self._script, self._options)
        return self._open[device]

    def _finish(self, regions: list[Region]) -> None:
        for region in regions:
            self._open.pop(region.device).finish(self._build)
            self.fallbacks += region.fallbacks

    def _run_in_python(self, node: Node) -> None:
        effects = calls.has_effects(node)
        self._finish(list(self._open.values()) if effects else self._regions_of(node))
        call = calls.call_source(node.target, node, variable, self._script)
        self._script.assign(variable(node), call, is_pure=not effects)
        node.meta["ran_in_python"] = self.uses_pytorch = True
        if (
            isinstance(node.target, torch._ops.OperatorBase)
            and node.target not in calls.LIBRARY_OPS
        ):
            self.fallbacks.append(str(node.target))


def _is_bound(value: Any, symbols: set[sympy.Symbol]) -> bool:
    if isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides:
        return True
    leaves = [x for x in tree_leaves(value) if isinstance(x, (torch.Tensor, *SYMBOLIC))]
    return all(symbols.issuperset(free_symbols(leaf)) for leaf in leaves)


def _has_fixed_layout(node: Node, symbols: set[sympy.Symbol]) -> bool:
    value = example(node)
    return isinstance(value, torch.Tensor) and is_plain(value) and _is_bound(value, symbols)
