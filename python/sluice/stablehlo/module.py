"""Reads a module with MLIR's bindings and walks its `main`."""

import codecs
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from sluice._native import InputError, UnsupportedError
from sluice.stablehlo import ops  # noqa: F401
from sluice.stablehlo.call import CONVERTERS, Call, type_of
from sluice.stablehlo.nodes import Graph
from sluice.stablehlo.values import Value

MOST_OPS = 1_000_000  # With calls inlined and loops unrolled.
DEEPEST_NESTING = 64


def convert(source: bytes | str) -> bytes:
    with make_ir_context() as context, ir.Location.unknown():
        return _Walk(_parse(source, context)).run_main()


def _parse(source: bytes | str, context: Any) -> Any:
    try:
        if isinstance(source, bytes) and not source.startswith(b"ML\xefR"):
            is_wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            source = source.decode("utf-16" if is_wide else "utf-8-sig")
        if isinstance(source, bytes) and b"StableHLO_v" in source[:32]:
            return stablehlo.deserialize_portable_artifact(context, source)
        return ir.Module.parse(source)
    except UnicodeDecodeError:
        raise InputError(
            "not MLIR text or bytecode; of a jax.export.Exported, save mlir_module()"
        ) from None
    except (ir.MLIRError, ValueError) as error:
        raise InputError(f"not valid StableHLO: {' '.join(str(error).split()):.400}") from None


def _name_at(location: Any) -> str:
    return location.name_str if isinstance(location, ir.NameLoc) else ""


def _unused(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


class _Walk:
    def __init__(self, module: Any) -> None:
        self._module = module  # It owns the functions.
        self._functions = {
            op.attributes["sym_name"].value: op
            for op in module.body.operations
            if op.operation.name == "func.func" and len(op.regions[0].blocks)
        }
        self._graph = Graph()
        self._ops = self._depth = 0

    def run_main(self) -> bytes:
        if "main" not in self._functions and len(self._functions) != 1:
            raise InputError("the module has no function 'main'")
        main = self._functions.get("main") or next(iter(self._functions.values()))
        inputs: dict[str, Value] = {}
        for index, argument in enumerate(main.regions[0].blocks[0].arguments):
            name = _unused(_name_at(argument.location) or f"arg{index}", inputs)
            node = self._graph.input(name, *type_of(argument, f"input '{name}'"))
            inputs[name] = Value.of(self._graph, node)

        outputs: dict[str, Any] = {}
        notes = list(main.result_attrs) if "res_attrs" in main.attributes else []
        results = self._run(ChainMap(), "", main.regions[0], [*inputs.values()])
        for index, value in enumerate(results):
            is_named = notes and "jax.result_info" in notes[index]
            name = notes[index]["jax.result_info"].value if is_named else ""
            self._graph.scope = name = _unused(name or f"output{index}", inputs | outputs)
            outputs[name] = value.dense()
        return self._graph.serialize(outputs)

    def _run(
        self, outer: ChainMap, prefix: str, region: Any, arguments: Sequence[Value]
    ) -> list[Value]:
        caller = self._graph.scope
        if isinstance(region, str):
            if region not in self._functions:
                raise UnsupportedError(f"the function '{region}' has no body")
            region, outer, prefix = self._functions[region].regions[0], ChainMap(), caller
        self._depth += 1
        if self._depth > DEEPEST_NESTING:
            raise UnsupportedError(f"calls and regions nest over {DEEPEST_NESTING} deep")

        block = region.blocks[0]
        known = outer.new_child(dict(zip(block.arguments, arguments, strict=True)))
        *steps, end = (each.operation for each in block.operations)
        for op in steps:
            known.update(zip(op.results, self._convert(op, known, prefix), strict=True))
        self._depth -= 1
        self._graph.scope = caller
        return [known[operand] for operand in end.operands]

    def _convert(self, op: Any, known: ChainMap, prefix: str) -> Sequence[Value]:
        self._ops += 1
        if self._ops > MOST_OPS:
            raise UnsupportedError(f"unrolled, the module has over {MOST_OPS:,} ops")
        kind = op.name.removeprefix("stablehlo.")
        path = [*prefix.split("/"), *(_name_at(op.location) or kind).split("/")]
        self._graph.scope = "/".join(part for part in path if part and not part.startswith("jit("))
        call = Call(
            self._graph,
            op,
            kind,
            [known[x] for x in op.operands],
            partial(self._run, known, prefix),
        )
        if kind not in CONVERTERS:
            call.refuse("Sluice has no form of this op for the NPU")
        for result in op.results if kind != "func.call" else ():
            type_of(result, str(call))
        results = CONVERTERS[kind](call)
        return [results] if isinstance(results, Value) else results
