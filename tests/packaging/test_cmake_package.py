import subprocess
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
relu (float[4, 8] x) => (float[4, 8] y) { y = Relu(x) }
"""


def run(*command):
    subprocess.run(command, check=True)


def test_another_project_finds_the_installed_package(tmp_path):
    if not (ROOT / "build" / "cmake_install.cmake").exists():
        pytest.skip("needs the build folder of `make build`")
    prefix, build, model = tmp_path / "prefix", tmp_path / "build", tmp_path / "relu.onnx"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    run("cmake", ROOT / "examples" / "cmake_project", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)

    onnx.save(onnx.parser.parse_model(MODEL), model)
    run(build / "compile_for_npu", model, tmp_path / "compiled")
    report = subprocess.check_output([prefix / "bin" / "sluice", "simulate", tmp_path / "compiled"])
    assert b"cycles" in report.lower()
