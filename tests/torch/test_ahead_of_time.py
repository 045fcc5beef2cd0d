"""What one process compiled runs in another that has no C++ compiler."""

import numpy as np
import pytest
import torch

import sluice
from sluice.onnx import Backend


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(30, 16)
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.mix = torch.nn.Sequential(
            torch.nn.Conv1d(16, 4, 3, padding=1), torch.nn.BatchNorm1d(4)
        )

    def forward(self, ids):
        x = self.layer(self.table(ids))
        return x, self.mix(x.mT).mean(-1)


def test_an_archive_keeps_its_dynamic_sizes(cli, tmp_path):
    model = Encoder().eval()
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=50)},)
    program = torch.export.export(
        model, (torch.ones(2, 5, dtype=torch.long),), dynamic_shapes=sizes
    )
    torch.export.save(program, tmp_path / "model.pt2")
    done = cli("compile", "model.pt2", "--target", "cpu", "-o", "compiled", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    prepared = Backend.prepare(tmp_path / "compiled")
    for shape in [(1, 1), (3, 50)]:
        ids = torch.randint(30, shape)
        for ours, eager in zip(prepared.run({"ids": ids.numpy()}), model(ids), strict=True):
            np.testing.assert_allclose(ours, eager.detach(), atol=1e-5)
    with pytest.raises(sluice.InputError, match="not compiled for these sizes"):
        prepared.run([np.zeros((1, 51), np.int64)])


def test_every_op_that_needs_pytorch_is_listed(tmp_path):
    class Odd(torch.nn.Module):
        def forward(self, x):
            return torch.special.i0e(x.median(0).values + 1) + torch.rand_like(x)

    program = torch.export.export(Odd(), (torch.ones(3, 3),))
    with pytest.raises(sluice.UnsupportedError, match=r"need PyTorch: .*median.*i0e.*rand"):
        sluice.export.compile(program, tmp_path / "compiled")


def scaled_sine(x):
    return (x * 3).sin() + 0.125


def lose_the_compiler(monkeypatch, tmp_path):
    torch._dynamo.reset()
    monkeypatch.setenv("SLUICE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("PATH", str(tmp_path))


def test_aot_compile_saves_its_kernels(monkeypatch, tmp_path):
    x = torch.randn(7)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        function = torch.compile(scaled_sine, backend="sluice", fullgraph=True)
        function.aot_compile(((x,), {})).save_compiled_function(str(tmp_path / "saved"))
        lose_the_compiler(monkeypatch, tmp_path)
        with open(tmp_path / "saved", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        torch.testing.assert_close(loaded(x), scaled_sine(x))


def test_cache_artifacts_hold_the_kernels(monkeypatch, tmp_path):
    x = torch.randn(9)
    torch.compile(scaled_sine, backend="sluice")(x)
    artifacts, _ = torch.compiler.save_cache_artifacts()
    lose_the_compiler(monkeypatch, tmp_path)
    assert torch.compiler.load_cache_artifacts(artifacts).sluice_artifacts
    torch.testing.assert_close(torch.compile(scaled_sine, backend="sluice")(x), scaled_sine(x))
