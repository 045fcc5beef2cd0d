"""Whole networks beyond classifiers, at fp32 against onnxruntime. Weights are seeded and random."""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bench.npu.networks import reference_generation, reference_outputs, relative_error
from bench.onnx.models import SMALL_ENCODER, Flat, Model, decoder, example_inputs, export_once
from sluice.npu import OfflineCompiler, Simulator

PROMPT, NEW_TOKENS = [3, 41, 7, 7, 19, 0, 25], 14


def ssdlite(small: bool) -> Model:
    """With torchvision's own decoding of boxes, thresholds, TopK and NonMaxSuppression."""
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    network = ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3 if small else 91, detections_per_img=20
    )
    for part in network.modules():  # Else activations fade to nothing, and every score ties.
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    network.head(list(network.backbone.train()(torch.rand(4, 3, 320, 320) * 2 - 1).values()))

    def detect(model: nn.Module, image: torch.Tensor) -> tuple:
        found = model([image])[0]
        return found["boxes"], found["scores"], found["labels"]

    inputs = {"image": torch.rand(3, 320, 320)}
    return Model(Flat(network, detect), inputs, ["boxes", "scores", "labels"])


class YoloHead(nn.Module):
    """Decodes boxes by assigning to slices, and picks the best of all its scales."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(n, 32, 3, s, 1) for n, s in ((3, 8), (32, 2)))
        self.heads = nn.ModuleList(nn.Conv2d(32, 3 * 9, 1) for _ in range(2))

    def forward(self, x: torch.Tensor) -> tuple:
        found = []
        for stride, stage, head in zip((8, 16), self.stages, self.heads, strict=True):
            x = nn.functional.silu(stage(x))
            side = int(x.shape[-1])
            y = head(x).view(1, 3, 9, side, side).permute(0, 1, 3, 4, 2).sigmoid()
            grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="xy"), -1)
            y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * stride
            y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * stride * 4
            found.append(y.reshape(1, -1, 9))
        boxes = torch.cat(found, 1)
        return boxes, boxes[0, boxes[0, :, 4].topk(10).indices]


def yolo(small: bool) -> Model:
    side = 64 if small else 320
    return Model(YoloHead(), {"image": torch.randn(1, 3, side, side)}, ["all", "best"])


class UNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()

        def block(inputs: int, width: int) -> nn.Module:
            convs = [nn.Conv2d(n, width, 3, padding=1) for n in (inputs, width)]
            return nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU())

        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def unet(small: bool) -> Model:
    side, widths = (32, [4, 8, 16]) if small else (512, [32, 64, 128, 256, 512])
    return Model(UNet(widths), {"image": torch.randn(1, 3, side, side)}, ["mask"])


def whisper(small: bool) -> nn.Module:
    """The defaults are Whisper-tiny's sizes."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"d_model": 24, "vocab_size": 100, "max_source_positions": 20}
    sizes |= {f"{part}_layers": 2 for part in ("encoder", "decoder")}
    sizes |= {f"{part}_ffn_dim": 48 for part in ("encoder", "decoder")}
    sizes |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")}
    return WhisperForConditionalGeneration(WhisperConfig(init_std=0.1, **(sizes if small else {})))


def whisper_encoder(small: bool) -> Model:
    network = whisper(small).model.encoder
    features = torch.randn(1, 80, 2 * network.config.max_source_positions)
    return Model(Flat(network, lambda model, x: (model(x)[0],)), {"features": features}, ["states"])


def whisper_decoder(small: bool) -> Model:
    from transformers import DynamicCache, EncoderDecoderCache

    def step(model: nn.Module, ids, mask, positions, *rest: torch.Tensor) -> tuple:
        *past, states = rest
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        hidden = model.model.decoder(
            ids,
            attention_mask=mask,
            position_ids=positions,
            encoder_hidden_states=states,
            past_key_values=EncoderDecoderCache(cache, DynamicCache()),
        )[0]
        return model.proj_out(hidden), *(t for c in cache.layers for t in (c.keys, c.values))

    network = whisper(small)
    model, config = decoder(network, small=True, with_past=True), network.config
    model.module = Flat(network, step)
    states = torch.randn(2, config.max_source_positions, config.d_model)
    model.inputs["encoder_hidden_states"] = states
    model.named_axes["encoder_hidden_states"] = {0: "batch"}
    return model


def gemma2(small: bool) -> Model:
    """Its scores and logits are capped, and every other layer has a sliding window."""
    from transformers import Gemma2Config, Gemma2ForCausalLM

    config = Gemma2Config(
        **SMALL_ENCODER,
        num_key_value_heads=2,
        head_dim=8,
        query_pre_attn_scalar=8,
        vocab_size=100,
        sliding_window=6,
        attn_logit_softcapping=2.0,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    return decoder(Gemma2ForCausalLM(config), small=True, with_past=True)


NETWORKS: dict[str, Callable[[bool], Model]] = {
    make.__name__: make for make in (ssdlite, yolo, unet, whisper_encoder, whisper_decoder, gemma2)
}


def export(name: str, folder: Path, small: bool = False) -> Path:
    @torch.no_grad()
    def build() -> Model:
        torch.manual_seed(0)
        model = NETWORKS[name](small)
        model.module.eval()
        return model

    with warnings.catch_warnings(action="ignore"):
        return export_once(folder / f"{name}{'-small' * small}", build, "torchscript")


def error_of(path: Path) -> tuple[float, dict]:
    """The largest relative error of any output, and the simulator's figures."""
    inputs = example_inputs(path)
    decodes = "input_ids" in inputs
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"context": 24, "prefill": 4} if decodes else {}
        OfflineCompiler.compile(path, "edge", "fp32", **sizes).save(scratch)
        npu = Simulator(scratch)
    if decodes:
        others = {key: x[:1] for key, x in inputs.items() if key.startswith("encoder")}
        expected = {"": reference_generation(path, PROMPT, NEW_TOKENS, others=others)[1]}
        outputs = {"": npu.generate(PROMPT, NEW_TOKENS, inputs=others).logits}
    else:
        expected, outputs = reference_outputs(path, inputs), npu.run(inputs)
    errors = [
        relative_error(outputs[key], y) if outputs[key].shape == y.shape else np.inf
        for key, y in expected.items()
    ]
    return max(errors), npu.figures()


def compare(folder: Path, names: list[str]) -> bool:
    met = True
    for name in names or NETWORKS:
        path, start = export(name, folder), time.perf_counter()
        error, figures = error_of(path)
        print(
            f"{name:<16} fp32 error {error:.1e}; {figures['host']['calls']} host calls;"
            f" {figures['cycles_total'] / figures['roofline_cycles']:.2f} x roofline;"
            f" {time.perf_counter() - start:.0f} s",
            flush=True,
        )
        met &= error <= 1e-3
    return met
