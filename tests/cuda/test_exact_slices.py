"""Under `--slice exact`, a compiled job has the same bits with a higher client as without."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F

from sluice import share

pytestmark = pytest.mark.gpu


def convolution(x, weight):
    return F.conv2d(x, weight, padding=1)


# Each is long enough to be cut. All but the last two are library calls.
JOBS = {
    "deep matmul": (torch.mm, [(2048, 131072), (131072, 2048)]),
    "convolution": (convolution, [(128, 256, 56, 56), (256, 256, 3, 3)]),
    "attention": (F.scaled_dot_product_attention, [(4, 16, 4096, 64)] * 3),
    "row sums": (lambda x: x.float().square().sum(1), [(1 << 16, 8192)]),
    "softmax": (lambda x: x.softmax(1), [(1 << 15, 8192)]),
}


def checksums(name):
    """Of the results of a few calls, with any gradients."""
    function, shapes = JOBS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    inputs = [x.requires_grad_(name == "convolution") for x in inputs]
    run = torch.compile(function, backend="sluice")
    for _ in range(3):
        y = run(*inputs)
        gradients = torch.autograd.grad(y, inputs, y) if y.requires_grad else ()
        yield tuple(x.detach().flatten().view(torch.int16).sum().item() for x in (y, *gradients))


def serve_until(done):
    with share.client("high"):
        while not done.wait(0.05):
            torch.ones(1, device="cuda").item()


def wait_for_slices(wanted):
    limit = ctypes.CDLL(None).sluice_slice_seconds
    limit.restype = ctypes.c_double
    while (limit(None) > 0) != wanted:
        torch.ones(1, device="cuda").item()
        time.sleep(0.05)


def job():
    """It starts beside a server, and goes on alone, when its kernels are tuned."""
    torch.backends.cudnn.deterministic = True
    done = threading.Event()
    server = threading.Thread(target=serve_until, args=[done], daemon=True)
    server.start()
    wait_for_slices(True)
    beside = {name: list(checksums(name)) for name in JOBS}
    done.set()
    server.join()
    wait_for_slices(False)
    print(json.dumps({name: len({*beside[name], *checksums(name)}) for name in JOBS}))


@pytest.mark.parametrize("slicing", ["exact", "always"])
def test_only_always_changes_bits(sluice_command, tmp_path, slicing):
    folders = {f"SLUICE_{name}_DIR": str(tmp_path / name) for name in ("STATE", "CACHE")}
    command = [*sluice_command, "run", "--priority", "low", "--slice", slicing]
    command += ["--gate-interval", "100us", "--", sys.executable, __file__]
    output = subprocess.check_output(command, env=os.environ | folders, timeout=150)
    changed = {name for name, variants in json.loads(output).items() if variants > 1}
    if slicing == "exact":
        assert changed == set()
    else:
        assert "deep matmul" in changed and not changed & {"row sums", "softmax"}


if __name__ == "__main__":
    job()
