"""Compiles what `torch.export` gives into a folder that runs with no PyTorch."""

import operator
import os
import sys
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from sluice import _native
from sluice.backend.aten import CONVERTERS
from sluice.backend.decompositions import decompositions
from sluice.backend.layouts import DTYPE_NAMES, example
from sluice.backend.options import Options
from sluice.backend.region import Region
from sluice.backend.script import SYMBOLIC, Script

_CHECKED_WHILE_EXPORTING = (torch.ops.aten._assert_tensor_metadata.default,)


def compile(
    program: ExportedProgram | str | os.PathLike, folder: str | os.PathLike, target: str = "cpu"
) -> None:
    """Takes a program or its `.pt2` archive. Sizes that were exported as dynamic stay open.

    Inputs keep their names. Outputs are `output_0`, `output_1` and so on.
    """
    if not isinstance(program, ExportedProgram):
        program = _load(program)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = program.run_decompositions(_decompositions())
    region = _translate(program)
    weights = {name: _flatten(tensor) for name, tensor in _weights(program).items()}
    _native.onnx.compile_graph(region.graph, weights, _bounds(program, region), folder, target)


def _load(path: str | os.PathLike) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise _native.InputError(f"can't load {os.fspath(path)}: {error}") from error


def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= decompositions(Options(), trains=False)
    return {op: rule for op, rule in table.items() if op not in CONVERTERS}


def _weights(program: ExportedProgram) -> dict[str, torch.Tensor]:
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {x.arg.name: stored[x.target] for x in specs if x.kind != InputKind.USER_INPUT}


def _flatten(tensor: torch.Tensor) -> tuple[str, list[int], Any]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return DTYPE_NAMES[tensor.dtype], list(tensor.shape), flat.view(torch.uint8).numpy()


def _translate(program: ExportedProgram) -> Region:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise _native.UnsupportedError(f"the program changes '{spec.target}' as it runs")
    placeholders = program.graph.find_nodes(op="placeholder")
    tensors = [node for node in placeholders if isinstance(example(node), torch.Tensor)]
    device = example(tensors[0]).device if tensors else torch.device("cpu")
    region = Region(device, Script(), Options())
    for node in tensors:
        region.declare_input(node)

    refused: dict[str, list[str]] = {}
    for node in program.graph.nodes:
        is_number = isinstance(example(node), (*SYMBOLIC, int, float))
        if node.op != "call_function" or is_number or node.target in _CHECKED_WHILE_EXPORTING:
            continue
        if not _add(region, node):
            if node.target is not operator.getitem:
                refused.setdefault(str(node.target), []).append(f"'{node.name}'")
            region.stand_in_for(node)
    if refused:
        ops = [f"{op} at {', '.join(nodes[:3])}" for op, nodes in refused.items()]
        raise _native.UnsupportedError(f"these ops need PyTorch: {'; '.join(ops)}")

    for index, result in enumerate(program.graph.output_node().args[0]):
        if not isinstance(result, Node) or not isinstance(example(result), torch.Tensor):
            raise _native.UnsupportedError(f"output {index} is not a tensor")
        region.graph.add_output(region.operand(result), f"output_{index}", [])
    given = {str(size) for node in tensors for size in example(node).shape}
    if unbound := [source for source in region.symbols.sources if source not in given]:
        raise _native.UnsupportedError(f"no input has the size {unbound[0]} as one of its own")
    return region


def _add(region: Region, node: Node) -> bool:
    """False if PyTorch would have to run the node, or to give it an operand such as a seed."""
    if node.target is operator.getitem:
        return node.args[0] in region.values and region.add(node)
    if not isinstance(node.target, torch._ops.OpOverload) or node.target not in CONVERTERS:
        return False
    before = len(region.callees), len(region.inputs)
    return region.add(node) and before == (len(region.callees), len(region.inputs))


def _bounds(program: ExportedProgram, region: Region) -> list[Any]:
    """Sizes that must not be negative. As in PyTorch, a least size of 2 also admits 1."""
    sizes = [
        size
        for node in program.graph.find_nodes(op="placeholder")
        if isinstance(example(node), torch.Tensor)
        for size in example(node).shape
        if isinstance(size, torch.SymInt)
    ]
    bounds = []
    for size in {size.node.expr: size for size in sizes}.values():
        allowed = program.range_constraints.get(size.node.expr)
        least = int(allowed.lower) if allowed and allowed.lower > 2 else 1
        bounds.append(region.symbols.size(size) - least)
        if allowed and allowed.upper.is_Integer and allowed.upper < sys.maxsize - 1:
            bounds.append(int(allowed.upper) - region.symbols.size(size))
    return bounds


def main() -> None:
    """`sluice compile` hands archives over as: ARCHIVE FOLDER TARGET."""
    archive, folder, target = sys.argv[1:]
    try:
        compile(archive, folder, target)
    except _native.Error as error:
        print(f"sluice: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, _native.InputError) else 1)
    print(f"wrote {folder}")


if __name__ == "__main__":
    main()
