"""flex_attention beside PyTorch's own dense form of it."""

import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import sluice
from tests.torch.eager import recorded_fallbacks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _with_gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses those only because its own compiler lacks them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.manual_seed(0)


def heads(device, dtype, queries=200, keys=300, key_heads=4, key_batches=2, widths=(32, 32)):
    shapes = [
        (2, queries, 4, widths[0]),
        (key_batches, keys, key_heads, widths[0]),
        (key_batches, keys, key_heads, widths[1]),
    ]
    return [torch.randn(shape, device=device).to(dtype).transpose(1, 2) for shape in shapes]


def with_gradients(function, tensors, captured=()):
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x.float().nan_to_num(neginf=0) + 0.5).square().sum() for x in results)
    return [*results, *torch.autograd.grad(loss, [*leaves, *captured])]


def assert_matches_dense(function, tensors, captured=(), compiled=None):
    compiled = compiled or torch.compile(function, backend="sluice", fullgraph=True, dynamic=False)
    actual = with_gradients(compiled, tensors, captured)
    expected = with_gradients(function, [x.float() for x in tensors], captured)
    tolerance = 1e-4 if tensors[0].dtype == torch.float32 else 5e-2
    for got, wanted in zip(actual, expected, strict=True):
        scale = wanted.nan_to_num(neginf=0).abs().max().item()
        torch.testing.assert_close(got.float(), wanted, rtol=0, atol=tolerance * scale)


def usual_dtype(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def masks(device):
    documents = torch.tensor([[0] * 90 + [1] * 130 + [2] * 80, [0] * 300], device=device)
    return {
        "causal": lambda b, h, i, j: i >= j,
        "window": lambda b, h, i, j: (i >= j) & (i - j < 40 * h),  # Head 0 sees nothing.
        "documents": lambda b, h, i, j: documents[b][i] == documents[b, j],
        "prefix": lambda b, h, i, j: (j < 150) | (i >= j),
    }


@on_each_device
@pytest.mark.parametrize("name", ["causal", "window", "documents", "prefix"])
def test_masks(device, name, caplog):
    mask = create_block_mask(masks(device)[name], 2, 4, 200, 300, device=device)
    assert_matches_dense(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask), heads(device, usual_dtype(device))
    )
    assert "run in PyTorch" not in caplog.text


@on_each_device
def test_a_score_with_grouped_heads_shared_keys_and_the_log_sum(device):
    slopes = torch.rand(4, device=device) / 50
    mask = create_block_mask(masks(device)["window"], 2, 4, 70, 131, device=device)

    def attend(q, k, v):
        def score(s, b, h, i, j):
            return 5 * torch.tanh(s / 5) + slopes[h] * (j - i)

        request = flex.AuxRequest(lse=True)
        out, aux = flex_attention(q, k, v, score, mask, enable_gqa=True, return_aux=request)
        return out, aux.lse

    tensors = heads(device, torch.bfloat16, 70, 131, key_heads=2, key_batches=1, widths=(24, 40))
    assert_matches_dense(attend, tensors)


@on_each_device
def test_a_captured_tensor_gets_its_gradient(device):
    bias = torch.randn(4, 99, device=device, requires_grad=True)
    mask = create_block_mask(masks(device)["causal"], None, None, 50, 50, device=device)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, i - j + 49], mask)

    assert_matches_dense(attend, heads(device, usual_dtype(device), 50, 50), [bias])


@on_each_device
def test_one_compile_serves_any_lengths(device):
    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    counter = CompileCounterWithBackend("sluice")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for queries, keys in [(530, 790), (700, 1100)]:
        mask = create_block_mask(masks(device)["causal"], None, None, queries, keys, device=device)
        tensors = heads(device, usual_dtype(device), queries, keys, key_heads=2)
        assert_matches_dense(partial(attend, mask=mask), tensors, (), partial(compiled, mask=mask))
    assert counter.frame_count == 1


@on_each_device
def test_decoding(device):
    position = torch.tensor(700, device=device)

    def attend(q, k, v):
        def score(s, b, h, i, j):
            return torch.where(j <= position + i, s, -math.inf)

        request = flex.AuxRequest(max_scores=q.is_cuda)  # PyTorch refuses them on the CPU.
        out, aux = flex_attention(q, k, v, score, enable_gqa=True, return_aux=request)
        return out, aux.max_scores

    tensors = heads(device, usual_dtype(device), 1, 1000, key_heads=1)
    actual = torch.compile(attend, backend="sluice", fullgraph=True)(*tensors)
    torch.testing.assert_close(actual, attend(*tensors), rtol=2e-2, atol=1e-2)


@on_each_device
def test_blocks_that_are_not_listed_are_never_read(device):
    q, k, v = heads(device, usual_dtype(device), 256, 384)
    counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
    blocks = torch.tensor([[[[2, 0, 1], [0, 1, 2]]]], dtype=torch.int32, device=device)
    k[:, :, 128:256] = v[:, :, 128:256] = math.nan
    compiled = torch.compile(flex_attention, backend="sluice", fullgraph=True)
    actual = compiled(q, k, v, block_mask=BlockMask.from_kv_blocks(counts, blocks))
    halves = [
        torch.nn.functional.scaled_dot_product_attention(half, k[:, :, keys], v[:, :, keys])
        for half, keys in zip(q.split(128, 2), [slice(256, 384), slice(128)], strict=True)
    ]
    torch.testing.assert_close(actual, torch.cat(halves, 2), rtol=2e-2, atol=1e-2)


def test_no_buffer_holds_the_scores():
    mask = create_block_mask(masks("cpu")["documents"], 2, None, 200, 300, device="cpu")
    report = sluice.explain(flex_attention, *heads("cpu", torch.float32), block_mask=mask)
    assert not report.fallbacks + report.library_calls
    assert [x.name.startswith("sluice_attention") for x in report.kernels].count(True) == 1
    assert "200, 300]" not in report.ir_post_fusion


def test_what_only_pytorch_would_read_is_dropped():
    """That is, the lists by key, which the default mask sorts."""

    def attend(q, k, v):
        return flex_attention(q, k, v)

    tensors = heads("cpu", torch.float32, 3, 20)
    with recorded_fallbacks() as fallbacks:
        assert not sluice.explain(attend, *tensors).fallbacks
        assert_matches_dense(attend, tensors)
    assert not fallbacks
