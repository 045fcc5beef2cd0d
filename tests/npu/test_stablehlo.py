"""StableHLO in and out, against JAX."""

import json
import os

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sluice
from bench.npu.networks import (
    Network,
    cosine,
    encoder,
    llama,
    reference_generation,
    reference_outputs,
    relative_error,
)
from sluice.npu import OfflineCompiler

jax.config.update("jax_platforms", "cpu")
RANDOM = np.random.default_rng(0)
NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shape, fan_in=1):
    return (RANDOM.standard_normal(shape) * fan_in**-0.5).astype(np.float32)


def exported(function, *inputs):
    return jax.export.export(jax.jit(function))(*inputs)


def run_with_xla(text, *inputs):
    backend = jax.extend.backend.get_backend("cpu")
    with jax.enable_x64():
        program = backend.compile_and_load(text, backend.devices()[:1])
        return [np.asarray(y) for y in program.execute([jax.device_put(x) for x in inputs])]


def cnn(x, w=(normal(3, 3, 3, 16, fan_in=27), normal(3, 3, 1, 16, fan_in=9), normal(16, 10))):  # noqa: B008
    with jax.named_scope("stem"):
        x = lax.conv_general_dilated(x, w[0], (2, 2), "SAME", dimension_numbers=NHWC)
        x = jax.nn.relu((x + w[2][:, 0] - w[2][:, 1]) * w[2][:, 2] + w[2][:, 3])
    x += jax.nn.relu6(
        lax.conv_general_dilated(
            x, w[1], (1, 1), "SAME", dimension_numbers=NHWC, feature_group_count=16
        )
    )
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    return x.mean((1, 2)) @ w[2]


QKV, OUT, UP, DOWN = (
    normal(*shape, fan_in=32) for shape in ((3, 32, 4, 8), (4, 8, 32), (32, 64), (64, 32))
)
GAIN, SHIFT = 1 + normal(32, fan_in=64), normal(32, fan_in=64)


def transformer_block(x):
    h = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * GAIN + SHIFT
    q, k, v = (jnp.einsum("btd,dhe->bthe", h, w) + w[0] for w in QKV)
    scores = jnp.einsum("bqhe,bkhe->bhqk", q, k) / 8**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
    x += jnp.einsum("bqhe,hed->bqd", jnp.einsum("bhqk,bkhe->bqhe", weights, v), OUT)
    mean = x.mean(-1)  # The same norm as Flax spells it.
    variance = jnp.maximum(0, jnp.square(x).mean(-1) - jnp.square(mean))
    h = (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * GAIN) + SHIFT
    return x + (jax.nn.gelu(h @ UP, approximate=False) + jax.nn.silu(h @ UP)) @ DOWN


NETWORKS = {
    "cnn": (cnn, (2, 16, 16, 3), "CONV_2D DEPTHWISE_CONV MAXPOOL AVGPOOL REDUCE_MEAN"),
    "transformer": (transformer_block, (2, 12, 32), "LAYER_NORM ATTENTION GELU SILU"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_goes_from_jax_to_the_npu_and_back(compiled, tmp_path, name):
    network, shape, layers = NETWORKS[name]
    x, samples = normal(*shape), normal(8, *shape)
    expected, module = np.asarray(network(x)), exported(network, x).mlir_module().encode()
    assert relative_error(compiled(module, qconfig="fp32").run({"x": x})["result"], expected) < 1e-5
    quantized = compiled(module, calibration={"x": samples}, host=False)
    assert cosine(quantized.run({"x": x})["result"], expected) > 0.998
    found = {layer["op_type"] for layer in quantized.figures()["layers"]}
    assert (
        {*layers.split(), "GEMM"}
        <= found
        <= {*layers.split(), "GEMM", "ADD", "COPY", "QUANTIZE", ""}
    )

    OfflineCompiler.compile(module).save(tmp_path, dump=True)
    (y,) = run_with_xla((tmp_path / "graph.mlir").read_text(), x)
    assert relative_error(y, expected) < 1e-5
    again = compiled(tmp_path / "graph.mlir", qconfig="fp32").run({"x": x})["result"]
    assert relative_error(again, expected) < 1e-5


def conv(x, weights, *window, **options):
    return lax.conv_general_dilated(x[None], weights, *window, **options)


W = normal(4, 4, 3)
PICKS = np.array([[3, 0, 5], [1, 1, 2]])
OPS = {
    "arithmetic": lambda x: (jnp.tanh(x) ** 3 - jnp.expm1(x) / jnp.cbrt(2 + x * x), x % 0.7),
    "rounding": lambda x: (lax.round(3 * x), jnp.round(3 * x), (9 * x).astype(int) // 2),
    "special": lambda x: (jax.scipy.special.erfc(x), jnp.arctan2(x, x[::-1]), jnp.sinh(x)),
    "activations": lambda x: (jax.nn.gelu(x), jax.nn.softplus(x), jax.nn.log_softmax(x, 1)),
    "booleans": lambda x: ((x > 1).any(0) ^ (x > -1).all(0), jnp.isfinite(x) & (x != x[0])),
    "reductions": lambda x: (x.max((0, 2), initial=2), x.prod(0), x[:1].sum(0), x.std(1)),
    "of a broadcast": lambda x: jnp.broadcast_to(x[0, 0], (3, 2, 5)).sum(1).reshape(5, 3),
    "positions": lambda x: (x.argmax(1), x.argmin(0), lax.top_k(x, 2), jnp.argsort(x, 1)),
    "running": lambda x: (x.cumsum(1), lax.cumsum(x, 2, reverse=True), lax.cummin(x, 0)),
    "views": lambda x: jnp.concatenate([x.T[::-1, 1::2].reshape(5, -1), x[0, :5]], 1),
    "pads": lambda x: (lax.pad(x, 2.0, [(1, -1, 0), (-1, 2, 2), (0, 0, 1)]), jnp.pad(x, 1, "edge")),
    "products": lambda x: (
        jnp.einsum("abc,adc->dab", x, x),
        jnp.einsum("oa,abc->obc", W[..., 0], x),
        x[0, 0] @ x[1, 1],
        jnp.einsum("abc,abd->cd", x, x),
    ),
    "attention": lambda x: jax.nn.dot_product_attention(x, x[:, :2], x[:, 2:4], is_causal=True),
    "convolutions": lambda x: (
        conv(x[..., 0], W, (2,), [(2, -1)], rhs_dilation=(2,)),
        conv(x[..., 0], W, (1,), [(2, 1)], lhs_dilation=(2,)),
        conv(x[..., 0], W[:, :2], (2,), [(3, 3)], lhs_dilation=(3,), feature_group_count=2),
    ),
    "resize": lambda x: [jax.image.resize(x, (4, 12, 7), how) for how in ("nearest", "linear")],
    "gathers": lambda x: (
        x[:, PICKS],
        x[PICKS % 4, :, PICKS % 5],
        jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
        jax.vmap(lambda row: lax.dynamic_slice(row, (row[0].argmax(), 1), (2, 3)))(x),
    ),
    "updates": lambda x: (
        lax.dynamic_update_slice(x, -x[:2, :3], (x[0, 0].argmax(), 2, 0)),
        lax.dynamic_slice(x, (1, x[1, 1].argmax(), 0), (2, 3, 5)),
        x.at[1:3, 2].set(0.0),
        x.at[x[0].argmax(0) + 1].add(x[0] * 2),
    ),
    "control": lambda x: (
        lax.scan(lambda h, row: (jnp.tanh(h + row), h), x[0], x),
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    ),
    "bfloat16": lambda x: [
        x * W[0, 0, 0],
        *(w.astype(jnp.bfloat16) + 0 * x[0, 0, 0] for w in (W, QKV)),
    ],
}


@pytest.mark.parametrize("name", OPS)
def test_ops_give_what_jax_gives_both_ways(compiled, tmp_path, name):
    x = np.random.default_rng(1).standard_normal((4, 6, 5), np.float32)
    function = jax.jit(lambda x: jax.tree.leaves(OPS[name](x)))
    expected = function(x)
    for module, key in (
        (exported(function, x).mlir_module(), "x"),
        (function.lower(x).as_text(), "arg0"),
    ):
        outputs = compiled(module.encode(), qconfig="fp32").run({key: x})
        for index, y in enumerate(expected):
            np.testing.assert_allclose(outputs[f"result[{index}]"], y, 1e-4, 1e-5, strict=True)

    OfflineCompiler.compile(module.encode()).save(tmp_path, dump=True)
    for y, wanted in zip(
        run_with_xla((tmp_path / "graph.mlir").read_text(), x), expected, strict=True
    ):
        np.testing.assert_allclose(y, wanted, 1e-4, 1e-5, strict=True)


def pools():
    net = Network()
    x = net.Conv(net.input("x", [1, 3, 9, 10]), net.weights(4, 3, 3, 3), name='a "name"\n')
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    ends = [net.AveragePool(x, count_include_pad=n, **window) for n in (0, 1)]
    return net.model(y=net.Concat(net.MaxPool(x, **window), *ends, axis=1))


@pytest.mark.parametrize(
    ("model", "shape"),
    [(pools(), (1, 3, 9, 10)), (encoder(8, 16, 2), (1, 8, 16))],
    ids=["cnn", "block"],
)
def test_an_onnx_model_is_dumped_as_stablehlo(tmp_path, model, shape):
    x = normal(*shape)
    OfflineCompiler.compile(model).save(tmp_path, dump=True)
    (y,) = run_with_xla((tmp_path / "graph.mlir").read_text(), x)
    assert relative_error(y, reference_outputs(model, {"x": x})["y"]) < 1e-5


def test_a_decoder_is_dumped_as_its_first_prefill(tmp_path):
    model, prompt = llama(window=3), [3, 1, 4, 1, 5, 9]
    artifact = OfflineCompiler.compile(model, context=16, prefill=6)
    artifact.save(tmp_path, dump=True)
    given = {"input_ids": [prompt], "position_ids": [range(6)], "last_index": [5]}
    ports = json.loads((tmp_path / "program.json").read_text())["inputs"]
    inputs = (np.array(given[port["name"]]) for port in ports)
    (y,) = run_with_xla((tmp_path / "graph.mlir").read_text(), *inputs)
    assert relative_error(y.ravel(), reference_generation(model, prompt, 1)[1][0]) < 1e-5


def test_the_command_takes_bytecode_and_names_its_layers(cli, tmp_path):
    x = normal(1, 8, 8, 3)
    (tmp_path / "cnn.bin").write_bytes(exported(cnn, x).mlir_module_serialized)
    np.save(tmp_path / "x.npy", x)
    cli(*"compile cnn.bin --target npu --qconfig fp32 -o out".split(), cwd=tmp_path, check=True)
    run = cli(*"simulate out --input x=x.npy --output y --json".split(), cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "y" / "result.npy"), np.asarray(cnn(x))) < 1e-5
    assert "stem/conv_general_dilated" in [
        each["name"] for each in json.loads(run.stdout)["layers"]
    ]

    (tmp_path / "bad.mlir").write_text("module { oops")
    bad = cli("compile", "bad.mlir", "-o", "out", cwd=tmp_path)
    assert bad.returncode == 2 and "bad.mlir: not valid StableHLO" in bad.stderr
    env = os.environ | {"SLUICE_PYTHON": str(tmp_path / "none")}
    assert (
        "sluice-gpu[mlir]" in cli("compile", "cnn.bin", "-o", "out", cwd=tmp_path, env=env).stderr
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_may_be_saved_as_windows_does(compiled, tmp_path, encoding):
    text = exported(lambda x: x + 1, normal(3)).mlir_module()
    (tmp_path / "M.MLIR").write_text(text, encoding, newline="\r\n")
    assert compiled(tmp_path / "M.MLIR", qconfig="fp32").run({"x": np.ones(3)})["result"][0] == 2


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: jnp.fft.rfft(x).real, (4,), r"stablehlo.fft \('fft'\)"),
        (lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x), (4,), "depends on the data"),
        (lambda x: x + 1, jax.export.symbolic_shape("n"), "fixed sizes"),
        (lambda x: jnp.lexsort((x, -x)), (4,), "first operand alone"),
    ],
)
def test_a_refusal_names_its_cause(function, shape, message):
    module = exported(function, jax.ShapeDtypeStruct(shape, np.float32)).mlir_module()
    with pytest.raises(sluice.UnsupportedError, match=message):
        OfflineCompiler.compile(module.encode())
