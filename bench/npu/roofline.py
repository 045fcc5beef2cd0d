"""The roofline of `edge` at W8A8, worked out from an ONNX file with no help from Sluice."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from bench.npu.networks import reference_outputs

MACS_PER_CYCLE = 2 * 4096
DRAM_BYTES_PER_CYCLE = 64


@dataclass
class Roofline:
    cycles: float = 0
    bytes: int = 0  # Weights, KV, inputs and outputs, at a byte each.

    def add(self, macs: int, loaded: int) -> None:
        self.cycles += max(macs / MACS_PER_CYCLE, loaded / DRAM_BYTES_PER_CYCLE)
        self.bytes += loaded


def varying_values(graph: onnx.GraphProto) -> set[str]:
    """Those that depend on the values, not just the shapes, of the inputs."""
    varying = {port.name for port in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
    return varying


def roofline(path: Path, inputs: dict[str, np.ndarray]) -> Roofline:
    model = onnx.load(path)
    graph, varying = model.graph, varying_values(model.graph)
    results = [port.name for port in graph.output]
    kinds = ("Conv", "Gemm", "MatMul", "Gather")
    nodes = [node for node in graph.node if node.op_type in kinds and node.output[0] in varying]
    wanted = {name for node in nodes for name in (*node.input[:2], node.output[0])} - {*results}
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in sorted(wanted))
    values = reference_outputs(model, inputs)

    # Each product of attention reads the keys or the values of one layer.
    caches = [values[name].size for name in results if name.startswith("present")]
    total = Roofline()
    for node in nodes:
        a, b, out = (values[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type == "Gather":
            total.add(0, out.size if node.input[0] not in varying and a.dtype.kind == "f" else 0)
        elif node.op_type == "Conv":
            total.add(out.size * math.prod(b.shape[1:]), b.size)
        elif node.input[1] not in varying:
            total.add(out.size * b.size // out.shape[-1], b.size)
        else:
            total.add(out.size * a.shape[-1], caches[0] if caches and a.ndim == 4 else 0)
    if not caches:
        total.bytes += sum(x.size for x in inputs.values()) + sum(values[y].size for y in results)
    return total
