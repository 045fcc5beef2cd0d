"""onnxruntime's own ops, beside onnxruntime."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import sluice
from sluice.onnx import Backend
from tests.onnx.support import assert_close, normal, parse, truth


def single(op, inputs, outputs=1, **attributes):
    """A model of one node, and its inputs. `outputs` is a count, or the indices that are used."""
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    used = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{i}" if i in used else "" for i in range(max(used) + 1)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        ports,
        [helper.make_empty_tensor_value_info(name) for name in results if name],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


f32, i32, u8 = np.float32, np.int32, np.uint8
X, ROW = normal(2, 3, 32), normal(32)
KV, PAST, ANGLES = normal(2, 3, 16), normal(2, 2, 4, 8), normal(16, 8)
KEPT = i32([[1, 1, 0], [1, 1, 1]])
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
NEXT_TOKEN = [X[:, :1], KV[:, :1], -KV[:, :1], PAST, -PAST, i32([4, 4]), i32(5)]
PROMPT = [X, KV, -KV, None, None, i32([2, 2]), i32(3)]
QUANTIZED = [codes(2, 4, 4, 4), f32(0.1), u8(30)]
RESULT = [f32(0.13), u8(90)]
BLOCKS = {"K": 32, "N": 6, "block_size": 16}
CASES = [
    single("Gelu", [X]),
    single("BiasGelu", [X, ROW]),
    single("FastGelu", [X, ROW]),
    single("QuickGelu", [X], alpha=1.3),
    single("SimplifiedLayerNormalization", [X, ROW], epsilon=1e-3),
    single("SkipLayerNormalization", [X, X * X, ROW, -ROW, ROW * 2], (0, 3)),
    single("SkipSimplifiedLayerNormalization", [X, X * X, ROW], (0, 3), epsilon=1e-5),
    single(
        "EmbedLayerNormalization",
        [KEPT * 3, KEPT, normal(5, 32), normal(4, 32), normal(2, 32), ROW, -ROW, KEPT],
        2,
    ),
    single("FusedMatMul", [X, X], transB=1, alpha=0.5),
    single("FusedMatMul", [X, normal(3, 32, 4)], transBatchA=1),
    single("FusedGemm", [X[0], normal(32, 32), ROW], activation="LeakyRelu", activation_alpha=0.2),
    single(
        "FusedConv", [PAST, normal(3, 2, 1, 3)], activation="Clip", activation_params=[0.0, 1.0]
    ),
    single("Attention", [X, normal(32, 96) / 6, normal(96), KEPT], num_heads=4),
    single("Attention", [X, normal(32, 96) / 6, normal(96), i32([2, 3])], num_heads=4),
    single(
        "Attention",
        [X, normal(32, 48) / 6, normal(48), None, np.stack([PAST, -PAST])],
        2,
        num_heads=2,
        unidirectional=1,
    ),
    single("MultiHeadAttention", [X, -X, X * X, normal(96), KEPT, normal(1, 4, 3, 3)], num_heads=4),
    single("MultiHeadAttention", [KV, KV, -KV, None, None, None, PAST, -PAST], 3, num_heads=2),
    single("RotaryEmbedding", [X, KEPT.astype(np.int64), np.cos(ANGLES), np.sin(ANGLES)]),
    single("RotaryEmbedding", [X, np.int64([2]), np.cos(ANGLES), np.sin(ANGLES)], interleaved=1),
    single("GroupQueryAttention", PROMPT, 3, **GROUPS),
    single("GroupQueryAttention", NEXT_TOKEN, 3, **GROUPS),
    single("GroupQueryAttention", NEXT_TOKEN, 3, **GROUPS, softcap=2.0, local_window_size=2),
    single(
        "GroupQueryAttention",
        [normal(2, 3, 64), None, None, *PROMPT[3:], np.cos(ANGLES), np.sin(ANGLES)],
        3,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
    ),
    single("MatMulNBits", [X, codes(6, 2, 8), normal(6, 2)], bits=4, **BLOCKS),
    single("MatMulNBits", [X, codes(6, 2, 8), normal(12), codes(6)], bits=4, **BLOCKS),
    single("GatherBlockQuantized", [codes(5, 16), np.int64([4, 1]), normal(5, 2)], block_size=16),
    # Without VNNI, onnxruntime is exact only for weights of seven bits.
    single("DynamicQuantizeMatMul", [X, codes(32, 32, dtype=np.int8) - 50, ROW, None, ROW]),
    single("MatMulIntegerToFloat", [codes(3, 32), codes(32, 32), f32([0.1]), ROW, u8([7])]),
    single("QGemm", [codes(3, 8), f32(0.1), u8(3), codes(8, 4), f32(0.2), u8(9), i32([1] * 4)]),
    single("QLinearAdd", [*QUANTIZED, codes(4), f32(0.2), u8(5), *RESULT]),
    single("QLinearMul", [*QUANTIZED, codes(4), f32(0.02), u8(5), *RESULT]),
    single("QLinearSigmoid", [*QUANTIZED, *RESULT]),
    single("QLinearLeakyRelu", [*QUANTIZED, *RESULT], alpha=0.3),
    single("QLinearGlobalAveragePool", [*QUANTIZED, *RESULT], channels_last=1),
    single("QLinearAveragePool", [*QUANTIZED, *RESULT], kernel_shape=[2, 2]),
    single("QLinearSoftmax", [*QUANTIZED, f32(1 / 256), u8(0)], axis=1, opset=13),
    single("QLinearConcat", [*RESULT, *QUANTIZED, *QUANTIZED], axis=1),
]


@pytest.mark.parametrize(("model", "inputs"), CASES, ids=[m.graph.name for m, _ in CASES])
def test_an_op_gives_what_onnxruntime_gives(model, inputs):
    outputs = Backend.prepare(model, "INTERPRETER").run(inputs)
    for output, wanted in zip(outputs, truth(model, inputs), strict=True):
        # A value halfway between two steps may round either way.
        assert_close([output], [wanted], 1.5 / wanted.max() if wanted.dtype == u8 else 2e-5)


def test_a_file_that_the_optimiser_saved_runs(tmp_path, device):
    model = parse(
        """(float[2,3,32] x) => (float[2,3,32] y) {
            p = MatMul (x, w)
            b = Add (p, bias)
            g = Gelu (b)
            s = Add (g, x)
            n = LayerNormalization (s, bias, bias)
            t = Sigmoid (n)
            y = Mul (n, t)
        }""",
        w=normal(32, 32),
        bias=ROW,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = saved = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert "com.microsoft" in {node.domain for node in onnx.load(saved).graph.node}
    assert_close(Backend.prepare(saved, device).run([X]), truth(model, {"x": X}))


def test_an_attribute_that_is_not_supported_is_named():
    model, inputs = single("Attention", [X, normal(32, 96)], num_heads=4, do_rotary=1)
    with pytest.raises(sluice.UnsupportedError, match="do_rotary"):
        Backend.prepare(model, "INTERPRETER").run(inputs)


@pytest.mark.parametrize(("block", "has_zeros"), [(16, True), (32, False), (128, True)])
def test_four_bit_weights_stay_packed_for_any_count_of_rows(block, has_zeros, tmp_path, device):
    blocks, columns = 384 // block, 101
    weights = [255 - codes(columns, blocks, block // 2) * 2, normal(columns, blocks)]
    weights += [codes(columns, (blocks + 1) // 2) if has_zeros else None, None, normal(columns)]
    sizes = {"K": 384, "N": columns, "block_size": block}
    model, feeds = single("MatMulNBits", [normal(1, 384), *weights], **sizes)
    del feeds["x0"], model.graph.input[1:]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in feeds.items())
    onnx.save(model, tmp_path / "model.onnx")
    sluice.onnx.compile(tmp_path / "model.onnx", tmp_path / "compiled", device.lower())
    assert (tmp_path / "compiled" / "weights.bin").stat().st_size < 384 * columns

    prepared = Backend.prepare(tmp_path / "compiled", device)
    for rows in (1, 2, 3, 7, 40):
        inputs = {"x0": normal(rows, 384)}
        assert_close(prepared.run(inputs), truth(model, inputs))


@pytest.mark.gpu
def test_four_bit_weights_of_halves_are_widened_inside_their_matmul(monkeypatch, tmp_path):
    weights = [255 - codes(96, 12, 16) * 2, normal(96, 12, dtype=np.float16) / 16]
    x = normal(1, 384, dtype=np.float16)
    model, feeds = single("MatMulNBits", [x, *weights], K=384, N=96, block_size=32)
    del feeds["x0"], model.graph.input[1:]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in feeds.items())
    monkeypatch.setenv("SLUICE_DUMP_DIR", str(tmp_path))
    assert_close(Backend.prepare(model, "CUDA").run([x]), truth(model, {"x0": x}), 3e-3)
    (summary,) = tmp_path.glob("*/summary.txt")
    assert re.findall("kernel sluice_([a-z]+)|library call", summary.read_text()) == ["matmul"]


@pytest.mark.parametrize("columns", [(), (32,)])
def test_a_quantized_lstm_is_within_onnxruntimes_rounding_of_its_activations(columns):
    scales = np.abs(normal(2, *columns)) / 300 + 0.002
    zeros = np.zeros((2, *columns), np.int8) + (0 if columns else 9)
    weights = [codes(2, rows, 32, dtype=np.int8) - 50 for rows in (6, 8)]
    inputs = [normal(5, 2, 6), *weights, normal(2, 64), *[None] * 4, *[scales, zeros] * 2]
    model, feeds = single(
        "DynamicQuantizeLSTM", inputs, 3, hidden_size=8, direction="bidirectional"
    )
    assert_close(Backend.run_model(model, feeds, "INTERPRETER"), truth(model, feeds), 0.02)
