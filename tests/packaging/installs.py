"""Installs Sluice in each way that users do, outside the checkout and beside the newest PyTorch.

`make test-installs` runs this. It needs the network and micromamba, and builds the last commit
twice.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]
FAKE = ROOT / "build" / "fake"
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }
"""
COMPILE = """
import torch
layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), torch.nn.Linear(30, 64))
x = torch.randn(4, 3, 32, 32)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(layers, backend="sluice")(x), layers(x))
"""
LOADED = "print(*{line.split()[-1] for line in open('/proc/self/maps')})"
# pip builds in a new folder each time. With these, ccache sees the same paths in each.
CACHED_BUILD = {"CCACHE_BASEDIR": tempfile.gettempdir(), "SKBUILD_BUILD_DIR": "build"}


class Installation:
    """A folder with programs in bin/."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, program, *arguments, stdin="", **variables):
        return subprocess.run(
            [self.folder / "bin" / program, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=os.environ | variables,
        )

    def check(self, *command, **options):
        result = self.run(*command, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result


class Environment(Installation):
    def __init__(self, folder, *install):
        super().__init__(folder)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.add("numpy", "torch")
        self.check("pip", "install", *install, **CACHED_BUILD)
        [self.package] = folder.glob("lib/*/site-packages/sluice")

    def add(self, *packages):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", self.folder]
        subprocess.run([*uv, *packages], check=True)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    file = ROOT / "dist" / "sluice-linux-x86_64.tar.gz"
    subprocess.run(["tar", "-C", folder, "-xzf", file], check=True)
    return Installation(folder / "sluice")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [file] = ROOT.glob("dist/*.whl")
    return Environment(tmp_path_factory.mktemp("wheel"), file)


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("git"), f"git+file://{ROOT}")


@pytest.fixture(scope="module")
def minimal(tmp_path_factory):
    without = [f"--config-settings=cmake.define.SLUICE_{part}=OFF" for part in ("CUDA", "ONEDNN")]
    return Environment(tmp_path_factory.mktemp("minimal"), f"git+file://{ROOT}", *without)


@pytest.fixture(params=["wheel", "git", "minimal"])
def installed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["wheel", "git", "archive"])
def scheduler(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def fake_driver(tmp_path):
    return {"LD_LIBRARY_PATH": str(FAKE), "SLUICE_STATE_DIR": str(tmp_path / "state")}


def test_run_starts_the_command(installed):
    assert installed.check("sluice", "run", "--", "echo", "ran").stdout == "ran\n"


def test_run_sees_launches(scheduler, fake_driver, tmp_path):
    trace = tmp_path / "trace.json"
    command = ["sluice", "run", "--trace", trace, "--", FAKE / "actor"]
    scheduler.check(*command, stdin="launch 300 5; sync\n", **fake_driver)
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["name"].startswith("sleep_300") for event in events) == 5


def test_a_busy_server_holds_a_job(scheduler, fake_driver):
    def start(priority):
        command = [scheduler.folder / "bin" / "sluice", "run", "--priority", priority]
        return subprocess.Popen(
            [*command, "--name", priority, "--", FAKE / "actor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=scheduler.folder,
            env=os.environ | fake_driver,
        )

    def states():
        top = json.loads(scheduler.check("sluice", "top", "--json", **fake_driver).stdout)
        return {client["name"]: client["state"] for client in top["clients"]}

    with start("low") as job, start("high") as server:  # The server ends first.
        for actor in (server, job):
            actor.stdin.write(b"loop launch 2000 1\n")
            actor.stdin.flush()
        deadline = time.monotonic() + 60
        while (seen := states()) != {"high": "busy", "low": "held"}:
            assert time.monotonic() < deadline, seen


def test_torch_finds_the_back_end(installed):
    installed.check("python", "-c", COMPILE)


def test_compile_and_simulate(installed, model, tmp_path):
    folder = tmp_path / "compiled"
    installed.check("sluice", "compile", model, "--target=npu", "--qconfig=fp32", "-o", folder)
    assert json.loads(installed.check("sluice", "simulate", folder, "--json").stdout)["macs"] == 512


def test_compile_and_infer(installed, model, tmp_path):
    folder, x = tmp_path / "compiled", np.arange(64, dtype=np.float32).reshape(8, 8)
    np.save(tmp_path / "x.npy", x)
    installed.check("sluice", "compile", model, "--target=cpu", "-o", folder)
    installed.check("sluice", "infer", folder, f"--input=x={tmp_path}/x.npy", "--output", tmp_path)
    assert (np.load(tmp_path / "y.npy") == x @ x).all()


def test_a_minimal_build_names_what_it_lacks(minimal, fake_driver, model, tmp_path):
    refused = minimal.run("sluice", "run", "--", "echo", "ran", **fake_driver)
    assert refused.returncode == 1 and "no scheduler" in refused.stderr
    assert "without CUDA" in minimal.run("sluice", "doctor").stdout
    np.save(tmp_path / "x.npy", np.ones((8, 8), np.float32))
    infer = ["sluice", "infer", model, "--input", f"x={tmp_path}/x.npy", "--output", tmp_path]
    assert "has no CUDA" in minimal.run(*infer, "--device=cuda").stderr
    assert "no oneDNN" in minimal.check(*infer).stderr
    assert (np.load(tmp_path / "y.npy") == 8).all()


def test_the_wheel_brings_its_libraries(wheel):
    def from_the_system(binary):
        lines = subprocess.check_output(["ldd", binary], text=True).splitlines()
        found = [line for line in lines if "=>" in line and str(wheel.folder) not in line]
        return {line.split()[0].partition(".")[0] for line in found}

    for binary in (wheel.package / "bin" / "sluice", *wheel.package.glob("_native*")):
        assert from_the_system(binary) <= {"libc", "libm", "libgcc_s", "libstdc++"}
    preloaded = wheel.package / "lib" / "libsluice.so"
    assert from_the_system(preloaded) <= {"libc", "libm"}
    assert "PATH" not in subprocess.check_output(["objdump", "-p", preloaded], text=True)


@pytest.mark.parametrize("modules", ["torch, sluice._native", "sluice._native, torch"])
def test_the_wheel_shares_openmp_with_pytorch(wheel, modules):
    script = f"import {modules}\n{COMPILE}\n{LOADED}"
    files = wheel.check("python", "-c", script, OMP_NUM_THREADS="2").stdout.split()
    assert sum("libgomp" in file for file in files) == 1


def test_the_wheel_passes_the_pytorch_tests(wheel):
    wheel.add("onnx", "timm", "torchvision", "transformers")
    wheel.add("expecttest", "pytest", "pytest-timeout")
    print(wheel.check("pytest", "--durations=40", ROOT / "tests" / "torch").stdout)
