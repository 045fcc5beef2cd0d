"""Graphs inside graphs, users' Triton kernels, and sizes that depend on data."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import sluice
from tests.torch.eager import assert_matches_eager, compiled, recorded_fallbacks


@torch.compiler.nested_compile_region
def block(x, w):
    return (x @ w * 2).sin() + x


def nested(x, w):
    return block(block(block(x, w), w * 2).t().contiguous().t(), w) * 3


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).tanh() + 1, lambda x: x * w[0], (x * 2,)) - 1


def looping(x, w):
    def body(count, x):
        return count + 1, (x @ w).tanh()

    return while_loop(lambda count, x: count < 3, body, (x.new_zeros((), dtype=int), x))[1] * 2


def scanning(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(step, x[0] * 0, x)[1]


def mapping(x, w):
    return map_rows(lambda row, w: (row * w).sum(0).sin(), x, w) + 1


def masking(x, w):
    rows = x[x[:, 0] > 0]
    return ((rows @ w).tanh() * 2).sum(0) + x


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result.square().sum(), inputs)


@pytest.mark.parametrize("function", [nested, branching, looping, scanning, mapping])
def test_control_flow_is_compiled(device, function):
    x, w = torch.randn(3, 4, device=device), torch.randn(4, 4, device=device)
    fast = compiled(function, fullgraph=True)
    with recorded_fallbacks() as fallbacks:
        for sign in (1, -1):
            torch.testing.assert_close(fast(x * sign, w), function(x * sign, w))
            actual, expected = (with_gradients(f, x * sign, w) for f in (fast, function))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    # The gradient of a loop reads its counter.
    assert fallbacks == (["aten._local_scalar_dense.default"] if function is looping else [])


@pytest.mark.parametrize("function", [nested, branching])
def test_control_flow_with_symbolic_sizes(device, function):
    fast, w = compiled(function, fullgraph=True, dynamic=True), torch.randn(4, 4, device=device)
    for rows in (3, 7):
        x = torch.randn(rows, 4, device=device)
        torch.testing.assert_close(fast(x, w), function(x, w))


def test_a_nested_region_is_compiled_once():
    def stack(x, *weights):
        for w in weights:
            x = block(x, w)
        return x

    report = sluice.explain(stack, torch.randn(3, 4), *(torch.randn(4, 4) for _ in range(6)))
    assert (len(report.kernels), report.library_calls.count("matmul")) == (1, 1)


def test_a_nested_region_updates_a_cache_in_place(device):
    @torch.compiler.nested_compile_region
    def layer(x, cache):
        cache[3] = x
        return cache[2:5].sum(0) + 1

    def step(x, first, second):
        return layer(layer(x, first), second)

    inputs = [torch.randn(shape, device=device) for shape in [(8,), (512, 8), (512, 8)]]
    with torch.no_grad():
        assert_matches_eager(step, *inputs)
        report = sluice.explain(step, *inputs)
    assert 0 < sum(kernel.bytes for kernel in report.kernels) < inputs[1].nbytes / 16


def test_a_fallback_inside_a_branch_is_named():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sort().values + 1, torch.sin, (x,))

    with recorded_fallbacks() as fallbacks:
        assert_matches_eager(function, torch.rand(5))
    assert fallbacks == ["aten.sort.default"]


@pytest.mark.parametrize("chosen", [0, 1, 4])
def test_work_on_masked_rows_is_compiled(device, chosen):
    x, w = torch.rand(6, 4, device=device) + 0.1, torch.randn(4, 4, device=device)
    x[chosen:, 0] *= -1
    with recorded_fallbacks() as fallbacks:
        actual = with_gradients(compiled(masking, fullgraph=True), x, w)
    torch.testing.assert_close(actual, with_gradients(masking, x, w), rtol=1e-4, atol=1e-4)
    assert set(fallbacks) == {"aten.index.Tensor", "aten.index_put.default"}


def test_numbers_from_tensors_are_symbols(device):
    def function(x, count, scale):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.size(0))
        return (x[:n] * scale.item()).cumsum(0) + torch.arange(n, device=x.device), x[n:].sum() - n

    fast, x = compiled(function, fullgraph=True), torch.randn(9, device=device)
    with recorded_fallbacks() as fallbacks:
        for n in (0, 1, 5, 9):
            assert_matches_eager(function, x, torch.tensor([n]), x.new_tensor([n / 4]), run=fast)
    assert set(fallbacks) - {"aten.reshape.default"} == {"aten._local_scalar_dense.default"}
    for n in (-1, 10):
        with pytest.raises(sluice.InputError, match="but the program was traced for"):
            fast(x, torch.tensor([n]), x.new_ones(1))


def test_a_promised_size_is_checked():
    def function(x):
        places = x.nonzero()
        torch._check(places.size(0) == 3)
        return places * 2

    fast = compiled(function, fullgraph=True)
    assert_matches_eager(function, torch.tensor([1, 0, 1, 1]), run=fast)
    with pytest.raises(sluice.InputError, match="but the program was traced for"):
        fast(torch.tensor([1, 0, 0, 0]))


def test_a_mixture_of_experts(device):
    def mixture(x, router, experts):
        weight, choice = (x @ router).softmax(-1).max(-1)
        total = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            [tokens] = torch.where(choice == number)
            total.index_add_(0, tokens, (x[tokens] @ expert).relu() * weight[tokens, None])
        return total

    fast = compiled(mixture, fullgraph=True)
    with recorded_fallbacks() as fallbacks:
        for _ in range(4):
            inputs = [torch.randn(shape, device=device) for shape in [(4, 8), (8, 3), (3, 8, 8)]]
            assert_matches_eager(mixture, *inputs, run=fast)
    assert fallbacks == ["aten.nonzero.default"]
