"""What users pass to torch.compile, and what they wrap around it."""

import copy
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from sluice.backend import compile_fx
from tests.torch.eager import assert_matches_eager, compiled, recorded_fallbacks


class EveryNodeKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return torch.sigmoid(self.linear(x) * self.scale).sum(-1)


def gradients(model, run, *inputs):
    model.zero_grad()
    run(*inputs).square().sum().backward()
    return [p.grad for p in model.parameters()]


def test_graphs_from_symbolic_trace_and_export(device):
    model, x = EveryNodeKind().to(device), torch.randn(3, 4, device=device)
    traced = torch.fx.symbolic_trace(model)
    assert len({node.op for node in traced.graph.nodes}) == 6
    for graph in (traced, torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(compile_fx(graph, [x])(x), model(x))


@pytest.mark.parametrize(
    "settings",
    [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"disable": ["cse"]}}],
)
def test_modes_and_options(settings):
    x = torch.randn(5)
    torch.testing.assert_close(torch.compile(torch.sin, backend="sluice", **settings)(x), x.sin())


@pytest.mark.parametrize("settings", [{"mode": "quick"}, {"options": {"quick": True}}])
def test_an_unknown_setting_is_named(settings):
    with pytest.raises(Exception, match=r"unknown \w+ 'quick'"):
        torch.compile(torch.sin, backend="sluice", **settings)(torch.ones(1))


def test_options_for_inductor_are_ignored_aloud():
    fast = torch.compile(torch.sin, backend="sluice", options={"epilogue_fusion": True})
    with pytest.warns(UserWarning, match="epilogue_fusion"):
        assert fast(torch.zeros(1)) == 0


def test_fifty_lengths_compile_twice(device):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).to(device)
    counter = CompileCounterWithBackend("sluice")
    fast = torch.compile(model, backend=counter)
    with torch.no_grad():
        for length in range(3, 53):
            x = torch.randn(2, length, 16, device=device)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 2


def test_sizes_and_numbers_as_symbols(device):
    def function(x, shift, scale):
        n = x.size(1)
        pooled = F.max_pool1d(x[None], 3, 2, ceil_mode=True)
        tail = x[:, -(n // 2) :] * scale + torch.arange(n // 2, device=x.device) + shift
        return (
            pooled,
            tail / n**0.5,
            torch.cat([x, x], 1).view(-1, n).var(1),
            x.flatten()[1:],
            n + 1,
        )

    fast = compiled(function, dynamic=True, fullgraph=True)
    for rows, n, shift, scale in [(3, 8, 2, 0.5), (4, 11, -7, 1.5), (5, 20, 3, -2.0)]:
        assert_matches_eager(function, torch.randn(rows, n, device=device), shift, scale, run=fast)


def test_training_with_symbolic_sizes(device):
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(device)
    fast = compiled(model, dynamic=True)
    for rows in (3, 9):
        x = torch.randn(rows, 5, 6, device=device)
        torch.testing.assert_close(
            gradients(model, fast, x), gradients(model, model, x), rtol=1e-4, atol=1e-4
        )


def test_fallbacks_are_named(device):
    def function(x):
        spectrum = torch.fft.rfft(x.t() + 1).abs()
        return spectrum * 2, (x * 2).t().sort().values + 1, x[x > 0].sum() + x

    with recorded_fallbacks() as fallbacks:
        assert_matches_eager(function, torch.randn(6, 4, device=device))
    assert {"aten._fft_r2c.default", "aten.sort.default"} <= set(fallbacks)


def test_graph_breaks(device):
    def function(x):
        y = x.cos()
        return y * 2 if y.sum().item() > 0 else y - 1

    assert_matches_eager(function, torch.randn(7, device=device), run=compiled(function))


def test_host_scalars_and_transfers(device):
    def function(x, scale):
        return (x * (scale + 1)).cpu() + torch.tensor([1.0, 2.0])

    fast = compiled(function)
    for scale in range(4):
        assert_matches_eager(function, torch.randn(2, device=device), torch.tensor(scale), run=fast)


def test_autocast(device):
    model, x = EveryNodeKind().to(device), torch.randn(3, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(compiled(model)(x), model(x), rtol=2e-2, atol=2e-2)


def test_checkpointing_replays_dropout(device):
    def function(x):
        return checkpoint(lambda x: F.dropout(x.exp(), 0.5) * x, x, use_reentrant=False)

    x = (torch.rand(200, device=device) + 1).requires_grad_()
    y = compiled(function, fullgraph=True)(x)
    y.sum().backward()
    assert 50 < y.count_nonzero() < 150
    torch.testing.assert_close(x.grad, y + y / x)


def test_random_numbers_follow_the_generator(device):
    @compiled
    def draw(x):
        return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), F.dropout(x, 0.25)

    def run():
        torch.manual_seed(1)
        return torch.stack([torch.stack(draw(torch.ones(50_000, device=device))) for _ in range(4)])

    draws = run()
    assert torch.equal(draws, run())
    expected = torch.tensor([[0.5, 0.5, 0, 1], [12**-0.5, 12**-0.5, 1, 3**-0.5]], device=device)
    moments = torch.stack([draws.mean((0, 2)), draws.std((0, 2))])
    torch.testing.assert_close(moments, expected, rtol=0, atol=0.01)
    assert (draws.flatten(0, 1).corrcoef() - torch.eye(16, device=device)).abs().max() < 0.03


def test_fallback_random_draws_what_eager_does(device):
    def draw(x):
        return torch.rand_like(x) + torch.randn_like(x)

    results = []
    for function in (draw, compiled(draw, options={"fallback_random": True})):
        torch.manual_seed(1)
        results.append(function(torch.ones(9, device=device)))
    torch.testing.assert_close(*results)


def test_a_call_does_not_hand_the_gil_over_for_each_weight():
    """A busy thread would keep it for 5 ms each time, and see the weights let go one by one."""
    weights = [torch.randn(1 << 16) for _ in range(200)]
    total = compiled(lambda: sum(weights), interpret=False)
    total()
    references, stopping = set(), threading.Event()

    def spin():
        while not stopping.is_set():
            references.add(sum(map(sys.getrefcount, weights)))

    threading.Thread(target=spin, daemon=True).start()
    for _ in range(3):
        total()
    stopping.set()
    assert len(references) < 12


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 600), nn.Tanh())
        eager, x = copy.deepcopy(model), torch.randn(4, 600)
        # Small buckets make Dynamo split the graph.
        fast = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        torch.testing.assert_close(gradients(model, fast, x), gradients(eager, eager, x))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_kernel_trains(kernel, dropout):
    def attend(qkv):
        return F.scaled_dot_product_attention(
            *(qkv * 0.5).unbind(), dropout_p=dropout, is_causal=True
        )

    qkv = torch.randn(3, 2, 4, 64, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    fast = compiled(attend)
    for seed in range(4):
        results = []
        for function in (attend, fast):
            torch.manual_seed(seed)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                out = function(qkv)
            results.append([out, *torch.autograd.grad(out.square().sum(), qkv)])
        torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
