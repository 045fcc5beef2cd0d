"""Masks that attention is told are causal, and those that only look so."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sluice.backend import causal_masks, tracing
from sluice.backend.calls import LIBRARY_OPS, argument
from tests.torch.eager import assert_as_accurate, compiled

CAUSAL, BOTH, MASKED, PLAIN = (True, False), (True, True), (False, True), (False, False)


def by_position(i, padding):
    return i[None, :] <= (i + 0)[:, None]


def written_row_by_row(i, padding):
    mask = filled(i, False)
    for row in range(len(i)):
        mask[row, : row + 1] = True
    return mask


def with_aligned_rows(i, padding):
    """As PyTorch prepares it for the efficient kernel."""
    bias = torch.where(by_position(i, padding) & padding, 0.0, -math.inf)
    return F.pad(bias, (0, 3))[..., : len(i)].expand(2, 3, -1, -1)


def filled(i, value):
    return torch.full((len(i), len(i)), value, device=i.device)


# Each is made of the positions and the padding. With it goes whether attention becomes causal, and
# whether it keeps its mask.
MASKS = {
    "by position": (by_position, CAUSAL),
    "row by row": (written_row_by_row, CAUSAL),
    "infinite bias": (lambda i, _: filled(i, -math.inf).triu(1), CAUSAL),
    "finite bias": (lambda i, _: filled(i, -1e9).triu(1), CAUSAL),
    "all true": (lambda i, _: (i >= 0).expand(2, 1, len(i), -1), PLAIN),
    "padded": (lambda i, padding: by_position(i, padding) & padding, BOTH),
    "aligned": (with_aligned_rows, BOTH),
    "window": (lambda i, _: filled(i, True).tril() & (i > i[:, None] - 4), BOTH),
    "sloped": (lambda i, _: filled(i, -math.inf).triu(1) + (i - i[:, None]), BOTH),
    "padding alone": (lambda i, padding: padding, MASKED),
    "one ahead": (lambda i, _: i <= i[:, None] + 1, MASKED),
    "transposed": (lambda i, _: i[:, None] <= i, MASKED),
    "or a prefix": (lambda i, padding: by_position(i, padding) | padding, MASKED),
    "weak bias": (lambda i, _: filled(i, -3.0).triu(1), MASKED),
    "one query's": (lambda i, _: i <= i[5:6].expand(len(i))[:, None], MASKED),
}


@pytest.fixture
def seen(monkeypatch):
    """How each attention op of the graphs that are compiled meanwhile has come out."""
    found = []

    def mark(graph):
        causal_masks.mark_causal_attention(graph)
        for node in graph.nodes:
            if node.target in LIBRARY_OPS:
                mask = argument(node, "attn_bias") or argument(node, "attn_mask")
                found.append((argument(node, "is_causal"), mask is not None))

    monkeypatch.setattr(tracing, "mark_causal_attention", mark)
    return found


def attention_under(make_mask):
    def attend(q, k, v, padding):
        mask = make_mask(torch.arange(q.shape[2], device=q.device), padding)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(q, k, v, mask)

    return attend


def check(attend, ours, device, dtype=torch.float32, length=13, trains=True):
    *qkv, gradient = (torch.randn(2, 3, length, 64, device=device).to(dtype) for _ in range(4))
    padding = torch.arange(length) < torch.tensor([length, length // 2]).view(2, 1, 1, 1)

    def run(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_(trains) for x in qkv]
        result = function(*leaves, padding.to(device))
        return result, torch.autograd.grad(result, leaves, gradient.to(dtype)) if trains else ()

    with sdpa_kernel(SDPBackend.MATH):
        exact = run(attend, torch.float64)
    assert_as_accurate(run(ours, dtype), run(attend, dtype), exact)


@pytest.mark.parametrize("name", MASKS)
def test_training(seen, device, name):
    make_mask, expected = MASKS[name]
    attend = attention_under(make_mask)
    check(attend, compiled(attend, fullgraph=True), device)
    assert seen == [expected] * 2


@pytest.mark.parametrize("name", ["by position", "all true", "padded"])
def test_inference_takes_either_a_mask_or_the_flag(seen, device, name):
    make_mask, expected = MASKS[name]
    attend = attention_under(make_mask)
    check(attend, compiled(attend, fullgraph=True), device, trains=False)
    assert seen == [MASKED if expected == BOTH else expected]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
@pytest.mark.parametrize("name", ["by position", "padded", "window"])
def test_each_fused_kernel(seen, kernel, name):
    make_mask, expected = MASKS[name]
    attend = attention_under(make_mask)
    with sdpa_kernel(kernel):
        for length in (384, 203):
            check(attend, compiled(attend, dynamic=False), "cuda", torch.bfloat16, length)
    assert seen == [expected] * 4


@pytest.mark.parametrize("name", ["by position", "padded"])
def test_lengths_that_vary(seen, device, name):
    make_mask, expected = MASKS[name]
    attend = attention_under(make_mask)
    ours = compiled(attend, fullgraph=True, dynamic=True)
    for length in (13, 22):
        check(attend, ours, device, length=length)
    assert set(seen) == {expected}


def test_a_bias_that_lowers_every_key_alike_hides_none(seen):
    attend = attention_under(lambda i, _: filled(i, -1e5))
    check(attend, compiled(attend), "cpu", torch.float64)
    assert seen == [MASKED] * 2


def test_the_pass_can_be_disabled(seen):
    attend = attention_under(by_position)
    check(attend, compiled(attend, options={"disable": ["causal_masks"]}), "cpu")
    assert seen == []


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_llama_in_training(seen, device, is_padded):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 50}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, use_cache=False)
    model = hf.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(50, (2, 12), device=device)
    padding = (torch.arange(12) < torch.tensor([[12], [7]])).to(device) if is_padded else None
    losses = [run(tokens, padding, labels=tokens).loss for run in (compiled(model), model)]
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    torch.testing.assert_close(*gradients)
    assert seen == [BOTH if is_padded else CAUSAL] * 2
