"""What the NPU has no command for runs on the host."""

import json
import shutil

import numpy as np
import onnx
import pytest

import sluice
from bench.npu.networks import Network, reference_outputs, relative_error
from sluice.npu import OfflineCompiler, Simulator

X = np.random.default_rng(1).standard_normal((6, 8), np.float32)
CORNER = np.array([[[row, column] for column in range(2)] for row in range(6)])


def top(net, x, k, **attributes):
    values = net.TopK(x, [k], **attributes)
    net.nodes[-1].output.append(values + "/indices")
    return net.Add(values, net.Cast(values + "/indices", to=onnx.TensorProto.FLOAT))


def bits(net, x):
    whole = net.Cast(net.Mul(x, 100.0), to=onnx.TensorProto.INT64)
    return net.Cast(net.BitwiseAnd(whole, 5), to=onnx.TensorProto.FLOAT)


ON_THE_HOST = {
    "Atan": lambda net, x: net.Atan(net.Transpose(x)),
    "ReduceProd": lambda net, x: net.ReduceProd(x, [0]),
    "BitwiseAnd": bits,
    "ScatterElements": lambda net, x: net.ScatterElements(
        x, net.ArgMax(x, axis=1), net.ReduceMin(x, [1]), axis=1, reduction="add"
    ),
}
ON_THE_NPU = {
    "columns": lambda net, x: net.ScatterND(x, CORNER, net.Exp(net.Slice(x, [3], [5], [1]))),
    "rows": lambda net, x: net.ScatterND(x, [[4], [-5]], net.weights(2, 8)),
    "scattered": lambda net, x: net.ScatterElements(
        x, [[7], [0], [3], [3], [1], [2]], net.ReduceMin(x, [1]), axis=1
    ),
    "largest": lambda net, x: top(net, net.Round(x), 3),
    "few of many": lambda net, x: top(net, net.Round(net.Tile(x, [1, 20])), 4, largest=0),
    "few that are finite": lambda net, x: net.Max(
        top(net, net.Pad(net.Slice(x, [0], [2], [1]), [0, 9, 0, 200], -np.inf), 5), -9.0
    ),
    "smallest": lambda net, x: top(net, x, 6, axis=0, largest=0),
}


def around(step):
    net = Network()
    y = step(net, net.linear(net.input("x", X.shape), 8, 8))
    return net.model(y=net.Tanh(net.Mul(y, 0.25)))


@pytest.mark.parametrize("op", ON_THE_HOST)
def test_a_step_in_the_middle_is_named_charged_and_run(compiled, capfd, op):
    model = around(ON_THE_HOST[op])
    npu = compiled(model, qconfig="fp32")
    assert f"the host runs them: {op} (node '{op}" in capfd.readouterr().err
    y = npu.run({"x": X}, shuffle=1)["y"]
    assert relative_error(y, reference_outputs(model, {"x": X})["y"]) < 1e-5
    figures = npu.figures()
    host = figures["host"]
    assert host["calls"] == 1 and host["bytes"] > X.nbytes
    assert figures["cycles_total"] > host["active_cycles"] == 20000 + -(-host["bytes"] // 8)
    with pytest.raises(sluice.UnsupportedError, match=f"can't run {op} "):
        OfflineCompiler.compile(model, host=False)


def test_a_quantized_model_hands_the_host_floats(compiled):
    model = around(lambda net, x: net.linear(net.Atan(x), 8, 8))
    y = compiled(model, calibration={"x": X}).run({"x": X})["y"]
    assert relative_error(y, reference_outputs(model, {"x": X})["y"]) < 0.03


@pytest.mark.parametrize("case", ON_THE_NPU)
def test_fixed_scatters_and_top_k_need_no_host(compiled, case):
    model = around(ON_THE_NPU[case])
    y = compiled(model, qconfig="fp32", host=False).run({"x": X})["y"]
    assert relative_error(y, reference_outputs(model, {"x": X})["y"]) < 1e-5


def detector(seed=0):
    net = Network(seed)
    boxes = net.Sigmoid(net.linear(net.input("x", [1, 40, 8]), 8, 4))
    scores = net.input("scores", [1, 2, 40])
    kept = net.NonMaxSuppression(
        boxes, scores, [30], [np.float32(0.3)], [np.float32(0)], name="nms"
    )
    found = net.Gather(net.Reshape(boxes, [40, 4]), net.Gather(kept, 2, axis=1))
    return net.model(found=net.Mul(found, net.weights(4)), all=boxes)


def test_an_end_whose_shapes_vary_runs_from_the_folder_alone(cli, tmp_path):
    onnx.save(detector(), tmp_path / "m.onnx")
    done = cli("compile", "m.onnx", "--qconfig", "fp32", "-o", "out", cwd=tmp_path, check=True)
    assert "NonMaxSuppression (node 'nms') and what follows" in done.stderr
    refused = cli("compile", "m.onnx", "--no-host", "-o", "other", cwd=tmp_path)
    assert (refused.returncode, "'nms'" in refused.stderr) == (2, True)
    (tmp_path / "m.onnx").unlink()
    onnx.load(tmp_path / "out" / "host.onnx")

    for shift in (0, -1.5, -9):  # The last leaves no box.
        random = np.random.default_rng(0)
        inputs = {
            "x": random.standard_normal((1, 40, 8), np.float32),
            "scores": random.standard_normal((1, 2, 40), np.float32) + shift,
        }
        for name, x in inputs.items():
            np.save(tmp_path / name, x)
        flags = "--input x=x.npy --input scores=scores.npy --output y --json --report r.html"
        done = cli("simulate", "out", *flags.split(), cwd=tmp_path, check=True)
        assert json.loads(done.stdout)["host"]["calls"] == 1
        assert sorted(path.stem for path in (tmp_path / "y").iterdir()) == ["all", "found"]
        for name, expected in reference_outputs(detector(), inputs).items():
            np.testing.assert_allclose(np.load(tmp_path / "y" / f"{name}.npy"), expected, atol=1e-5)


def test_another_programs_host_part_is_refused(tmp_path):
    for seed in (0, 1):
        OfflineCompiler.compile(detector(seed)).save(tmp_path / str(seed))
    shutil.copy(tmp_path / "1" / "host.onnx", tmp_path / "0")
    with pytest.raises(sluice.InputError, match="mixes two programs"):
        Simulator(tmp_path / "0")


def test_a_size_that_comes_as_an_input_is_still_asked_for():
    net = Network()
    y = net.Reshape(net.Exp(net.input("x", [6])), net.input("shape", [2], np.int64))
    with pytest.raises(sluice.InputError, match="--const shape="):
        OfflineCompiler.compile(net.model(y=y))


@pytest.mark.parametrize("name", ["ssdlite", "yolo", "unet", "whisper_decoder", "gemma2"])
@pytest.mark.slow
def test_whole_networks_match_onnxruntime(tmp_path, name):
    from bench.npu import whole

    assert whole.error_of(whole.export(name, tmp_path, small=True))[0] < 1e-3
