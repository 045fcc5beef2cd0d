"""Small models from ONNX's text format, and onnxruntime as the truth."""

import numpy as np
import onnx

from bench.npu.networks import reference_session
from sluice.onnx import Backend


def parse(graph, opset=21, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} test {graph} {functions}")
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


def truth(model, inputs):
    return reference_session(model).run(None, inputs)


def assert_close(outputs, expected, tolerance=1e-5):
    """The tolerance is relative to each output's largest element."""
    for output, wanted in zip(outputs, expected, strict=True):
        scale = np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(output, wanted, rtol=0, atol=tolerance * scale, strict=True)


def check(model, device="INTERPRETER", tolerance=1e-5, **inputs):
    """Compares with onnxruntime, and gives the graph IR as text."""
    prepared = Backend.prepare(model, device)
    assert_close(prepared.run(inputs), truth(model, inputs), tolerance)
    return prepared.describe(inputs)
