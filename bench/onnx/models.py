"""Real architectures with seeded random weights, exported to ONNX by either of PyTorch's exporters.

python -m bench.onnx.models FOLDER [NAME...] [--small] [--exporter dynamo|torchscript]
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

EXPORTERS = ("dynamo", "torchscript")


@dataclass
class Model:
    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    outputs: list[str]
    named_axes: dict[str, dict[int, str]] = field(default_factory=dict)


class Flat(torch.nn.Module):
    """Gives a transformers model the flat tensor arguments and results that ONNX needs."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., tuple]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> tuple:
        return self.call(self.model, *inputs)


def classifier(module: torch.nn.Module, small: bool) -> Model:
    side = 32 if small else 224
    return Model(module, {"input": torch.randn(1, 3, side, side)}, ["logits"])


def resnet18(small: bool) -> Model:
    from torchvision.models.resnet import BasicBlock, ResNet

    return classifier(ResNet(BasicBlock, [1 if small else 2] * 4, 10 if small else 1000), small)


def resnet50(small: bool) -> Model:
    from torchvision.models.resnet import Bottleneck, ResNet

    if small:
        return classifier(ResNet(Bottleneck, [2, 1, 1, 1], 10, width_per_group=4), small)
    return classifier(ResNet(Bottleneck, [3, 4, 6, 3]), small)


def mobilenet_v2(small: bool) -> Model:
    from torchvision.models import MobileNetV2

    stages = [[1, 8, 1, 1], [6, 16, 2, 2], [6, 24, 2, 2]] if small else None
    return classifier(MobileNetV2(10 if small else 1000, inverted_residual_setting=stages), small)


SMALL_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}


def vit(small: bool) -> Model:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {**SMALL_ENCODER, "image_size": 32, "patch_size": 8} if small else {}
    model = ViTForImageClassification(ViTConfig(num_labels=10 if small else 1000, **sizes))
    return classifier(Flat(model, lambda model, image: (model(image).logits,)), small)


def bert(small: bool) -> Model:
    from transformers import BertConfig, BertModel

    config = BertConfig(**SMALL_ENCODER, vocab_size=100) if small else BertConfig()
    shape = (2, 12) if small else (1, 128)
    mask = torch.ones(shape, dtype=torch.int64)
    mask[-1, -3:] = 0
    inputs = {"input_ids": torch.randint(config.vocab_size, shape), "attention_mask": mask}
    module = Flat(BertModel(config), lambda model, ids, mask: model(ids, mask).to_tuple())
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    return Model(module, inputs, ["last_hidden_state", "pooler_output"], axes)


def call_without_past(model, ids, mask):
    return (model(ids, attention_mask=mask, use_cache=False).logits,)


def call_with_past(model, ids, mask, positions, *past):
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(key, value, layer)
    result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
    return result.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def decoder(model: torch.nn.Module, small: bool, with_past: bool) -> Model:
    """Inputs and outputs are named as in the files that Hugging Face's Optimum writes."""
    config = model.config
    batch, tokens = (2, 5) if small else (1, 128)
    if not with_past:
        ids = torch.randint(config.vocab_size, (batch, tokens))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
        return Model(Flat(model, call_without_past), inputs, ["logits"], axes)

    past, tokens = tokens, 3
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (batch, tokens)),
        "attention_mask": torch.ones(batch, past + tokens, dtype=torch.int64),
        "position_ids": torch.arange(past, past + tokens).repeat(batch, 1),
    }
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    axes["attention_mask"][1] = "total"
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = (batch, heads, past, config.hidden_size // config.num_attention_heads)
    caches = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    for cache in caches:
        inputs[f"past_key_values.{cache}"] = torch.randn(shape)
        axes[f"past_key_values.{cache}"] = {0: "batch", 2: "past"}
    outputs = ["logits", *(f"present.{cache}" for cache in caches)]
    return Model(Flat(model, call_with_past), inputs, outputs, axes)


def gpt2(small: bool, with_past: bool = False) -> Model:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "vocab_size": 100}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **(sizes if small else {}))
    return decoder(GPT2LMHeadModel(config), small, with_past)


def llama(small: bool, with_past: bool = False) -> Model:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 512,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "intermediate_size": 1408,
    }
    config = LlamaConfig(
        **(SMALL_ENCODER if small else sizes),
        num_key_value_heads=2,
        vocab_size=100 if small else 32000,
    )
    return decoder(LlamaForCausalLM(config), small, with_past)


MODELS: dict[str, Callable[[bool], Model]] = {
    "resnet18": resnet18,
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
    "vit": vit,
    "bert": bert,
    "gpt2": gpt2,
    "gpt2_past": functools.partial(gpt2, with_past=True),
    "llama": llama,
    "llama_past": functools.partial(llama, with_past=True),
}


@torch.no_grad()
def build(name: str, small: bool = False) -> Model:
    torch.manual_seed(0)
    model = MODELS[name](small)
    # Fresh biases and norms are all zero or one, which exporters merge and which hides mistakes.
    for parameter in model.module.parameters():
        if parameter.dim() == 1:
            parameter += 0.05 * torch.randn_like(parameter)
    norms = [part for part in model.module.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    if norms:  # Statistics from one batch keep the activations at a trained network's scale.
        for norm in norms:
            norm.momentum = 1.0
        model.module.train()(torch.randn(4, *model.inputs["input"].shape[1:]))
    model.module.eval()
    return model


def write(model: Model, path: Path, exporter: str) -> None:
    options: dict = {"dynamo": exporter == "dynamo"}
    if exporter == "torchscript":
        options |= {"opset_version": 14, "dynamic_axes": model.named_axes}
    elif model.named_axes:
        # Tracing at batch 1 would fix the batch at 1.
        model.inputs = {name: torch.cat([x, x]) for name, x in model.inputs.items()}
        options["dynamic_shapes"] = (tuple(model.named_axes[name] for name in model.inputs),)
    torch.onnx.export(
        model.module,
        tuple(model.inputs.values()),
        path,
        input_names=list(model.inputs),
        output_names=model.outputs,
        verbose=False,
        **options,
    )


def export_once(home: Path, make: Callable[[], Model], exporter: str = "dynamo") -> Path:
    """Gives HOME/model.onnx, exporting it unless it is there. Example inputs lie in inputs.npz."""
    if not home.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=home.parent, prefix=".draft-"))
        model = make()
        np.savez(draft / "inputs.npz", **{key: x.numpy() for key, x in model.inputs.items()})
        write(model, draft / "model.onnx", exporter)
        draft.rename(home)
    return home / "model.onnx"


def export(name: str, folder: Path, exporter: str = "dynamo", small: bool = False) -> Path:
    home = folder / f"{name}{'-small' if small else ''}-{exporter}"
    return export_once(home, lambda: build(name, small), exporter)


def example_inputs(model_path: Path) -> dict[str, np.ndarray]:
    return dict(np.load(model_path.with_name("inputs.npz")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--exporter", choices=EXPORTERS)
    args = parser.parse_args()
    for exporter in [args.exporter] if args.exporter else EXPORTERS:
        for name in args.names:
            print(export(name, args.folder, exporter, args.small), flush=True)


if __name__ == "__main__":
    main()
