"""One small decoder, written in the many ways that people write them, against PyTorch."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn

import sluice

HEADS, KV_HEADS, SIZE, VOCABULARY, POSITIONS = 4, 2, 8, 97, 44
WIDTH, GROUP = HEADS * SIZE, HEADS // KV_HEADS
PROMPT = list(range(3, 14))

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter has much to say about tracing.


class Decoder(nn.Module):
    def __init__(self, *style):
        super().__init__()
        torch.manual_seed(0)
        self.style = style
        self.tokens, self.positions = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Embedding(POSITIONS, WIDTH),
        )
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, n * SIZE) for n in (HEADS, KV_HEADS, KV_HEADS))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("angles", torch.randn(POSITIONS, SIZE // 2))
        self.register_buffer("visible", torch.ones(POSITIONS, POSITIONS).tril())
        self.token_axis = -3 if "tokens_first" in style else -2
        self.pasts = ["past"] if "stacked" in style else ["k0", "v0"]

    def inputs(self, ids, past):
        start = past[0].shape[self.token_axis]
        named = {"input_ids": torch.tensor([ids])}
        if "position_ids" in self.style:
            named["position_ids"] = torch.arange(start, start + len(ids))[None]
        return named | dict(zip(self.pasts, past, strict=True))

    def random_past(self, length):
        shape = [length, KV_HEADS] if "tokens_first" in self.style else [KV_HEADS, length]
        past = torch.randn(2, 1, *shape, SIZE)
        return [past] if "stacked" in self.style else list(past)

    def hide_future(self, scores, start, end):
        if "sliced_tables" in self.style:
            return scores.masked_fill(self.visible[start:end, :end] == 0, -math.inf)
        future = torch.arange(end)[None] > torch.arange(start, end)[:, None]
        return scores.masked_fill(future, -1e4 if "finite_mask" in self.style else -math.inf)

    def forward(self, ids, *rest):
        past = (rest[-1][0], rest[-1][1]) if "stacked" in self.style else rest[-2:]
        count, start = ids.shape[1], past[0].shape[self.token_axis]
        end = start + count
        positions = rest[0][0] if "position_ids" in self.style else torch.arange(start, end)
        angles = self.angles[start:end] if "sliced_tables" in self.style else self.angles[positions]
        x = self.tokens(ids) + self.positions(positions)

        def rotate(t):
            a, b, cos, sin = t[..., ::2], t[..., 1::2], angles.cos(), angles.sin()
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

        q, k, v = (project(x).view(1, count, -1, SIZE).transpose(1, 2) for project in self.qkv)
        turn = (lambda t: t.transpose(1, 2)) if "tokens_first" in self.style else (lambda t: t)
        present = [
            torch.cat([old, turn(new)], self.token_axis)
            for old, new in zip(past, (rotate(k), v), strict=True)
        ]
        q, (k, v) = rotate(q), map(turn, present)
        if "groups_broadcast" in self.style:
            q, k, v = q.reshape(1, KV_HEADS, GROUP, count, SIZE), k[:, :, None], v[:, :, None]
        elif "groups_indexed" in self.style:
            k, v = (t[:, torch.arange(HEADS) // GROUP] for t in (k, v))
        elif "groups_alternate" in self.style:
            k, v = (t[:, torch.arange(HEADS) % KV_HEADS] for t in (k, v))
        else:
            k, v = (t.repeat_interleave(GROUP, 1) for t in (k, v))
        scores = self.hide_future(q @ k.transpose(-2, -1) / math.sqrt(SIZE), start, end)
        mixed = (scores.softmax(-1) @ v).reshape(1, HEADS, count, SIZE)
        x = x + mixed.transpose(1, 2).reshape(1, count, WIDTH)
        if "last_only" in self.style:
            x = x[:, -1]
        if "last_kept" in self.style:
            x = x[:, -1:]
        if "last_flipped" in self.style:
            x = x.flip(1)[:, 0]
        return self.head(x), *([torch.stack(present)] if "stacked" in self.style else present)

    def export(self):
        example, file = self.inputs([1, 2, 3], self.random_past(5)), io.BytesIO()
        axes = {
            name: {tensor.dim() + self.token_axis: "past"} if name in self.pasts else {1: "tokens"}
            for name, tensor in example.items()
        }
        torch.onnx.export(
            self,
            tuple(example.values()),
            file,
            input_names=list(example),
            dynamic_axes=axes,
            dynamo=False,
        )
        return file.getvalue()

    @torch.no_grad()
    def greedy_logits(self, ids, count):
        past, rows = self.random_past(0), []
        for _ in range(count):
            logits, *past = self(*self.inputs(ids, past).values())
            rows.append(logits.reshape(-1, VOCABULARY)[-1].numpy())
            ids = [int(rows[-1].argmax())]
        return np.stack(rows)


@pytest.mark.parametrize("prefill", [None, 8])
@pytest.mark.parametrize(
    "style",
    [
        "plain",
        "position_ids",
        "sliced_tables",
        "position_ids+sliced_tables",
        "finite_mask",
        "stacked",
        "tokens_first",
        "last_only",
        "last_kept",
        "groups_indexed",
        "groups_broadcast",
        "groups_broadcast+finite_mask",
    ],
)
def test_gives_pytorchs_logits(compiled, style, prefill):
    model = Decoder(*style.split("+"))
    npu = compiled(model.export(), qconfig="fp32", prefill=prefill)
    np.testing.assert_allclose(
        npu.generate(PROMPT, 6).logits, model.greedy_logits(PROMPT, 6), atol=1e-5
    )


def test_the_cache_ends_with_the_table_of_positions(compiled):
    model, prompt = Decoder(), list(range(POSITIONS - 1))
    npu = compiled(model.export(), qconfig="fp32", prefill=8)
    np.testing.assert_allclose(
        npu.generate(prompt, 2).logits, model.greedy_logits(prompt, 2), atol=1e-5
    )
    with pytest.raises(sluice.InputError, match=f"length of {POSITIONS} tokens"):
        npu.generate(prompt, 3)


def test_refuses_to_pad_a_model_that_picks_its_last_token_obscurely(compiled):
    model = Decoder("last_flipped")
    with pytest.raises(sluice.UnsupportedError, match="--prefill 1"):
        compiled(model.export(), qconfig="fp32")
    npu = compiled(model.export(), qconfig="fp32", prefill=1)
    np.testing.assert_allclose(
        npu.generate(PROMPT, 2).logits, model.greedy_logits(PROMPT, 2), atol=1e-5
    )


def test_refuses_groups_of_heads_that_are_not_neighbours(compiled):
    with pytest.raises(sluice.UnsupportedError, match="past and new tokens joined"):
        compiled(Decoder("groups_alternate").export(), qconfig="fp32")
