"""Turns an ATen graph into a function.

Nearly always the whole graph is one region. A node that the IR can't describe, such as one on
complex numbers or one whose result's size depends on data, runs in Python between two regions. To
the later region such a size is a symbol like any other.
"""

import copy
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
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from sluice.backend import calls, higher_order
from sluice.backend.artifacts import collecting_kernels, record_kernels
from sluice.backend.assumptions import assumptions, check
from sluice.backend.flex_attention import expand_flex_attention
from sluice.backend.layouts import (
    base_of,
    depends_on_data,
    example,
    is_input,
    is_plain,
    is_view,
    readers,
    tensors_of,
    with_strides,
)
from sluice.backend.options import Options
from sluice.backend.reference import interpreted
from sluice.backend.region import Region
from sluice.backend.script import SYMBOLIC, Script, expression, variable
from sluice.backend.updates import update_inputs_in_place

_log = logging.getLogger("sluice")

_CHECKED_WHILE_TRACING = (torch.ops.aten._assert_tensor_metadata.default,)
_ITEM = torch.ops.aten._local_scalar_dense.default
# These touch no tensor's elements.
_SIZE_OPS = {
    torch.ops.aten._assert_scalar.default,
    torch.ops.aten.sym_constrain_range.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
    torch.ops.aten.sym_size.int,
}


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
        self._is_recordable = True
        # Preparing changes the graph, which its owner may yet run or compile again.
        self._module = _LazyGraphModule(module, copy.deepcopy(module.graph))
        self._is_inference = "is_inference" in module.meta
        self._options = options
        self._build = build
        self._script = Script()
        self._open: dict[torch.device, Region] = {}
        self._bound: set[sympy.Symbol] = set()
        self._shape_env: Any = None  # That of the symbols.
        self._subprograms: dict[GraphModule, higher_order.Subprogram] = {}

    def write(self) -> Callable[[list[Any]], Any]:
        """The function takes a list, and empties it."""
        graph = self._prepare(may_return_inputs=self._is_inference)
        self._take_arguments("arguments; arguments.clear()")
        self._write_body()
        results = [self._source_of(x) for x in graph.output_node().args[0]]
        return self._script.function("arguments", f"[{', '.join(results)}]")

    def _write_subprogram(self) -> higher_order.Subprogram:
        graph = self._prepare(may_return_inputs=False)
        for node in self._take_arguments("arguments"):
            if _has_fixed_layout(node, self._bound):  # One graph serves calls with other strides.
                self._script.assign(variable(node), self._with_traced_strides(node))
        self._write_body()
        output = graph.output_node()
        if isinstance(results := output.args[0], list | tuple):
            source = f"({''.join(f'{self._source_of(x)}, ' for x in results)})"
        else:
            source = self._source_of(results)
        nodes = set(graph.nodes)
        return higher_order.Subprogram(
            self._script.function("*arguments", source),
            self._is_recordable and not self.uses_pytorch,
            any(tensors_of(x) and is_input(base_of(x, nodes)) for x in output.all_input_nodes),
        )

    def _prepare(self, may_return_inputs: bool) -> torch.fx.Graph:
        expand_flex_attention(self._module, self._options)
        higher_order.place_views_from_their_bases(self._module.graph)
        update_inputs_in_place(self._module.graph, may_return_inputs)
        return self._module.graph

    def _write_body(self) -> None:
        with unset_fake_temporarily():
            for node in self._module.graph.nodes:
                if node.op == "get_attr":
                    self._take_attribute(node)
                elif node.op == "call_function" and node.target not in _CHECKED_WHILE_TRACING:
                    self._add(node)
            self._finish(list(self._open.values()))

    def _source_of(self, result: Any) -> str:
        if not isinstance(result, Node):
            return self._script.refer(result)
        if result.meta.get("ran_in_python") and _has_fixed_layout(result, self._bound):
            # The backward graph counts on the strides of what the forward graph saves.
            return self._with_traced_strides(result)
        return variable(result)

    def _with_traced_strides(self, node: Node) -> str:
        strides = expression(example(node).stride())
        return f"{self._script.refer(with_strides)}({variable(node)}, {strides})"

    def _take_arguments(self, source: str) -> list[Node]:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self._script.unpack([variable(node) for node in placeholders], source)
        self._bind_symbols([(example(node), variable(node)) for node in placeholders])
        return placeholders

    def _bind_symbols(self, given: list[tuple[Any, str]]) -> None:
        """Defines the new symbols of these values, each of which comes with its Python."""
        for value, name in given:  # It grows meanwhile.
            if isinstance(value, list | tuple):
                given += [(item, f"{name}[{index}]") for index, item in enumerate(value)]
            elif isinstance(value, torch.Tensor) and is_plain(value):
                given += [(size, f"{name}.size({axis})") for axis, size in enumerate(value.shape)]
                given += [
                    (step, f"{name}.stride({axis})") for axis, step in enumerate(value.stride())
                ]
                given.append((value.storage_offset(), f"{name}.storage_offset()"))
            elif isinstance(value, torch.SymInt | torch.SymFloat):
                symbol = value.node.expr
                if symbol.is_Symbol and symbol not in self._bound:
                    self._bound.add(symbol)
                    self._shape_env = value.node.shape_env
                    self._script.assign(str(symbol), name)

    def _bind_results(self, node: Node) -> None:
        """Defines the symbols that a node's results bring, and checks what was assumed of them."""
        value, before = example(node), set(self._bound)
        self._bind_symbols([(value, variable(node))])
        conditions = [
            (condition, symbol)
            for symbol in sorted(self._bound - before, key=str)
            for condition in assumptions(symbol, self._shape_env, self._bound)
        ]
        if isinstance(value, torch.SymInt) and _is_bound(value, before):
            found = sympy.Symbol(variable(node))
            conditions.append((sympy.Eq(found, value.node.expr), found))
        for condition, symbol in dict.fromkeys(conditions):
            source, origin = expression(condition), f"{higher_order.name_of(node)} ({symbol})"
            texts = f"{self._script.refer(source)}, {self._script.refer(origin)}"
            call = f"{self._script.refer(check)}({source}, {texts}, {symbol})"
            self._script.assign("_", call, is_pure=False)

    def _take_attribute(self, node: Node) -> None:
        value = operator.attrgetter(node.target)(self._module)
        if isinstance(value, torch.Tensor):
            node.meta.setdefault("val", value)
            if value.numel() == 1 and is_plain(value):
                node.meta["constant"] = value.item()
            self._script.assign(variable(node), self._script.refer(value))
        elif isinstance(value, GraphModule) and all(map(higher_order.is_control_flow, node.users)):
            node.meta["subprogram"] = self._subprogram(value)
            node.meta["object"] = node.meta["subprogram"].function
        else:
            node.meta["object"] = value

    def _subprogram(self, module: GraphModule) -> higher_order.Subprogram:
        if module not in self._subprograms:
            writer = ProgramWriter(module, self._options, self._build)
            writer._subprograms = self._subprograms
            self._subprograms[module] = writer._write_subprogram()
            self.fallbacks += writer.fallbacks
        return self._subprograms[module]

    def _add(self, node: Node) -> None:
        value = example(node)
        is_read = node.target is _ITEM and isinstance(value, SYMBOLIC)
        if (
            isinstance(value, (*SYMBOLIC, int, float))
            and _is_bound(value, self._bound)
            and not is_read
        ):
            self._script.assign(variable(node), expression(value))
            return
        region = self._region_for(node)
        elsewhere = [other for other in self._regions_before(node) if other is not region]
        self._finish(elsewhere)
        if region is None or not region.add(node):
            self._run_in_python(node)
        elif value is None:
            self._script.assign(variable(node), "None")

    def _regions_of(self, node: Node) -> list[Region]:
        """The open regions that compute the node's arguments."""
        sources = node.all_input_nodes
        return [r for r in self._open.values() if any(source in r.values for source in sources)]

    def _regions_before(self, node: Node) -> list[Region]:
        """Those that must run first. A GPU's region may read a CPU tensor that is overwritten."""
        if node.target is not torch.ops.aten.copy_.default:
            return self._regions_of(node)
        earlier = [*node.all_input_nodes, *readers(node.args[0])]
        return [r for r in self._open.values() if any(x in r.values for x in earlier)]

    def _region_for(self, node: Node) -> Region | None:
        if node.target is operator.getitem:
            return next(iter(self._regions_of(node)), None)
        involved = [node, *(x for x in node.all_input_nodes if "object" not in x.meta)]
        tensors = tensors_of(*involved)
        if (
            not isinstance(node.target, torch._ops.OperatorBase)
            or isinstance(example(node), (*SYMBOLIC, int, float))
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
            self._is_recordable &= region.is_recordable

    def _run_in_python(self, node: Node) -> None:
        effects = calls.has_effects(node)
        is_barrier = effects and node.target not in _SIZE_OPS and not _is_arithmetic(node)
        self._finish(list(self._open.values()) if is_barrier else self._regions_of(node))
        function = higher_order.function_of(node, in_place=False)
        call = calls.call_source(function, node, variable, self._script)
        self._script.assign(variable(node), call, is_pure=not effects)
        self._bind_results(node)
        node.meta["ran_in_python"] = self.uses_pytorch = True
        if not (
            _is_arithmetic(node)
            or node.target in calls.LIBRARY_OPS | _SIZE_OPS
            or higher_order.is_control_flow(node)
            or (is_view(node) and depends_on_data(example(node)))
        ):
            self.fallbacks.append(higher_order.name_of(node))


def _is_arithmetic(node: Node) -> bool:
    """On Python's numbers and tuples."""
    return not isinstance(node.target, torch._ops.OperatorBase)


def _is_bound(value: Any, symbols: set[sympy.Symbol]) -> bool:
    if isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides:
        return True
    leaves = [x for x in tree_leaves(value) if isinstance(x, (torch.Tensor, *SYMBOLIC))]
    return all(symbols.issuperset(free_symbols(leaf)) for leaf in leaves)


def _has_fixed_layout(node: Node, symbols: set[sympy.Symbol]) -> bool:
    value = example(node)
    return isinstance(value, torch.Tensor) and is_plain(value) and _is_bound(value, symbols)
