"""`sluice compare`, --min-cosine, and the ways of rounding that calibration allows."""

import json
import os
import pty
import re
import subprocess

import numpy as np
import onnx
import pytest

import sluice
from bench.npu.networks import Network, cosine, llama, reference_generation, reference_outputs
from sluice.npu import OfflineCompiler, Simulator

SAMPLES = np.random.default_rng(1).standard_normal((6, 16, 64), np.float32)


def rms_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def with_one_fragile_layer():
    """A few huge weights set the scales of `fragile`, though they meet an input that is 0."""
    net = Network()
    x = net.Tanh(net.linear(net.input("x", [16, 64]), 64, 64, "first"))
    weights = net.weights(64, 64, fan_in=64)
    weights[0] = 30
    x = net.MatMul(net.Mul(x, np.float32(np.arange(64) > 0)), weights, name="fragile")
    return net.model(y=net.linear(net.Tanh(x), 64, 64, "last"))


def test_compare_shows_where_the_error_starts(tmp_path):
    model, inputs = with_one_fragile_layer(), {"x": SAMPLES[0]}
    OfflineCompiler.compile(model, calibration={"x": SAMPLES}).save(tmp_path)
    result = OfflineCompiler.compare(tmp_path, model, inputs)
    errors = {layer["name"]: layer["relative_error"] for layer in result["layers"]}
    assert errors["first"] < 0.02 and errors["fragile"] > 0.2

    y, expected = Simulator(tmp_path).run(inputs)["y"], reference_outputs(model, inputs)["y"]
    (output,) = result["outputs"]
    assert output["cosine"] == pytest.approx(cosine(y, expected), abs=1e-4)
    assert output["relative_error"] == pytest.approx(rms_error(y, expected), rel=1e-2)
    assert output["largest_error"] == pytest.approx(np.abs(y - expected).max(), rel=1e-2)
    assert errors["last"] == pytest.approx(output["relative_error"], rel=1e-2)


def test_compare_names_what_does_not_fit(tmp_path):
    model, net = with_one_fragile_layer(), Network()
    OfflineCompiler.compile(model, qconfig="fp32").save(tmp_path / "out")
    OfflineCompiler.compile(model).save(tmp_path / "timing")
    other = net.model(z=net.Relu(net.input("x", [16, 64])))
    for folder, source, inputs, message in [
        ("out", other, {"x": SAMPLES}, "another model"),
        ("out", model, {}, "--input x="),
        ("out", model, {"x": SAMPLES, "z": 1}, "no input 'z'"),
        ("out", model, {"x": SAMPLES[..., :3]}, "input data for 'x' has shape"),
        ("timing", model, {"x": SAMPLES}, "--calibrate"),
    ]:
        with pytest.raises(sluice.InputError, match=message):
            OfflineCompiler.compare(tmp_path / folder, source, inputs)


def test_min_cosine_widens_only_what_it_must(cli, tmp_path):
    onnx.save(with_one_fragile_layer(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", SAMPLES)

    def run(words):
        return cli(*words.split(), cwd=tmp_path, check=True).stdout

    run("compile m.onnx --calibrate x=x.npy --min-cosine 0.998 -o out")
    found = json.loads((tmp_path / "out" / "qconfig.json").read_text())
    assert found["layers"] == {"fragile": {"weight": 16}}
    assert "W16A8   fragile" in run("compare out m.onnx --input x=x.npy")
    run("compile m.onnx --calibrate x=x.npy --qconfig out/qconfig.json -o again")
    result = json.loads(run("compare again m.onnx --input x=x.npy --json"))
    assert result["outputs"][0]["cosine"] >= 0.998


def test_a_higher_bar_costs_a_decoder_more_cycles(tmp_path):
    model, tokens = llama(layers=1), np.random.default_rng(0).integers(50, size=(4, 8))
    samples, cycles = {"input_ids": tokens}, []
    for bar in (0.5, 0.998, 0.99999):
        OfflineCompiler.compile(
            model, "edge", "w4a8", min_cosine=bar, calibration=samples, context=16, prefill=8
        ).save(tmp_path)
        assert OfflineCompiler.compare(tmp_path, model, samples)["outputs"][0]["cosine"] >= bar
        cycles.append(Simulator(tmp_path).figures()["cycles_total"])
    assert cycles[0] < cycles[1] < cycles[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_cosine": 0.9}, "--calibrate"),
        ({"min_cosine": 99, "calibration": {"x": SAMPLES}}, "between 0 and 1"),
        ({"calibration_method": "kl"}, "mse, minmax or percentile"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(sluice.InputError, match=message):
        OfflineCompiler.compile(with_one_fragile_layer(), **options)


def test_the_method_decides_what_a_rare_value_does_to_the_range():
    net = Network()
    model = net.model(y=net.MatMul(net.input("x", [1000, 64]), net.weights(64, 4)))
    x = net.random.uniform(0, 1, (1000, 64))
    x[0, 0] = 50

    def top(method):
        artifact = OfflineCompiler.compile(model, calibration={"x": x}, calibration_method=method)
        return 255 * artifact.ir["tensors"][0]["scale"]

    assert top("minmax") == pytest.approx(50)
    assert top("percentile") == pytest.approx(1, rel=0.1)
    assert 2 < top("mse") <= top("minmax")


@pytest.mark.parametrize("convolves", [False, True])
def test_narrow_weights_make_up_for_each_other(compiled, convolves):
    net = Network()
    mixing = net.weights(8, 128)
    samples = net.weights(9, 144, 8) @ mixing + 0.05 * net.weights(9, 144, 128)
    if convolves:
        samples = samples.transpose(0, 2, 1).reshape(9, 1, 128, 12, 12)
        y = net.Conv(net.input("x", samples.shape[1:]), net.weights(16, 128, 2, 2), pads=[1] * 4)
    else:
        y = net.MatMul(net.input("x", samples.shape[1:]), net.weights(128, 16))
    model, unseen = net.model(y=y), {"x": samples[0]}
    qconfig = {"default": {"weight": 4, "activation": 32}}
    nearest, compensated = (
        rms_error(
            compiled(model, qconfig=qconfig, calibration=calibration).run(unseen)["y"],
            reference_outputs(model, unseen)["y"],
        )
        for calibration in (None, {"x": samples[1:]})
    )
    assert compensated < nearest / 3


@pytest.mark.parametrize("qconfig", ["w8a8", "w4a8"])
def test_one_huge_token_does_not_drown_the_rest(compiled, qconfig):
    net = Network()
    model = net.model(y=net.linear(net.Neg(net.input("x", [600, 200])), 200, 70))
    samples = net.weights(3, 600, 200)
    samples[:, 0] *= 300
    npu = compiled(model, {"bank_size_bytes": 4096}, qconfig, calibration={"x": samples[1:]})
    y, expected = (
        npu.run({"x": samples[0]}, shuffle=1)["y"],
        reference_outputs(model, {"x": samples[0]})["y"],
    )
    assert rms_error(y[1:], expected[1:]) < (0.03 if qconfig == "w8a8" else 0.25)


@pytest.mark.parametrize(
    ("size", "hardware", "heads"),
    [(64, "edge", {}), (34, {"bank_size_bytes": 8192}, {1: {"kv": 8}})],
)
def test_a_narrow_cache_has_a_range_for_each_token(compiled, size, hardware, heads):
    model, random = llama(size=size), np.random.default_rng(0)
    prompts = random.integers(50, size=(2, 150))
    qconfig = {"defaults": {"kv": 4}, "layers": {"attention1": {"heads": heads}}}
    options = {"context": 160, "prefill": 64, "dims": {"batch": 2}}
    npu = compiled(model, hardware, qconfig, calibration={"input_ids": prompts[:, :32]}, **options)
    forced = random.integers(50, size=(2, 4))
    made = npu.generate_batch(prompts, 4, forced, shuffle=1)
    for prompt, fed, own in zip(prompts, forced, made, strict=True):
        assert cosine(own.logits, reference_generation(model, prompt, 4, fed)[1]) > 0.997
    wide = compiled(model, hardware, **options).figures(prompts[0], 4)["kv_cache"]["bytes_read"]
    assert npu.figures(prompts[0], 4)["kv_cache"]["bytes_read"] < 0.75 * wide


def test_a_long_search_shows_progress_on_a_terminal(sluice_command, tmp_path):
    onnx.save(llama(layers=12), tmp_path / "m.onnx")
    terminal, stderr = pty.openpty()
    command = [*sluice_command, *"compile m.onnx -O2 --search-seconds 600 -o out".split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=stderr) as compiling:
        os.close(stderr)
        shown = b""
        while b"s left" not in (line := shown.partition(b"searching")[2]):  # Others may come first.
            shown += os.read(terminal, 100)
        compiling.kill()
    os.close(terminal)
    assert re.match(rb" for a faster queue: \d+%, about \d+ s left", line)
