"""Each form of CUDA kernel, at sizes that take its fast paths, judged against float64."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


def compiled(function, **settings):
    torch._dynamo.reset()
    return torch.compile(function, backend="sluice", fullgraph=True, **settings)


def assert_as_accurate_as_eager(function, x):
    exact = function(x.double())
    own, eager = ((y - exact).abs().max() for y in (compiled(function)(x), function(x)))
    assert own <= 2 * eager + 2 * torch.finfo(x.dtype).eps * exact.abs().max()


FUNCTIONS = {
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x + x[0], x.shape[-1:], x[1], x[2]),
    "activations": lambda x: F.gelu(x * 2 + 1) + F.silu(x) * x.tanh(),
    "column_sum": lambda x: x.sum(0),
    "column_softmax": lambda x: x.softmax(0),
    "variance": lambda x: x.var(),
    "transpose": lambda x: (x.t() * 2).contiguous(),
    "cumsum": lambda x: x.cumsum(-1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernel(name):
    shapes = [(4096, 1024), (2000, 77), (64, 8192), (24, 131072), (9, 50257), (3, 1 << 20)]
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16, torch.float32]
    for shape, dtype in zip(shapes, [*dtypes, torch.float32], strict=True):
        torch.manual_seed(0)
        assert_as_accurate_as_eager(FUNCTIONS[name], torch.randn(shape, device="cuda").to(dtype))


@pytest.mark.parametrize("shape", [(1 << 17, 1024), (1 << 14, 8192), (1 << 10, 1 << 17)])
def test_kernels_that_are_long_enough_to_be_tuned(shape):
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    for name in ("softmax", "layer_norm", "activations"):
        assert_as_accurate_as_eager(FUNCTIONS[name], x)


def test_misaligned_inputs_are_read_and_updated():
    def step(x, y):
        return x.add_(y).sum(1)

    store = torch.randn(2, 64 * 64 + 1, device="cuda")
    twin = store.clone()
    result = compiled(step)(store[0, 1:].view(64, 64), store[1, 1:].clone().view(64, 64))
    torch.testing.assert_close(result, step(twin[0, 1:].view(64, 64), twin[1, 1:].view(64, 64)))
    assert torch.equal(store, twin)


def test_sizes_past_32_bits_get_a_kernel_of_their_own():
    function = compiled(lambda x: (x.flip(0) + 1)[-5:].sum() + x.sum(), dynamic=True)
    for size in (1000, 2**31 + 24):
        x = torch.ones(size, dtype=torch.int8, device="cuda")
        x[-3] = 7
        assert function(x) == size + 16


@pytest.mark.parametrize("name", ["softmax", "activations"])
def test_symbolic_rows(name):
    function = compiled(FUNCTIONS[name], dynamic=True)
    for length in (1000, 1001, 135, 7, 4099):
        x = torch.randn(37, length, device="cuda", dtype=torch.float16)
        torch.testing.assert_close(function(x), FUNCTIONS[name](x), atol=2e-3, rtol=4e-3)


def test_a_warm_start_compiles_and_tunes_nothing(tmp_path):
    program = (
        "import torch; x = torch.randn(1 << 16, 2048, device='cuda');"
        "torch.compile(lambda x: x.sigmoid(), backend='sluice')(x)"
    )
    environment = {**os.environ, "SLUICE_CACHE_DIR": str(tmp_path), "SLUICE_LOG_LEVEL": "debug"}
    cold, warm = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=environment, stderr=subprocess.STDOUT, text=True
        )
        for _ in range(2)
    )
    for sign in ("CUDA kernels", " ms as "):
        assert sign in cold
        assert sign not in warm
