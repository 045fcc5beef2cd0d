"""Products and convolutions in the layouts that reach oneDNN, cuBLASLt and cuDNN."""

import numpy as np
import pytest

from sluice.onnx import Backend
from tests.onnx.support import assert_close, check, normal, parse, truth

DTYPES = {"float": (np.float32, 1e-5), "float16": (np.float16, 5e-3)}


def check_layers(device, element, layers, inputs, weights):
    """Each layer gives `y`. All go into one model, which is compiled once."""
    dtype, tolerance = DTYPES[element]
    nodes = " ".join(layer.replace("y", f"y{i}") for i, layer in enumerate(layers))
    ports = ", ".join(f"{element}{list(shape)} {name}" for name, shape in inputs.items())
    results = ", ".join(f"{element}[] y{i}" for i in range(len(layers)))
    constants = {name: normal(*shape, dtype=dtype) for name, shape in weights.items()}
    model = parse(
        f"({ports}) => ({results}) {{ {nodes} }}", one=[1], end=[99], last=[-1], **constants
    )

    compiled = Backend.prepare(model, device)
    for scale in (1, -2, 3):  # A later run replays a CUDA graph.
        values = [normal(*shape, dtype=dtype) * scale for shape in inputs.values()]
        assert_close(
            compiled.run(values), Backend.run_model(model, values, "INTERPRETER"), tolerance
        )


@pytest.mark.parametrize("element", DTYPES)
def test_products(device, element):
    layers = [
        "y = MatMul (a, w)",
        "y = MatMul (v, w)",
        "y = MatMul (a, v)",
        "y = Gemm <transB = 1> (m, m)",
        "y = Gemm <transA = 1> (w, w, b)",
        "yp = Gemm (m, w, b) yq = Add (yp, r) y = Relu (yq)",
        "yp = Gemm (m, w, b) y = Gelu (yp)",
        "yt = Transpose <perm = [0, 1, 3, 2]> (a) y = MatMul (a, yt)",
        "yt = Transpose <perm = [0, 2, 1, 3]> (a) yp = MatMul (yt, w) y = Add (yp, b)",
        "yt = Transpose <perm = [0, 2, 1, 3]> (a) y = MatMul (yt, c)",
        "y = MatMul (m, c)",
        "ys = Slice (a, one, end, last) yt = Slice (w, one, end) y = MatMul (ys, yt)",
    ]
    inputs = {"a": (2, 3, 5, 8), "m": (7, 8), "v": (8,), "r": (7, 16)}
    check_layers(device, element, layers, inputs, {"w": (8, 16), "b": (16,), "c": (5, 8, 3)})


@pytest.mark.parametrize("element", DTYPES)
def test_convolutions(device, element):
    layers = [
        "yc = Conv <pads = [1, 1, 1, 1]> (x, w, b) ys = Add (yc, x) y = Relu (ys)",
        "y = Conv <strides = [2, 1], dilations = [1, 2]> (x, w)",
        "y = Conv <strides = [2, 2], pads = [0, 0, 1, 1]> (x, w, b)",
        "y = Conv <group = 4> (x, depthwise, b)",
        "y = Conv <group = 2> (x, grouped)",
        "y = Conv (x, given)",
        "y = Conv <pads = [2, 2]> (line, w1)",
        "y = Conv (volume, w3)",
        "y = ConvTranspose <strides = [2, 2], pads = [1, 1, 0, 0]> (x, w, b)",
        "y = ConvTranspose <group = 2> (x, grouped, b)",
    ]
    inputs = {
        "x": (2, 4, 8, 9),
        "line": (1, 2, 9),
        "volume": (1, 2, 3, 4, 5),
        "given": (3, 4, 2, 2),
    }
    weights = {"w": (4, 4, 3, 3), "b": (4,), "depthwise": (4, 1, 3, 3), "grouped": (4, 2, 1, 2)}
    weights |= {"w1": (3, 2, 4), "w3": (3, 2, 2, 2, 2)}
    check_layers(device, element, layers, inputs, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_may_lie_at_any_offset_in_the_file(device, dtype, tmp_path):
    element = "float" if dtype == np.float32 else "double"  # The CPU's library takes only float.
    x, weight = normal(3, 64, dtype=dtype), normal(64, 80, dtype=dtype)
    model = parse(f"({element}[3,64] x) => ({element}[] y) {{ y = MatMul (x, w) }}", w=weight)
    for shift in range(4):
        model.producer_name = "x" * shift
        path = tmp_path / f"{shift}.onnx"
        path.write_bytes(model.SerializeToString())
        assert_close(Backend.run_model(path, [x], device), [x @ weight])


def test_kernels_that_differ_only_in_a_scalar_or_an_offset_are_one(monkeypatch, tmp_path):
    parts = [f"p{i}" for i in range(48)]
    nodes = " ".join(f"{name} = Mul (x, k{name})" for name in parts)
    model = parse(
        f"(float[3,5] x) => (float[] y) {{ {nodes} y = Concat <axis = 1> ({', '.join(parts)}) }}",
        **{f"k{name}": np.float32(i + 1.5) for i, name in enumerate(parts)},
    )
    monkeypatch.setenv("SLUICE_DUMP_DIR", str(tmp_path))
    check(model, "CPU", x=normal(3, 5))
    [source] = tmp_path.glob("*/kernels.cpp")
    assert source.read_text().count('extern "C" int sluice_') == 2  # The first part, and the rest.


@pytest.mark.parametrize(("taps", "dilation"), [(7, 12), (25, 1)])
def test_a_wide_convolution_of_sound_adds_its_residual(taps, dilation):
    window = f"dilations = [{dilation}], pads = {[taps // 2 * dilation] * 2}"
    model = parse(
        f"""(float[1,128,50] x) => (float[] y) {{
            c = Conv <{window}> (x, w)
            s = Add (c, x)
            y = Relu (s)
        }}""",
        w=normal(128, 128, taps),
    )
    check(model, "CPU", x=normal(1, 128, 50))


def test_products_along_one_axis_serve_any_length_with_the_same_bits_in_each_run():
    layers = [
        "yc = Conv <pads = [9, 9], dilations = [3]> (x, w, b) ys = Add (yc, x) y = Relu (ys)",
        "y = Conv <pads = [20, 1], strides = [3]> (x, w)",
        "y = Conv (x, point)",
        "y = ConvTranspose <strides = [3], pads = [2, 1], output_padding = [2]> (x, w, b)",
        "y = ConvTranspose <strides = [7]> (x, w)",
        "y = ConvTranspose <strides = [9]> (x, w)",
        "y = ConvTranspose <pads = [3, 3]> (x, w)",
        "yt = Transpose <perm = [0, 2, 1]> (x) yp = MatMul (yt, wide) y = MatMul (yp, tall)",
    ]
    nodes = " ".join(layer.replace("y", f"y{i}") for i, layer in enumerate(layers))
    results = ", ".join(f"float[] y{i}" for i in range(len(layers)))
    shapes = {"w": (70, 70, 7), "b": (70,), "point": (32, 70, 1)}
    shapes |= {"wide": (70, 600), "tall": (600, 17)}
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    model = parse(f"(float[2,70,n] x) => ({results}) {{ {nodes} }}", **weights)
    prepared = Backend.prepare(model)
    for length in (211, 2, 17, 400):
        inputs = {"x": normal(2, 70, length)}
        first = prepared.run(inputs)
        assert_close(first, truth(model, inputs))
        assert_close(prepared.run(inputs), first, 0)
