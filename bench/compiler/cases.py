"""What is measured. Weights and inputs are random."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F


@dataclass
class Work:
    function: Callable[..., Any]  # What is compiled.
    inputs: tuple[Any, ...]
    moved_bytes: int = 0  # For a memory-bound kernel: the least that it must read and write.
    trained: Any = None  # For a training step: the model, whose loss `function` gives.


def _kernel(name: str, row: int, device: str, dtype: Any = None) -> Work:
    count, usual = (2**29, torch.bfloat16) if device == "cuda" else (2**24, torch.float32)
    dtype = dtype or usual
    x = torch.randn(count // row, row, dtype=dtype, device=device)
    weight, bias = torch.randn(2, row, dtype=dtype, device=device)
    return {
        "softmax": Work(lambda x: x.softmax(-1), (x,), 2 * x.nbytes),
        "layernorm": Work(
            lambda x, w, b: F.layer_norm(x, (row,), w, b), (x, weight, bias), 2 * x.nbytes
        ),
        "gelu": Work(lambda x: F.gelu(x * 2 + 1), (x,), 2 * x.nbytes),
        "colsum": Work(lambda x: x.sum(0), (x,), x.nbytes),
    }[name]


def _tiny(device: str, dtype: Any = None) -> Work:
    return Work(
        lambda x: torch.sigmoid(x * 2 + 1), (torch.randn(1024, dtype=dtype, device=device),)
    )


def _model(name: str) -> Any:
    if name in ("resnet50", "vit"):
        import torchvision

        model = torchvision.models.get_model({"vit": "vit_b_16"}.get(name, name))
        if name == "vit":
            model.heads.head.reset_parameters()  # It starts as zeros.
        return model
    import transformers as hf

    if name == "bert":
        return hf.BertModel(hf.BertConfig())
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, use_cache=False))


def _inference(name: str, batch: int, device: str, dtype: Any = None) -> Work:
    dtype = dtype or (torch.float16 if device == "cuda" else torch.float32)
    with torch.device(device):
        model = _model(name).to(dtype).eval()
        if name in ("resnet50", "vit"):
            return Work(lambda x: model(x), (torch.randn(batch, 3, 224, 224, dtype=dtype),))
        return Work(lambda ids: model(ids)[0], (torch.randint(30000, (batch, 128)),))


def _training(name: str, device: str, _dtype: Any = None) -> Work:
    with torch.device(device):
        model = _model(name).train()
        if name == "gpt2":
            ids = torch.randint(30000, (8, 1024))
            return Work(lambda ids: model(ids, labels=ids).loss, (ids,), trained=model)
        model.to(memory_format=torch.channels_last)
        images = torch.randn(128, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        inputs = (images, torch.randint(1000, (128,)))
        return Work(lambda x, labels: F.cross_entropy(model(x), labels), inputs, trained=model)


_KERNELS = ("softmax", "layernorm", "gelu", "colsum")
_MODELS = ("resnet50", "bert", "gpt2", "llama", "vit")

# By group, then by name. Each takes the device, and may take a dtype in place of its usual one.
GROUPS: dict[str, dict[str, Callable[..., Work]]] = {
    "kernels": {
        f"{name}-{row}": partial(_kernel, name, row)
        for name in _KERNELS
        for row in (1024, 8192, 131072)
    },
    "call": {"tiny": _tiny},
    "batch-1": {f"{name}-1": partial(_inference, name, 1) for name in _MODELS},
    "batch-64": {f"{name}-64": partial(_inference, name, 64) for name in _MODELS},
    "training": {f"{name}-train": partial(_training, name) for name in ("resnet50", "gpt2")},
}
CASES = {name: make for group in GROUPS.values() for name, make in group.items()}
