import functools
import os
import subprocess
import sys

import pytest


@functools.cache
def has_gpu():
    probe = "import ctypes; exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ.setdefault("SLUICE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session")
def sluice_command():
    return [sys.executable, "-m", "sluice"]


@pytest.fixture
def cli(sluice_command):
    """Runs `sluice ARGS...` and gives the finished process, with its output as text."""

    def run(*args, **options):
        command = [*sluice_command, *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run
