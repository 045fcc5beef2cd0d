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


def compilations_for(model, calls, device="INTERPRETER"):
    """Compares each call with onnxruntime."""
    prepared = Backend.prepare(model, device)
    for inputs in calls:
        assert_close(prepared.run(inputs), truth(model, inputs))
    return prepared.compilations


DETECTOR = parse(
    """(float[40,4] boxes, float[40] scores) => (float[] found) {
        likely = Greater (scores, least)
        kept_boxes = Compress <axis = 0> (boxes, likely)
        kept_scores = Compress <axis = 0> (scores, likely)
        b = Unsqueeze (kept_boxes, first)
        s = Unsqueeze (kept_scores, both)
        selected = NonMaxSuppression (b, s, most, least)
        positions = Gather <axis = 1> (selected, two)
        found = Gather (kept_boxes, positions)
    }""",
    least=np.float32(0.3),
    first=[0],
    both=[0, 1],
    most=[25],
    two=np.int64(2),
)


def scenes():
    """Inputs of DETECTOR. The last has no box."""
    return [{"boxes": normal(40, 4), "scores": normal(40) + bias} for bias in (0, 1, -1, 3, -9)]


COUNTED_LOOP = parse(
    """(float[2] x, int64 most) => (float[] y, float[] all) {
        y, all = Loop (most, yes, x) <
            body = turn (int64 i, bool c, float[2] s) => (bool more, float[2] t, float[2] seen) {
                t = Add (s, s)
                seen = Mul (t, x)
                top = ReduceMax <keepdims = 0> (t)
                more = Less (top, limit)
            }>
    }""",
    yes=True,
    limit=np.float32(1000),
)
