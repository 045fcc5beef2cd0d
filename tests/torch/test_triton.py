"""Users' Triton kernels. On the CPU, Triton's interpreter runs them."""

import pytest
import torch

import sluice
from tests.torch.eager import assert_matches_eager, recorded_fallbacks

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def add_scaled(source, target, scale, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(target + at, at < count) + tl.load(source + at, at < count) * scale
    tl.store(target + at, total, at < count)


@triton.jit
def square(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count)
    tl.store(target + at, x * x, at < count)


@torch.library.triton_op("kernels::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(square)[(triton.cdiv(x.numel(), 8),)](x, y, x.numel(), BLOCK=8)
    return y


squared.register_autograd(
    lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.fixture(autouse=True)
def interpreter(device, monkeypatch):
    """Dynamo traces only compiled kernels, and asks the GPU's compiler what they write."""
    if device != "cpu":
        return
    from triton.runtime.interpreter import InterpretedFunction

    for kernel in (add_scaled, square):
        monkeypatch.setattr(kernel, "run", InterpretedFunction(kernel.fn).run)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    monkeypatch.setattr(
        "torch._higher_order_ops.triton_kernel_wrap.get_mutated_tensors", lambda *_: ["target"]
    )


def test_a_kernel_updates_an_input_in_place(device):
    def step(cache, x):
        add_scaled[(2,)](x + 1, cache, 2, 12, BLOCK=8)
        add_scaled[(1,)](x[4:], cache[3], 3, 5, BLOCK=8)
        return cache[:4] * 2

    inputs = torch.randn(512, 12, device=device), torch.randn(12, device=device)
    with recorded_fallbacks() as fallbacks:
        assert_matches_eager(step, *inputs)
    report = sluice.explain(step, *inputs)
    assert not fallbacks and report.library_calls == ["triton.add_scaled"] * 2
    assert sum(kernel.bytes for kernel in report.kernels) < inputs[0].nbytes / 16


def test_a_triton_op_trains_with_symbolic_sizes(device):
    def function(x):
        return squared(x + 1).sin()

    fast = torch.compile(function, backend="sluice", fullgraph=True, dynamic=True)
    for length in (5, 20):
        x = torch.randn(length, device=device, requires_grad=True)
        actual, expected = fast(x), (x + 1).square().sin()
        gradients = [torch.autograd.grad(y.sum(), x) for y in (actual, expected)]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))
    report = sluice.explain(function, x.detach())
    assert (len(report.kernels), report.library_calls) == (2, ["triton.square"])
