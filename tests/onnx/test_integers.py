"""Quantized models multiply bytes, and give what onnxruntime gives."""

import os

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import sluice
from sluice.onnx import Backend
from tests.onnx.support import assert_close, check, normal, parse, truth


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def multiplies_bytes(text):
    products = [line for line in text.splitlines() if "= matmul(" in line or "= conv(" in line]
    return products and all(": int32[" in line for line in products)


@pytest.mark.parametrize("a", ["uint8", "int8"])
@pytest.mark.parametrize("b", ["uint8", "int8"])
def test_a_matmul_is_exact_for_any_signs_and_zero_points(a, b, device):
    weight, zeros = codes(b, 70, 33), codes(b, 33)
    model = parse(
        f"({a}[2,5,70] x, {a} zero) => (int32[] y) {{ y = MatMulInteger (x, w, zero, zeros) }}",
        w=weight,
        zeros=zeros,
    )
    x, prepared = codes(a, 2, 5, 70), Backend.prepare(model, device)
    inputs = [x, np.array(7, a)]
    wanted = (np.int32(x) - 7) @ (np.int32(weight) - zeros)
    np.testing.assert_array_equal(prepared.run(inputs)[0], wanted, strict=True)
    assert multiplies_bytes(prepared.describe(inputs))


@pytest.mark.parametrize("instructions", ["ALL", "AVX2"])
def test_the_largest_sums_are_exact_with_and_without_vnni(instructions, cli, tmp_path):
    products = [
        ("MatMulInteger", (4, 2048), (2048, 16)),
        ("MatMulInteger", (3, 101, 33), (3, 33, 21)),
        ("ConvInteger <pads = [1, 0, 2, 1], strides = [2, 1]>", (2, 3, 19, 8), (35, 3, 3, 2)),
        ("ConvInteger <group = 20, pads = [1, 1, 1, 1]>", (1, 20, 9, 9), (20, 1, 3, 3)),
        ("ConvInteger <group = 3, dilations = [2, 2]>", (1, 3, 9, 9), (3, 1, 3, 3)),
        ("ConvInteger <group = 4, pads = [7, 7, 7, 7]>", (1, 4, 3, 3), (4, 1, 15, 15)),
        ("ConvInteger <group = 4>", (1, 4, 9, 9), (8, 1, 3, 3)),
        ("ConvInteger <group = 16, pads = [3, 0]>", (2, 16, 30), (16, 1, 5)),
        ("ConvInteger <group = 2, dilations = [1, 2, 1]>", (1, 6, 4, 5, 3), (4, 3, 2, 2, 2)),
    ]
    if instructions == "ALL":  # The others are for the corners of Sluice's own kernel.
        del products[1:]
    inputs, weights, nodes = {}, {}, []
    for i, (op, x, weight) in enumerate(products):
        inputs[f"x{i}"] = 255 - codes("uint8", *x) % 3
        weights[f"w{i}"] = 127 - codes("int8", *weight) % 3
        nodes.append(f"y{i} = {op} (x{i}, w{i})")
        np.save(tmp_path / f"x{i}.npy", inputs[f"x{i}"])
    given = ", ".join(f"uint8{list(x.shape)} {name}" for name, x in inputs.items())
    results = ", ".join(f"int32[] y{i}" for i in range(len(products)))
    model = parse(f"({given}) => ({results}) {{ {' '.join(nodes)} }}", **weights)
    onnx.save(model, tmp_path / "m.onnx")

    flags = [f"--input={name}={name}.npy" for name in inputs]
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    cli("infer", "m.onnx", *flags, "--output=.", cwd=tmp_path, env=limited, check=True)
    for i, wanted in enumerate(Backend.run_model(model, inputs, "INTERPRETER")):
        np.testing.assert_array_equal(np.load(tmp_path / f"y{i}.npy"), wanted, str(products[i]))


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_a_convolution_pads_with_its_zero_point(groups, device):
    model = parse(
        f"""(uint8[2,8,7,6] x, uint8 zero) => (int32[] y) {{
            y = ConvInteger <group = {groups}, pads = [1, 2, 0, 1], strides = [2, 1]>
                (x, w, zero, q)
        }}""",
        w=codes("uint8", 16, 8 // groups, 3, 3),
        q=np.uint8(100),
    )
    inputs = {"x": codes("uint8", 2, 8, 7, 6), "zero": np.array(9, "uint8")}
    assert multiplies_bytes(check(model, device, 0, **inputs))


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_file_from_onnxruntimes_quantizer_runs_as_integers(form, tmp_path, device):
    model = parse(
        """(float[2,4,8,8] x) => (float[2,40] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            r = Relu (c)
            f = Flatten (r)
            y = MatMul (f, v)
        }""",
        w=normal(16, 4, 3, 3),
        b=normal(16),
        v=normal(1024, 40),
    )
    inputs, path = {"x": normal(2, 4, 8, 8)}, tmp_path / "quantized.onnx"
    onnx.save(model, path)
    # With 7-bit weights, onnxruntime is exact on every processor.
    if form == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    else:

        class Samples(list, quantization.CalibrationDataReader):
            def get_next(self):
                return self.pop() if self else None

        settings = {"per_channel": True, "reduce_range": True}
        chosen = quantization.QuantFormat[form]
        quantization.quantize_static(path, path, Samples([inputs]), chosen, **settings)
    model = onnx.load(path)
    prepared = Backend.prepare(model, device)
    assert_close(prepared.run(inputs), truth(model, inputs), 0.01)  # One step of the output.
    assert device == "CUDA" or multiplies_bytes(prepared.describe(inputs))


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -7)])
def test_bytes_stay_bytes_through_a_convolution_and_a_pool(dtype, zero, tmp_path):
    """The scales are powers of two, so there are many ties and only one right answer."""
    model = parse(
        f"""({dtype}[n,8,9,7] x) => ({dtype}[] y, {dtype}[] z) {{
            a = DequantizeLinear (x, half, zero)
            v = DequantizeLinear <axis = 0> (w, steps)
            c = Conv <group = 2, pads = [1, 2, 0, 1], strides = [2, 1]> (a, v, b)
            r = Relu (c)
            q = QuantizeLinear (r, scale, zero)
            d = DequantizeLinear (q, scale, zero)
            p = MaxPool <kernel_shape = [2, 2], pads = [1, 0, 0, 1]> (d)
            y = QuantizeLinear (p, scale, zero)
            z = QLinearConv <group = 2, dilations = [2, 1]>
                (x, half, zero, w, half, none, scale, zero)
        }}""",
        w=codes("int8", 16, 4, 3, 3) // 32,
        steps=np.float32([0.25, 0.5, 1, 0] * 4),
        b=np.arange(16, dtype=np.float32),
        half=np.float32(0.5),
        scale=np.float32(4),
        zero=np.array(zero, dtype),
        none=np.int8(0),
    )
    onnx.save(model, tmp_path / "m.onnx")
    sluice.onnx.compile(tmp_path / "m.onnx", tmp_path / "compiled", "cpu")
    inputs = {"x": codes(dtype, 2, 8, 9, 7)}
    wanted = Backend.run_model(model, inputs, "INTERPRETER")
    assert_close(Backend.run_model(tmp_path / "compiled", inputs), wanted, 0)
    assert_close(wanted[:1], truth(model, inputs)[:1], 0)
    text = Backend.prepare(model).describe(inputs)
    assert text.count("requantized_conv") == 2 and "= quantize(" not in text
