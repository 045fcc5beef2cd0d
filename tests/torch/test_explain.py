"""What the compiler makes of a program, and how it tells."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sluice
from tests.torch.eager import assert_matches_eager, compiled


def affine_sigmoid(x):
    return torch.sigmoid(x * 2 + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w: affine_sigmoid(x),
        lambda x, y, w: x.softmax(-1),
        lambda x, y, w: F.layer_norm(x + y, w.shape, w, w),
        lambda x, y, w: F.rms_norm(x, w.shape, w),
        lambda x, y, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w,
        lambda x, y, w: F.dropout(x, 0.1) + y,
    ],
    ids=["sigmoid", "softmax", "layer_norm", "rms_norm", "spelled_rms_norm", "dropout"],
)
def test_is_one_kernel(device, function):
    x, y = torch.randn(2, 32, 256, device=device)
    report = sluice.explain(function, x, y, torch.randn(256, device=device))
    assert (len(report.kernels), report.library_calls, report.fallbacks) == (1, [], [])


def test_shows_every_stage():
    report = sluice.explain(affine_sigmoid, torch.randn(8))
    assert "mul_add_sigmoid" in report.graph_after and "mul_add" not in report.graph_before
    for field in ("writes", "met_dependencies", "unmet_dependencies", "layout", "users", "body"):
        assert field in report.ir_pre_fusion and field in report.ir_post_fusion
    assert report.kernels[0].name in report.source
    assert report.node_counts["fx"] == 5
    assert report.ir_post_fusion.splitlines()[0] in str(report)


def test_disables_passes_by_name():
    x = torch.randn(8)
    assert (
        "mul_add" not in sluice.explain(affine_sigmoid, x, disable=["fuse_elementwise"]).graph_after
    )
    with pytest.raises(sluice.InputError, match="unknown pass 'typo'"):
        sluice.explain(affine_sigmoid, x, disable=["typo"])


def test_says_why_neighbours_did_not_fuse():
    report = sluice.explain(lambda x: (x - x.sum(0)).amax(1), torch.randn(300, 200))
    assert len(report.kernels) > 1 and report.not_fused


def test_lists_library_calls_and_fallbacks_across_graph_breaks():
    def function(x):
        y = (x @ x).sort().values
        torch._dynamo.graph_break()
        return torch.fft.fft(y)

    report = sluice.explain(function, torch.randn(64, 64))
    assert len(report.library_calls) == 1
    assert report.fallbacks == ["aten.sort.default", "aten._fft_r2c.default"]


def test_takes_modules_and_fx_graphs():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(64, 64)
    traced = torch.fx.symbolic_trace(model)
    for program in (model, traced, traced.graph, torch.export.export(model, (x,))):
        report = sluice.explain(program, x)
        assert (len(report.kernels), len(report.library_calls)) == (1, 1)


def test_has_no_limit_on_repeats():
    for size in range(2, 4 + torch._dynamo.config.recompile_limit):
        assert len(sluice.explain(affine_sigmoid, torch.randn(size)).kernels) == 1


def test_dumps_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_DUMP_DIR", str(tmp_path))
    compiled(affine_sigmoid)(torch.randn(8))
    assert {"ir_pre_fusion.txt", "ir_post_fusion.txt"} <= {
        path.name for path in tmp_path.rglob("*")
    }


def test_attention_stays_whole_whatever_its_mask(device):
    def attend(q, seen):
        return F.scaled_dot_product_attention(q, q, q, seen.expand(2, 1, 8, 8))

    q, seen = torch.randn(2, 4, 8, 16, device=device), torch.arange(8, device=device)[:, None] > 0
    assert sluice.explain(attend, q, seen).library_calls == ["attention"]
    torch.testing.assert_close(compiled(attend)(q, seen), attend(q, seen), rtol=1e-4, atol=1e-4)


def test_a_scatter_into_an_input_copies_nothing(device):
    def append(cache, position, row):
        cache.index_copy_(1, position, row)
        return cache.sum(1)

    inputs = (torch.randn(2, 9, 8), torch.tensor([4]), torch.randn(2, 1, 8))
    inputs = [x.to(device) for x in inputs]
    assert len(sluice.explain(append, *inputs).kernels) == 2
    assert_matches_eager(append, *inputs)
