"""`sluice compile` and OfflineCompiler: flags, levels of effort, and mistakes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import sluice
from bench.npu.networks import Network, encoder, reference_outputs, relative_error
from sluice.npu import OfflineCompiler, Simulator

X = np.random.default_rng(0).standard_normal((1, 96, 128), np.float32)


@pytest.fixture(scope="module")
def model():
    return encoder(tokens=96, width=128, heads=4)


@pytest.fixture
def model_file(tmp_path):
    """(x [batch, 8] + shift) @ weights"""
    net = Network()
    shifted = net.Add(net.input("x", ["batch", 8]), net.input("shift", ["batch", 8]))
    onnx.save(net.model(y=net.linear(shifted, 8, 5, "fc")), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_users_file_in_the_output_folder_is_not_lost(cli, model_file, tmp_path):
    (tmp_path / "hardware.json").write_text("mine")
    for _ in range(2):
        flags = "--target npu --dim batch=1 -o .".split()
        cli("compile", model_file, *flags, cwd=tmp_path, check=True)
    assert [file.read_text() for file in tmp_path.glob("*.orig")] == ["mine"]


def test_compilations_into_one_folder_never_mix(tmp_path):
    def save_and_run(artifact):
        artifact.save(tmp_path / "out")
        return Simulator(tmp_path / "out").run({"x": np.ones((1, 4))})["y"].tobytes()

    def artifact_of(op, seed):
        net = Network(seed)
        y = getattr(net, op)(net.linear(net.input("x", [1, 4]), 4, 4))
        return OfflineCompiler.compile(net.model(y=y), qconfig="fp32")

    artifacts = [artifact_of("Tanh", 1), artifact_of("Sigmoid", 2)]
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(save_and_run, artifacts * 50))
    assert seen <= set(map(save_and_run, artifacts))
    assert len(contents(tmp_path / "out")) == 5


def test_compiles_and_simulates_from_the_command_line(cli, model_file, tmp_path):
    x = np.random.default_rng(0).uniform(size=(3, 8)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    flags = "--target npu --dim batch=3 --const shift=0.5 --calibrate x=x.npy".split()
    assert cli("compile", model_file, "-o", "out", *flags, "--dump", cwd=tmp_path).returncode == 0
    for stage in ("ir", "tile_graph", "spm_allocation", "schedule"):
        assert json.loads((tmp_path / "out" / f"{stage}.json").read_text())["version"] == 1

    expected = reference_outputs(model_file, {"x": x, "shift": np.full_like(x, 0.5)})["y"]
    model_file.unlink()
    assert (
        cli("simulate", "out", "--input", "x=x.npy", "--output", "y", cwd=tmp_path).returncode == 0
    )
    assert 0 < relative_error(np.load(tmp_path / "y" / "y.npy"), expected) < 0.02


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--dim 'batch=N'"),
        (["--dim", "batch=two"], "--dim takes NAME=SIZE"),
        (["--shape", "x=1x9"], "'x'"),
        (["--dim", "batch=1", "--qconfig", "w9a9"], "'w9a9'"),
        (["--dim", "batch=1", "--calibrate", "x=good.npy"], "'shift' has no calibration data"),
        (["--dim", "batch=1", "--calibrate", "z=good.npy"], "'z'"),
        (["--dim", "batch=1", "--const", "shift=0", "--calibrate", "x=wide.npy"], "[4, 9]"),
        (["--dim", "batch=1", "--const", "shift=0", "--calibrate", "x=nan.npy"], "NaN"),
        (["--dim", "batch=1", "--context", "8"], "for decoders"),
        (["--dim", "batch=1", "--profile", "good.npy"], "good.npy"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, model_file, tmp_path, flags, message):
    np.save(tmp_path / "good.npy", np.ones((4, 8)))
    np.save(tmp_path / "wide.npy", np.ones((4, 9)))
    np.save(tmp_path / "nan.npy", np.full((4, 8), np.nan))
    result = cli("compile", model_file, "--target", "npu", "-o", "out", *flags, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("level", [1, 2])
def test_the_same_input_gives_the_same_bytes(tmp_path, level):
    model = encoder(tokens=96, width=128, heads=1)
    options = {"calibration": {"x": X[None]}, "optimization": level, "search_seconds": 60}
    small = {"bank_size_bytes": 1 << 16}
    onnx.save(model, tmp_path / "model.onnx")
    OfflineCompiler.compile(model, small, **options).save(tmp_path / "a", dump=True)
    OfflineCompiler.compile(tmp_path / "model.onnx", small, **options).save(
        tmp_path / "b", dump=True
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_more_effort_takes_fewer_cycles_for_the_same_values(compiled, model):
    options = {"calibration": {"x": X[None]}, "search_seconds": 1}
    levels = [compiled(model, optimization=level, **options) for level in range(3)]
    slow, usual, searched = (npu.figures() for npu in levels)
    assert slow["cycles_total"] > 1.5 * usual["cycles_total"]
    assert usual["cycles_total"] > searched["cycles_total"]
    assert slow["macs"] == usual["macs"] == searched["macs"]
    assert usual["dram_bytes_write"] == X.nbytes < slow["dram_bytes_write"]
    assert all(te["active_cycles"] > 0 for te in usual["te"]["per_engine"])
    outputs = [npu.run({"x": X})["y"] for npu in levels]
    assert max(relative_error(y, outputs[0]) for y in outputs) < 0.02


def test_layer_by_layer_has_a_barrier_between_layers(model):
    artifact = OfflineCompiler.compile(model, optimization=0)
    barriers = [entry for entry in artifact.cmdq["cmdq"] if entry["opcode"] == "BARRIER"]
    assert len(barriers) == len(artifact.ir["nodes"]) - 1


def test_a_profile_corrects_the_cost_model(cli, model, tmp_path):
    def trace_on(hardware):
        (tmp_path / "hw.json").write_text(json.dumps(hardware))
        cli("simulate", "out", "--hw", "hw.json", "--trace", "trace.json", cwd=tmp_path, check=True)
        return tmp_path / "trace.json"

    plain = OfflineCompiler.compile(model)
    plain.save(tmp_path / "out")
    same = OfflineCompiler.compile(model, profile=trace_on({"base": "edge"}))
    assert same.schedule["expected_cycles"] == pytest.approx(
        plain.schedule["expected_cycles"], 0.05
    )

    slower = OfflineCompiler.compile(
        model, profile=trace_on({"base": "edge", "macs_per_cycle_base": 512})
    )
    slower.save(tmp_path / "corrected")
    actual = Simulator(tmp_path / "corrected", tmp_path / "hw.json").figures()["cycles_total"]
    assert actual > 3 * plain.schedule["expected_cycles"]
    assert slower.schedule["expected_cycles"] == pytest.approx(actual, 0.15)

    net = Network()
    with pytest.raises(sluice.InputError, match="no command of any layer"):
        OfflineCompiler.compile(
            net.model(y=net.Exp(net.input("x", [4]))), profile=tmp_path / "trace.json"
        )


@pytest.mark.parametrize("form", ["array", "without ids", "utf-16 lines", "lines ending in CR"])
def test_a_trace_is_read_as_other_tools_save_it(cli, model, tmp_path, form):
    OfflineCompiler.compile(model).save(tmp_path)
    path = tmp_path / "trace.json"
    cli("simulate", tmp_path, "--hw", "reference", "--trace", path, check=True)
    expected = OfflineCompiler.compile(model, profile=path).schedule
    events = json.loads(path.read_text())["timeline_events"]
    lines = [json.dumps(event) for event in events]
    contents = {
        "array": json.dumps(events).encode(),
        "without ids": json.dumps([event | {"cmdq_id": None} for event in events]).encode(),
        "utf-16 lines": "\r\n".join(lines).encode("utf-16"),
        "lines ending in CR": "\r".join(lines).encode(),
    }
    path.write_bytes(contents[form])
    assert OfflineCompiler.compile(model, profile=path).schedule == expected


@pytest.fixture
def masked():
    net = Network()
    mask = net.Cast(net.input("mask", [1, "tokens"], np.int64), to=onnx.TensorProto.FLOAT)
    return net.model(y=net.Mul(net.input("x", [1, "tokens"]), mask))


def test_a_flat_list_fixes_an_input_of_several_axes(cli, masked, tmp_path):
    onnx.save(masked, tmp_path / "m.onnx")
    flags = "--const mask=1,1,0 --qconfig FP32 -O2 --search-seconds 0.5".split()
    cli("compile", "m.onnx", "-o", "out", *flags, cwd=tmp_path, check=True)
    assert Simulator(tmp_path / "out").run({"x": [[2, 3, 4]]})["y"].tolist() == [[2, 3, 0]]


def test_a_constant_that_its_input_cannot_hold_is_refused(masked):
    with pytest.raises(sluice.InputError, match="'mask' is int64"):
        OfflineCompiler.compile(masked, dims={"tokens": 3}, constants={"mask": 0.5})


def test_without_calibration_a_queue_is_for_timing(compiled, model):
    npu = compiled(model)
    calibrated = compiled(model, calibration={"x": X[None]})
    assert npu.figures()["cycles_total"] == calibrated.figures()["cycles_total"]
    with pytest.raises(sluice.InputError, match="--calibrate x="):
        npu.run({"x": X})


def test_a_layer_that_cannot_fit_is_named_with_both_sizes():
    net = Network()
    model = net.model(
        y=net.MaxPool(net.input("x", [1, 1, 200, 200]), kernel_shape=[190, 190], name="wide")
    )
    with pytest.raises(sluice.InputError, match=r"'wide'.* needs 144400 bytes.* 65536 bytes"):
        OfflineCompiler.compile(model, {"num_banks": 1, "bank_size_bytes": 65536}, "fp32")


def test_what_outgrows_spm_is_spilled_and_read_back(tmp_path):
    net = Network()
    chain = [net.input("x", [64, 96])]
    for _ in range(6):
        chain.append(net.Tanh(net.linear(chain[-1], 96, 96)))
    model = net.model(y=net.Sum(*reversed(chain)))
    artifact = OfflineCompiler.compile(model, {"num_banks": 4, "bank_size_bytes": 16384}, "fp32")
    assert artifact.spm_allocation["spill_transfers"] > 0
    artifact.save(tmp_path)
    inputs = {"x": net.weights(64, 96)}
    y = Simulator(tmp_path).run(inputs, shuffle=3)["y"]
    assert relative_error(y, reference_outputs(model, inputs)["y"]) < 1e-5


def test_weights_load_during_arithmetic_though_a_hidden_layer_is_wide(compiled):
    net = Network()
    x = net.input("x", [128, 512])
    gate, up = (net.MatMul(x, net.weights(512, 1408)) for _ in range(2))
    down = net.MatMul(net.Mul(net.Sigmoid(gate), up), net.weights(1408, 512))
    figures = compiled(net.model(y=down), {"bank_size_bytes": 65536}).figures()
    assert figures["cycles_total"] < 2 * figures["roofline_cycles"]


def test_every_unsupported_node_is_listed():
    net = Network()
    x = net.input("x", [4])
    model = net.model(y=net.Acos(net.Atan(x, name="first"), name="second"))
    with pytest.raises(sluice.UnsupportedError) as caught:
        OfflineCompiler.compile(model, host=False)
    assert re.findall(r"'(\w+)'", str(caught.value)) == ["first", "second"]


def test_odd_names_stay_text():
    net, name = Network(), 'a "b"\\\n</script>'
    artifact = OfflineCompiler.compile(net.model(y=net.Exp(net.input("x", [4]), name=name)))
    assert (
        artifact.ir["nodes"][0]["id"] == artifact.tile_graph["nodes"][0]["parent_layer_id"] == name
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "bert", "vit"])
@pytest.mark.slow
def test_real_architectures_match_onnxruntime(compiled, tmp_path, name):
    from bench.onnx.models import example_inputs, export

    path = export(name, tmp_path, "torchscript", small=True)
    inputs = example_inputs(path)
    outputs = compiled(path, qconfig="fp32", shapes={k: x.shape for k, x in inputs.items()}).run(
        inputs
    )
    for key, expected in reference_outputs(path, inputs).items():
        assert relative_error(outputs[key], expected) < 1e-4
