import numpy as np
import onnx
import pytest

import sluice
from bench.npu.networks import Network, cosine, encoder, reference_outputs, relative_error
from sluice.npu import OfflineCompiler

WRAPPERS = {
    "a.json": '{"default": {"weight": 4}, "override": {"block1/up": {"weight": 2}}}',
    "b.yaml": "defaults: {weight: 4}\nlayers:\n  block1/up:\n    weight: 2\n",
    "c.yaml": "quantization:\n  defaults: {weight: 4}\n"
    "  overrides:\n    layer.block1/up: {weight: 2}",
    "saved.json": '\ufeff{"version": 1,\r\n"default": {"weight": 4.0},\r\n'
    '"override": {"block1/u*": {"weight": "2"}}}\r\n',
}


@pytest.fixture(scope="module")
def model():
    return encoder(tokens=8, width=32, heads=2, blocks=2)


def weight_bits(artifact):
    return {n["id"]: n["qbits_weight"] for n in artifact.ir["nodes"] if n["op_type"] == "GEMM"}


@pytest.mark.parametrize("name", WRAPPERS)
def test_reads_each_wrapper(model, tmp_path, name):
    (tmp_path / name).write_text(WRAPPERS[name], newline="")
    bits = weight_bits(OfflineCompiler.compile(model, qconfig=tmp_path / name))
    assert bits.pop("block1/up") == 2
    assert set(bits.values()) == {4}


def test_the_most_specific_setting_wins(model):
    layers = {"block0/q": {"weight": 16}, "block0": {"weight": 2}, "*": {"weight": 4}}
    bits = weight_bits(OfflineCompiler.compile(model, qconfig={"layers": layers}))
    assert (bits["block0/q"], bits["block0/k"], bits["block1/q"]) == (16, 2, 4)


@pytest.mark.parametrize(
    ("qconfig", "message"),
    [
        ({"default": {"wieght": 4}}, "wieght"),
        ({"defualt": {}}, "defualt"),
        ({"default": {"weight": 3}}, "not 3"),
        ({"default": {"weight": 2}}, "weight is 2 bits.*has 4, 8"),
        ({"layers": {"block0/upp": {"weight": 4}}}, "'block0/upp'.*did you mean 'block0/up'"),
        ({"layers": {"block0/up": {"activation": 2}}}, "'block0/up': activation is 2 bits"),
        ({"layers": {"block0/attention": {"heads": {2: {"kv": 4}}}}}, "no head 2"),
        ({"version": 2}, "newer"),
        ({"quantization": {"version": 2}}, "newer"),
        ({"quantization": {"quantization": {"default": {"weight": 4}}}}, "wrapped twice"),
    ],
)
def test_a_bad_setting_is_named(model, qconfig, message):
    with pytest.raises(sluice.InputError, match=message):
        OfflineCompiler.compile(model, {"widths": {"weight": [4, 8]}}, qconfig)


def test_error_grows_as_weights_narrow_and_falls_with_groups(compiled):
    net = Network()
    uneven = net.weights(256, 64) * np.repeat(np.float32([1, 8, 1, 1]), 64)[:, None]
    model = net.model(y=net.MatMul(net.input("x", [32, 256]), uneven))
    inputs = {"x": net.weights(32, 256)}
    expected = reference_outputs(model, inputs)["y"]

    def error(weight, group_size):
        qconfig = {"default": {"weight": weight, "activation": 32, "group_size": group_size}}
        y = compiled(model, qconfig=qconfig).run(inputs)["y"]
        return np.linalg.norm(y - expected) / np.linalg.norm(expected)

    assert error(8, 0) < 0.02 < error(4, 32) < error(4, 0) < 0.25 < error(2, 32) < error(2, 0) < 0.6


def test_a_few_large_channels_after_a_norm_do_not_drown_the_rest(compiled):
    net = Network()
    gamma = np.float32([200] + [1] * 63)
    normalized = net.LayerNormalization(net.input("x", [64, 64]), gamma)
    model = net.model(y=net.MatMul(normalized, net.weights(64, 64) / gamma[:, None]))
    inputs = {"x": net.weights(64, 64)}
    y = compiled(model, calibration=inputs).run(inputs)["y"]
    assert cosine(y, reference_outputs(model, inputs)["y"]) > 0.99


@pytest.mark.parametrize("qconfig", ["w8a8", "fp32"])
@pytest.mark.parametrize("weights", ["per_channel", "unsigned", "blocks"])
def test_scales_of_a_qdq_model_are_kept(tmp_path, qconfig, weights):
    net = Network()

    def rounded(x, scale, zero_point):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero_point), scale, zero_point)

    def integers(*shape):
        return net.random.integers(-127, 128, shape).astype(np.int8)

    def scales(*shape):
        return net.random.uniform(1e-3, 2e-3, shape).astype(np.float32)

    x = rounded(net.input("x", [1, 8, 6, 6]), 0.03125, np.uint8(120))
    kernel = net.DequantizeLinear(integers(16, 8, 3, 3), scales(16), axis=0)
    x = rounded(net.Relu(net.Conv(x, kernel, pads=[1] * 4, name="conv")), 0.015625, np.int8(-128))
    matrix = {
        "per_channel": lambda: net.DequantizeLinear(integers(576, 10), scales(10), axis=1),
        "unsigned": lambda: net.DequantizeLinear(
            integers(576, 10).view(np.uint8), 1e-3, np.uint8(99)
        ),
        "blocks": lambda: net.DequantizeLinear(
            integers(576, 10), scales(18, 10), axis=0, block_size=32
        ),
    }[weights]()
    model = net.model(y=net.MatMul(net.Flatten(x), matrix, name="fc"))

    artifact = OfflineCompiler.compile(model, qconfig=qconfig)
    products = [e for e in artifact.cmdq["cmdq"] if e["opcode"] == "TE_GEMM_TILE"]
    assert {(e["qbits_weight"], e["qbits_activation"]) for e in products} == {(8, 8)}
    formats = {t["name"]: (t.get("scale"), t.get("zero_point")) for t in artifact.ir["tensors"]}
    assert (formats["x"], formats["conv"]) == ((0.03125, -8), (0.015625, -128))
    artifact.save(tmp_path)
    inputs = {"x": net.weights(1, 8, 6, 6)}
    y = sluice.npu.Simulator(tmp_path).run(inputs)["y"]
    assert relative_error(y, reference_outputs(model, inputs)["y"]) < 1e-3


def test_takes_what_onnxruntimes_quantizer_writes(compiled, tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    net = Network(opset=17)
    x = net.Relu(net.Conv(net.input("x", [1, 4, 12, 12]), net.weights(8, 4, 3, 3), net.weights(8)))
    x = net.Add(x, net.Conv(x, net.weights(8, 1, 3, 3), net.weights(8), group=8, pads=[1] * 4))
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    model = net.model(y=net.Gemm(x, net.weights(30, 200), net.weights(30), transB=1))
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "float.onnx")
    inputs = {"x": net.weights(1, 4, 12, 12)}

    class Reader(CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self):
            return next(self.samples, None)

    quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(), per_channel=True)
    y = compiled(tmp_path / "qdq.onnx").run(inputs)["y"]
    assert relative_error(y, reference_outputs(tmp_path / "qdq.onnx", inputs)["y"]) < 0.02
