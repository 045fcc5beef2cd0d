"""Folders from `sluice compile` run with no compiler and no model file."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

import sluice
from sluice.onnx import Backend
from tests.onnx.support import COUNTED_LOOP, DETECTOR, assert_close, normal, parse, scenes, truth

ENCODER = parse(
    """(int64[batch,tokens] ids) => (float[] y) {
        [lookup] x = Gather (table, ids)
        p = MatMul (x, w)
        y = Softmax (p)
    }""",
    table=normal(50, 32),
    w=normal(32, 64),
)


def compiled(model, folder, target="cpu", **settings):
    onnx.save(model, folder / "model.onnx")
    sluice.onnx.compile(folder / "model.onnx", folder / "compiled", target, **settings)
    (folder / "model.onnx").unlink()
    return folder / "compiled"


def assert_serves(folder, model, calls):
    prepared = Backend.prepare(folder)
    for inputs in calls:
        assert_close(prepared.run(inputs), truth(model, inputs))
    assert prepared.compilations == 0


def tokens(*shape):
    return {"ids": np.random.default_rng(shape).integers(0, 50, shape)}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return compiled(ENCODER, tmp_path_factory.mktemp("encoder"))


def test_sizes_stay_open(device, tmp_path):
    calls = [tokens(*shape) for shape in [(1, 1), (1, 9), (3, 1), (5, 200), (0, 4)]]
    assert_serves(compiled(ENCODER, tmp_path, device), ENCODER, calls)


def test_the_commands_need_no_compiler_and_no_cache_to_run_it(cli, tmp_path):
    onnx.save(ENCODER, tmp_path / "m.onnx")
    cli("compile", "m.onnx", "--target=cpu", "--dim=batch=2", "-o", "c", cwd=tmp_path, check=True)
    (tmp_path / "m.onnx").unlink()
    (tmp_path / "c").rename(tmp_path / "moved here")
    bare = os.environ | {"CXX": "/bin/false", "SLUICE_CACHE_DIR": "/dev/null/none"}
    command = ["infer", "moved here", "--input=ids=ids.npy", "--output=out"]

    np.save(tmp_path / "ids.npy", tokens(2, 7)["ids"])
    cli(*command, cwd=tmp_path, env=bare, check=True)
    assert_close([np.load(tmp_path / "out" / "y.npy")], truth(ENCODER, tokens(2, 7)))
    np.save(tmp_path / "ids.npy", tokens(3, 7)["ids"])
    assert "wants int64[2, tokens]" in cli(*command, cwd=tmp_path, env=bare).stderr


def test_sizes_and_loops_may_depend_on_data(tmp_path):
    assert_serves(compiled(DETECTOR, tmp_path), DETECTOR, scenes())
    calls = [{"x": np.float32([x, 1]), "most": np.array(8)} for x in (1, 300)]
    assert_serves(compiled(COUNTED_LOOP, tmp_path), COUNTED_LOOP, calls)
    assert len(list((tmp_path / "compiled").iterdir())) == 4


def test_each_side_of_a_bound_or_a_flag_is_there_with_one_copy_of_the_weights(tmp_path):
    model = parse(
        """(float[n,64] x, bool[1] flag) => (float[] y) {
            few = Slice (x, start, end)
            p = MatMul (few, w)
            y = If (flag) <
                then_branch = a () => (float[] t) { t = Relu (p) },
                else_branch = b () => (float[] e) { e = Neg (p) }>
        }""",
        start=[0],
        end=[6],
        w=normal(64, 64),
    )
    folder = compiled(model, tmp_path)
    calls = [{"x": normal(n, 64), "flag": np.array([n % 2 == 0])} for n in (1, 2, 6, 7, 90)]
    assert_serves(folder, model, calls)
    assert (folder / "weights.bin").stat().st_size < 1.1 * 64 * 64 * 4


def test_a_node_that_needs_a_fixed_size_is_named(tmp_path):
    model = parse(
        '(float[n] x) => (float[] y) { [grow] y = Resize <mode = "cubic"> (x, "", by) }',
        by=np.float32([2]),
    )
    with pytest.raises(sluice.InputError, match=r"node 'grow'.*--dim"):
        compiled(model, tmp_path)
    assert not (tmp_path / "compiled").exists()
    assert Backend.prepare(compiled(model, tmp_path, dims={"n": 4})).run([normal(4)])[0].size == 8


def test_an_index_out_of_range_names_its_node(encoder):
    with pytest.raises(sluice.InputError, match="index out of range at node 'lookup'"):
        Backend.prepare(encoder).run([np.array([[1, 50]])])


@pytest.mark.parametrize("name", ["plan.json", "weights.bin", "kernels-", "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_damage_is_named(name, damage, encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "copy")
    [file] = folder.glob(f"{name}*")
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data if damage == "flipped" else file.read_bytes()[:-9])
    if damage == "missing":
        file.unlink()
    with pytest.raises(sluice.InputError, match=name):
        Backend.prepare(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version"), ({"features": ["avx9000"]}, "another processor.*avx9000")],
)
def test_another_release_or_processor_is_named(change, message, encoder, tmp_path):
    manifest = shutil.copytree(encoder, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(sluice.InputError, match=message):
        Backend.prepare(manifest.parent)


def test_another_device_is_named(encoder):
    with pytest.raises(sluice.InputError, match="compiled for cpu"):
        Backend.prepare(encoder, "CUDA")


def test_given_inputs_settle_sizes_that_a_file_only_claims_to_leave_open(cli, tmp_path):
    model = parse("(float[n,c,t] x) => (float[] y) { y = Conv (x, w) }", w=normal(4, 5, 3))
    onnx.save(model, tmp_path / "m.onnx")
    inputs = {"x": normal(1, 5, 9)}
    np.save(tmp_path / "x.npy", inputs["x"])
    command = ["compile", "m.onnx", "--target=cpu", "-o", "compiled"]
    assert "--input" in cli(*command, cwd=tmp_path).stderr
    assert "given inputs only" in cli(*command, "--input=x=x.npy", cwd=tmp_path, check=True).stderr
    assert_close(Backend.run_model(tmp_path / "compiled", inputs), truth(model, inputs))
