import subprocess
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
relu (float[4, 8] x) => (float[4, 8] y) { y = Relu(x) }
"""
LOOKUP = """
<ir_version: 8, opset_import: ["": 17]>
lookup (int64[1, n] ids) => (float[1, n] y) <float[3] t = {10, 20, 30}> { y = Gather(t, ids) }
"""


def run(*command):
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not (ROOT / "build" / "cmake_install.cmake").exists():
        pytest.skip("needs the build folder of `make build`")
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build", "--prefix", folder)
    return folder


def build_example(name, prefix, folder):
    run("cmake", ROOT / "examples" / name, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    return folder / "build"


def test_another_project_finds_the_installed_package(prefix, tmp_path):
    build, model = build_example("cmake_project", prefix, tmp_path), tmp_path / "relu.onnx"
    onnx.save(onnx.parser.parse_model(MODEL), model)
    run(build / "compile_for_npu", model, tmp_path / "compiled")
    report = subprocess.check_output([prefix / "bin" / "sluice", "simulate", tmp_path / "compiled"])
    assert b"cycles" in report.lower()


def test_the_example_server_answers_from_a_compiled_folder(prefix, tmp_path):
    if not (prefix / "lib" / "libsluice.so").exists():
        pytest.skip("needs the scheduler")
    serve = build_example("server", prefix, tmp_path) / "serve"
    onnx.save(onnx.parser.parse_model(LOOKUP), tmp_path / "lookup.onnx")
    folder = tmp_path / "compiled"
    run(
        prefix / "bin" / "sluice", "compile", tmp_path / "lookup.onnx", "--target=cpu", "-o", folder
    )
    answers = subprocess.check_output([serve, folder], input="2 0\n7\n1\n", text=True).splitlines()
    assert answers == ["30 10 ", "error: index out of range at node 'y'", "20 "]
