"""A run of FX nodes on one device, which becomes one graph of the IR and one executable."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from sluice._native import InputError
from sluice._native import graph as ir
from sluice.backend import calls, higher_order
from sluice.backend.assumptions import as_traced
from sluice.backend.aten import CONVERTERS, Context, Declined, fit
from sluice.backend.calls import LIBRARY_OPS
from sluice.backend.layouts import (
    DTYPE_NAMES,
    base_of,
    eager_example,
    example,
    is_broadcast,
    is_input,
    is_view,
    needs_real_storage,
    owner_of,
    reinterpret,
    snapshot,
)
from sluice.backend.lowerings import USER_LOWERINGS
from sluice.backend.options import Options
from sluice.backend.script import Script, expression, variable
from sluice.backend.symbols import Size, Symbols

_KNOWN_AHEAD = (type(None), int, torch.SymInt)  # Results that tracing has worked out.


class Region:
    def __init__(self, device: torch.device, script: Script, options: Options) -> None:
        self.device = device
        self.graph = ir.Graph()
        self.symbols = Symbols(self.graph)
        self.callees: list[Callable[..., Any]] = []
        self.values: dict[Node, Any] = {}  # For each node of the region, a Value or a list of them.
        self.inputs: list[str] = []  # The Python that gives each input of the graph.
        self.outputs: list[tuple[torch.dtype, list[Size], list[Size], int | None]] = []
        self.fallbacks: list[str] = []
        self.is_recordable = True  # Whole, in the CUDA graph of a region that calls it.
        self._script = script
        self._options = options
        self._outside: dict[Node, tuple[int, ir.Value]] = {}
        self._overwritten: dict[Node, ir.Value] = {}  # Inputs, and their last values.
        self._seed: ir.Value | None = None
        self._draws = 0
        self._has_effects = False

    def add(self, node: Node) -> bool:
        """False if the node has to run outside, in Python."""
        if needs_real_storage(node):
            return False
        self.graph.set_scope(node.name)
        if node.target is operator.getitem:
            result = self.values[node.args[0]][node.args[1]]
        elif node.target is torch.ops.aten.copy_.default:
            result = self._overwrite(node)
        elif node.target in USER_LOWERINGS:
            result = self._lower_as_user_says(node)
        else:
            result = self._convert(node) or self._call(node)
        if result is None and node.target is not operator.getitem:
            return False
        self.values[node] = result
        return True

    def finish(self, build: Callable[["Region"], Callable[..., Any]]) -> None:
        """Writes the statements that run the region and define what later nodes use of it."""
        wanted = [node for node in self.values if not self.values.keys() >= node.users.keys()]
        wanted = [node for node in wanted if isinstance(example(node), torch.Tensor)]
        bases = {node: base_of(node, self.values) for node in wanted}
        own = [base for base in dict.fromkeys(bases.values()) if base in self.values]
        results = [base for base in own if not is_input(base)]
        for node in results:
            self._add_output(self.values[node], node)
        for node, value in self._overwritten.items():
            self._add_output(value, node, overwrites=self._import(node)[0])
        self._separate_views_from_writes()

        script = self._script
        if results or self._overwritten or self._has_effects:
            script.assign("tensors", f"[{', '.join(self.inputs)}]")
            run = f"{script.refer(build(self))}(tensors, [{', '.join(self.symbols.sources)}])"
            script.unpack([variable(node) for node in results], run)
        for node in filter(is_input, own):
            script.assign(variable(node), variable(self._input_of(node)))
        for node, base in bases.items():
            if node is not base:
                layout = ", ".join(map(expression, _view_layout(node, base)))
                script.assign(
                    variable(node), f"{script.refer(reinterpret)}({variable(base)}, {layout})"
                )

    def _separate_views_from_writes(self) -> None:
        """The IR takes inputs to lie apart, but an outside view may lie in one it overwrites."""
        written = set(map(owner_of, self._overwritten))
        for node, (index, _) in self._outside.items():
            if node not in self._overwritten and owner_of(node) in written:
                self.inputs[index] = f"{self._script.refer(snapshot)}({self.inputs[index]})"

    def operand(self, node: Node) -> Any:
        """What converters get for an argument: a Value, a size or a plain number."""
        value = example(node)
        if node in self.values:
            return self.values[node]
        if isinstance(value, torch.SymInt):
            return self.symbols.size(value)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.bool
            return self._computed_input(node.name, f"torch.full((), {expression(value)}", dtype)
        if not isinstance(value, torch.Tensor):
            return node.meta.get("object", value)
        if "constant" in node.meta:
            return self.graph.full(
                DTYPE_NAMES[value.dtype], list(value.shape), node.meta["constant"]
            )
        if (
            value.device != self.device
        ):  # PyTorch lets CPU scalars and indices mix with CUDA tensors.
            self.is_recordable = False
            moved = f"{variable(node)}.to({self._script.refer(self.device)}).contiguous()"
            return self._add_input(
                node.name, moved, value.dtype, self.symbols.shape(value.shape), []
            )
        return self._import(node)[1]

    def declare_input(self, node: Node) -> None:
        """Makes a tensor from outside the next input, and row-major whatever its example is."""
        tensor = example(node)
        value = self._add_input(node.name, "", tensor.dtype, self.symbols.shape(tensor.shape), [])
        self._outside[node] = len(self.inputs) - 1, value

    def stand_in_for(self, node: Node) -> None:
        """Lets later nodes be tried, though this one could not be added."""
        self.values.pop(node, None)
        if isinstance(example(node), torch.Tensor):
            self.declare_input(node)

    def draw_seed(self) -> tuple[ir.Value, int]:
        """A number from PyTorch's generator, fresh in each run, and how many drew it before."""
        if self._seed is None:
            self._seed = self._computed_input("seed", "torch.randint(2**63 - 1, ()", torch.int64)
        self.is_recordable = False
        self._draws += 1
        return self._seed, self._draws - 1

    def _add_input(
        self, name: str, source: str, dtype: torch.dtype, shape: list[Size], strides: list[Size]
    ) -> ir.Value:
        self.inputs.append(source)
        return self.graph.add_input(name, DTYPE_NAMES[dtype], shape, strides)

    def _computed_input(self, name: str, open_call: str, dtype: torch.dtype) -> ir.Value:
        source = f"{open_call}, dtype={dtype}, device={self._script.refer(self.device)})"
        return self._add_input(name, source, dtype, [], [])

    def _import(self, node: Node) -> tuple[int, ir.Value]:
        """The input that stands for a tensor from outside, and its index."""
        if node not in self._outside:
            tensor, source = example(node), variable(node)
            if node.meta.get("ran_in_python"):
                layout = f"{expression(tensor.shape)}, {expression(tensor.stride())}"
                source = f"{self._script.refer(as_traced)}({source}, {layout}, {node.name!r})"
            value = self._add_input(node.name, source, tensor.dtype, *self._layout(tensor))
            self._outside[node] = len(self.inputs) - 1, value
        return self._outside[node]

    def _layout(self, tensor: torch.Tensor) -> tuple[list[Size], list[Size]]:
        return self.symbols.shape(tensor.shape), self.symbols.shape(tensor.stride())

    def _add_output(self, value: ir.Value, node: Node, overwrites: int | None = None) -> None:
        shape, strides = self._layout(example(node))
        self.graph.add_output(value, node.name, strides, overwrites)
        self.outputs.append((example(node).dtype, shape, strides, overwrites))

    def _input_of(self, node: Node) -> Node:
        """Follows the region's own `copy_` nodes back to what they overwrite."""
        while node in self.values and is_input(node):
            node = node.args[0]
        return node

    def _overwrite(self, node: Node) -> ir.Value | None:
        """A `copy_` into an input, or into an earlier such copy. A region makes only its last."""
        target, source = self._input_of(node.args[0]), node.args[1]
        if not is_input(target) or example(source).device != self.device:
            return None
        if is_broadcast(example(target)):
            return None  # Tracing has lost which of its copies was written. PyTorch will say so.
        old = self._import(target)[1]
        value = self._overwritten[target] = fit(ir.cast(self.operand(source), old.dtype), old.shape)
        return value

    def _convert(self, node: Node) -> Any:
        stays_eager = self._options.fallback_random and calls.is_random(node.target)
        if stays_eager or node.target not in CONVERTERS:
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.operand)
        try:
            result = CONVERTERS[node.target](Context(self, node), *args, **kwargs)
            if isinstance(result, ir.Value):
                return self._conform(result, example(node))
            return [self._conform(*pair) for pair in zip(result, example(node), strict=False)]
        except (Declined, InputError, GuardOnDataDependentSymNode):
            return None
        except TypeError:
            # The IR wants a constant where this call has a symbol, as for a kernel's size.
            if all(isinstance(example(x), torch.Tensor) for x in node.all_input_nodes):
                raise
            return None

    def _conform(self, value: ir.Value | None, tensor: torch.Tensor) -> ir.Value | None:
        if value is None or tensor is None:
            return None
        shape = self.symbols.shape(tensor.shape)
        value = ir.cast(value, DTYPE_NAMES[tensor.dtype])
        return fit(value, shape) if value.rank == len(shape) else ir.reshape(value, shape)

    def _call(self, node: Node) -> Any:
        """Has PyTorch run the op from inside the executable, on operands laid out as in eager."""
        if self._options.interpret or not _may_be_called(node):
            return None
        mutated = higher_order.mutated_operands(node)
        results = _used_results(node)
        if not all(isinstance(result, torch.Tensor) for result in results.values()):
            return None
        if (arguments := self._arguments(node, set(mutated.values()))) is None:
            return None
        bases, sizes, slots = arguments
        # Attention returns seeds even without dropout, on a device that varies. Nothing reads them.
        unread = calls.idle_seeds(node)
        results = {key: x for key, x in results.items() if key not in (*unread, *mutated)}
        key_of = {source: key for key, source in mutated.items()}
        results |= {key: example(source) for source, key in key_of.items()}
        operand_of = {
            list(results).index(key): operand
            for source, key in key_of.items()
            for operand in range(len(bases))
            if slots[source] == calls.operand_slot(operand)
        }

        name, effects = higher_order.name_of(node), calls.has_effects(node)
        is_library = node.target in LIBRARY_OPS or higher_order.is_recordable(node)
        is_fallback = not (is_library or higher_order.is_control_flow(node))
        self._has_effects |= effects
        self.is_recordable &= is_library and not effects and "attention" not in name
        if is_fallback:
            self.fallbacks.append(name)
        # PyTorch's kernels for other layouts may differ: channels-last, the gradient of a padded
        # average pool is wrong on CUDA.
        seen_as = eager_example if is_fallback else example
        strides = [self._layout(seen_as(base))[1] for base in bases]
        callee = ir.Callee(name, len(self.callees), sizes, strides, is_library, effects, operand_of)
        function = higher_order.function_of(node, in_place=True)
        self.callees.append(calls.callee(function, node, slots, results))
        operands = [self.values.get(base) or self._import(base)[1] for base in bases]
        layouts = [(DTYPE_NAMES[x.dtype], self._layout(x)) for x in results.values()]
        values = dict(zip(results, self.graph.call(callee, operands, layouts), strict=True))
        values |= {key: values[key_of[source]] for key, source in mutated.items()}
        return _as_result(node, values | {key: self.graph.full("int64", [], 0) for key in unread})

    def _arguments(
        self, node: Node, mutated: set[Node]
    ) -> tuple[list[Node], list[Size], dict[Node, str]] | None:
        """A call's operands and sizes, and the Python that makes each argument of those."""
        bases: list[Node] = []
        sizes: list[Size] = []
        slots: dict[Node, str] = {}
        for source in node.all_input_nodes:
            value = example(source)
            if "object" in source.meta:
                continue
            if isinstance(value, torch.SymInt):
                slots[source] = calls.size_slot(len(sizes))
                sizes.append(self.symbols.size(value))
            elif not isinstance(value, torch.Tensor) or (
                value.device != self.device and node.target not in LIBRARY_OPS
            ):
                return None
            elif source in mutated and _is_scratch_of(source, node):
                slots[source] = calls.empty_slot(value, len(sizes))
                sizes += self.symbols.shape([*value.shape, *value.stride()])
            elif source in mutated or (base := base_of(source, self.values)) is source:
                slots[source] = calls.operand_slot(len(bases))
                bases.append(source)
            else:
                slots[source] = calls.view_slot(len(bases), len(sizes), value.ndim)
                shape, strides, offset = _view_layout(source, base)
                sizes += self.symbols.shape([*shape, *strides, offset])
                bases.append(base)
        return bases, sizes, slots

    def _lower_as_user_says(self, node: Node) -> Any:
        if self._options.interpret:
            return None
        operands: list[ir.Value] = []
        sizes: list[Size] = []
        slots: dict[Node, str] = {}
        for source in node.all_input_nodes:
            value = self.operand(source)
            if isinstance(value, ir.Value):
                slots[source] = calls.operand_slot(len(operands))
                operands.append(value)
            else:
                slots[source] = calls.size_slot(len(sizes))
                sizes.append(value)

        values = {}
        for index, result in _used_results(node).items():
            callee = ir.Callee(str(node.target), len(self.callees), sizes)
            lower = calls.callee(USER_LOWERINGS[node.target], node, slots, [index])
            self.callees.append(lambda *given, lower=lower: lower(*given)[0])
            shape = self.symbols.shape(result.shape)
            values[index] = self.graph.custom(callee, operands, DTYPE_NAMES[result.dtype], shape)
        return _as_result(node, values)


def _may_be_called(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return higher_order.may_run_in_region(node)
    return not (
        is_view(node)
        or op._schema.is_mutable
        # Its offset is from the start of a storage, which here may be the arena.
        or op is torch.ops.aten.as_strided_scatter.default
        # Tracing only guesses at such results, and gets `unique` of nothing wrong.
        or torch.Tag.dynamic_output_shape in op.tags
    )


def _is_scratch_of(source: Node, call: Node) -> bool:
    """Whether it is allocated only for the call to fill. As an operand, it would be zeroed."""
    mentions = sum(x is source for x in tree_leaves((call.args, call.kwargs)))
    return calls.is_uninitialized(source) and len(source.users) == mentions == 1


def _view_layout(view: Node, base: Node) -> tuple[Any, Any, Any]:
    tensor = example(view)
    return tensor.shape, tensor.stride(), tensor.storage_offset() - example(base).storage_offset()


def _used_results(node: Node) -> dict[Any, Any]:
    value = example(node)
    if not isinstance(value, list | tuple | dict):
        return {} if value is None else {0: value}
    used = sorted({user.args[1] for user in node.users})
    return {index: value[index] for index in used if not isinstance(value[index], _KNOWN_AHEAD)}


def _as_result(node: Node, values: dict[Any, ir.Value]) -> Any:
    if isinstance(example(node), torch.Tensor):
        return values[0]
    if isinstance(example(node), dict):
        return values
    return [values.get(index) for index in range(len(example(node) or ()))]
