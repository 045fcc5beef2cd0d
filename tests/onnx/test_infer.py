"""`sluice infer`, on good files and bad."""

import numpy as np
import onnx
import pytest

import sluice
from sluice.onnx import Backend
from tests.onnx.support import assert_close, normal, parse

X, W = normal(2, 40), normal(40, 30)


def linear():
    return parse("(float[batch,40] x) => (float[batch,30] y) { y = MatMul (x, w) }", w=W)


@pytest.fixture
def infer(cli, tmp_path):
    """Runs a model, given as a ModelProto, bytes or a path, with outputs in tmp_path/out."""

    def run(model, device="cpu", **inputs):
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        if isinstance(model, bytes):
            (tmp_path / "model.onnx").write_bytes(model)
            model = tmp_path / "model.onnx"
        flags = ["--device", device, "--output", tmp_path / "out"]
        for i, (name, value) in enumerate(inputs.items()):
            np.save(tmp_path / f"{i}.npy", value)
            flags += ["--input", f"{name}={tmp_path / f'{i}.npy'}"]
        return cli("infer", model, *flags)

    return run


@pytest.fixture
def refusal(infer, tmp_path):
    def run(model, **inputs):
        result = infer(model, **inputs)
        assert result.returncode == 2
        assert len(result.stderr.splitlines()) == 1
        assert not (tmp_path / "out").exists()
        return result.stderr

    return run


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weight is in `weights.bin` beside it."""
    (tmp_path / "home").mkdir()
    path = tmp_path / "home" / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="weights.bin")
    return path


def set_external(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


def product_of(path, **options):
    return Backend.prepare(path, "INTERPRETER", **options).run([X])


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4")])
def test_outputs_are_written_by_name(infer, tmp_path, device, x):
    assert infer(linear(), device.lower(), x=x).returncode == 0
    assert_close([np.load(tmp_path / "out" / "y.npy")], [X @ W])


def test_any_tensor_name_is_safe(infer, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Neg (x) }")
    (node,) = model.graph.node
    node.name = '*/ "\n#error \\'
    node.input[0] = model.graph.input[0].name = "a=b;\n#error"
    node.output[0] = model.graph.output[0].name = "../up/\n#error"
    assert infer(model, **{node.input[0]: np.float32([1, 2])}).returncode == 0
    (written,) = (tmp_path / "out").iterdir()
    assert written.name == "%2E.%2Fup%2F%0A#error.npy"
    assert np.load(written).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": X}, "no input 'z'; its inputs are: 'x' float32[batch, 40]"),
        ({}, "input 'x' is missing"),
        ({"x": X[:, :5]}, "input 'x' has shape [2, 5], but the model wants float32[batch, 40]"),
        ({"x": X[0]}, "input 'x' has shape [40]"),
        ({"x": X.astype(float)}, "input 'x' has dtype float64"),
        ({"x": np.array(["text"])}, "dtype '<U4'"),
    ],
)
def test_a_wrong_input_is_named(refusal, inputs, cause):
    assert cause in refusal(linear(), **inputs)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (linear().SerializeToString()[:1000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!doctype html>", "not an ONNX model"),
    ],
    ids=["empty", "truncated", "lfs", "html"],
)
def test_a_bad_file_is_named(refusal, contents, cause):
    assert cause in refusal(contents, x=X)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add (x, y) y = Neg (a)", "cycle through the nodes"),
        ("y = Add (x, ghost)", "nothing defines the tensor 'ghost'"),
        ("y = Neg (x) y = Abs (x)", "'y' is defined twice"),
        ("[join] y = MatMul (x, x)", "MatMul node 'join'"),
        ("y = Expand (x, huge)", "over the limit"),
        ("y = Gather (x, huge)", "out of range"),
        ("y = Conv (x)", "input 1 is missing"),
    ],
)
def test_a_bad_graph_is_named(refusal, nodes, cause):
    model = parse(f"(float[2,40] x) => (float[] y) {{ {nodes} }}", huge=[2**40, 1, 1])
    assert cause in refusal(model, x=X)


def test_inputs_that_disagree_are_named(refusal):
    model = parse("(float[n] a, float[n] b) => (float[n] y) { y = Add (a, b) }")
    assert "'n' is 2 in 'a' but 3 in 'b'" in refusal(model, a=normal(2), b=normal(3))


def test_all_unsupported_ops_are_listed_at_once(refusal):
    nodes = "[one] a = Adagrad (x) [two] b = ImageDecoder (a) [three] y = local.Magic (b)"
    model = parse(f"(float[2,40] x) => (float[] y) {{ {nodes} }}")
    assert "Adagrad at 'one'; ImageDecoder at 'two'; local.Magic at 'three'" in refusal(model, x=X)
    assert not Backend.is_compatible(model)


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_out_of_range_is_refused(refusal, opset):
    assert f"opset {opset}" in refusal(parse("(float x) => (float y) { y = Neg (x) }", opset))


@pytest.mark.parametrize(
    ("count", "callee", "cause"),
    [
        (1, "F0", "calls itself"),
        (100, "F{next}", "nest over"),
        (40, "F{next}", "over 1000000 nodes"),
    ],
)
def test_functions_may_not_grow_without_bound(refusal, count, callee, cause):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    body = f"{{{{ b = local.{callee} (a) c = local.{callee} (b) }}}}"
    functions = [f"{header} F{i} (a) => (c) {body.format(next=i + 1)}" for i in range(count)]
    functions.append(f"{header} F{count} (a) => (c) {{ c = Neg (a) }}")
    model = parse("(float x) => (float y) { y = local.F0 (x) }", 21, "\n".join(functions))
    assert cause in refusal(model)


def test_a_weight_s_size_is_checked_before_it_is_allocated(refusal):
    model = linear()
    model.graph.initializer[0].dims[0] = 2**40
    assert "but it has 4800" in refusal(model, x=X)


def test_external_data_loads_from_a_path_or_with_a_folder(external):
    assert_close(product_of(external), [X @ W])
    assert_close(product_of(external.read_bytes(), folder=external.parent), [X @ W])
    with pytest.raises(sluice.InputError, match="without a folder"):
        product_of(external.read_bytes())


def test_external_data_loads_behind_a_hub_s_links(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for i, name in enumerate(["model.onnx", "weights.bin"]):
        blob = external.with_name(name).rename(external.with_name(f"blob{i}"))
        (tmp_path / "snapshot" / name).symlink_to(blob)
    assert_close(product_of(tmp_path / "snapshot" / "model.onnx"), [X @ W])


def test_external_data_may_lie_unaligned_past_4_gib(external):
    offset = 2**32 + 1
    with external.with_name("weights.bin").open("wb") as sparse:
        sparse.seek(offset)
        sparse.write(W.tobytes())
    set_external(external, offset=offset)
    assert_close(product_of(external), [X @ W])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "gone.bin is missing"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "/outside.bin"}, "outside the model's folder"),
        ({"offset": 8}, "past the end"),
        ({"length": 2**64 - 1}, "past the end"),
        ({"offset": -1}, "not a count of bytes"),
    ],
)
def test_bad_external_data_is_named(refusal, external, tmp_path, entries, cause):
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    external.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    set_external(external, **entries)
    assert cause in refusal(external, x=X)


def test_the_device_is_any_that_a_session_takes(infer, tmp_path):
    assert "not cpu, cuda, cuda:N" in infer(linear(), "gpu", x=X).stderr
    assert infer(linear(), "interpreter", x=X).returncode == 0
    assert_close([np.load(tmp_path / "out" / "y.npy")], [X @ W])
