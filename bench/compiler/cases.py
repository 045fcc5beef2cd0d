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
    gradient: Any = None  # Of what `function` gives, if that is no loss.
    optimizer: Any = None  # Its step is compiled too.
    read_bytes: int = 0  # For decoding: the weights and the filled part of the cache.


# Width, MLP width, layers, heads, key heads, head size, vocabulary; whether embeddings are tied.
_LLAMAS = {
    "small": (64, 128, 2, 4, 2, 16, 256, True),
    "0.6b": (1024, 3072, 28, 16, 8, 128, 151936, True),
    "1b": (2048, 8192, 16, 32, 8, 64, 128256, True),
    "8b": (4096, 14336, 32, 32, 8, 128, 128256, False),
    "4-layer": (2048, 5632, 4, 32, 8, 64, 32000, False),
}
_LLAMA_FIELDS = """hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim vocab_size tie_word_embeddings"""
_CACHE_LENGTH = 1024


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


def _llama(size: str, dtype: Any) -> Any:
    import transformers as hf

    config = hf.LlamaConfig(**dict(zip(_LLAMA_FIELDS.split(), _LLAMAS[size], strict=True)))
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _token(size: str, device: str, dtype: Any = None) -> Work:
    """The token after a prompt that half fills a static cache."""
    import transformers as hf

    with torch.device(device):
        model = _llama(size, dtype or (torch.bfloat16 if device == "cuda" else torch.float32))
        ids = torch.randint(model.config.vocab_size, (1, _CACHE_LENGTH // 2))
    cache = hf.StaticCache(model.config, max_cache_len=_CACHE_LENGTH)
    with torch.no_grad():
        model.eval()(ids, past_key_values=cache, logits_to_keep=1)

    def decode(token: torch.Tensor) -> torch.Tensor:
        logits = model(token, past_key_values=cache).logits
        for layer in cache.layers:  # So that each call decodes the same position.
            layer.cumulative_length.sub_(1)
        return logits

    table = model.get_input_embeddings().weight
    weights = sum(p.nbytes for p in model.parameters() if p is not table)
    weights += table.nbytes * model.config.tie_word_embeddings
    filled = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) // 2
    return Work(decode, (ids[:, -1:].clone(),), read_bytes=weights + filled)


def _llama_training(size: str, tokens: int, device: str, _dtype: Any = None) -> Work:
    with torch.device(device):
        model = _llama(size, torch.float32).train()
        ids = torch.randint(model.config.vocab_size, (4, tokens))
    return Work(
        lambda ids: model(ids, labels=ids, use_cache=False).loss,
        (ids,),
        trained=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True),
    )


def _flex(mask: str, length: int, trains: bool, device: str, dtype: Any = None) -> Work:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    document = (torch.arange(length, device=device) / length * 8) ** 1.5 // 2
    keeps = {
        "causal": lambda b, h, i, j: i >= j,
        "window": lambda b, h, i, j: (i >= j) & (i - j < length // 8),
        "prefix": lambda b, h, i, j: (i >= j) | (j < length // 4),
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
    }[mask]
    blocks = create_block_mask(keeps, None, None, length, length, device=device)
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    *qkv, gradient = (torch.randn(4, 16, length, 64, dtype=dtype, device=device) for _ in range(4))
    work = Work(lambda q, k, v: flex_attention(q, k, v, block_mask=blocks), tuple(qkv))
    if trains:
        work.trained, work.gradient = torch.nn.ParameterList(qkv), gradient
        work.inputs = tuple(work.trained)
    return work


_MASKS = ("causal", "window", "prefix", "documents")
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
    "decoding": {f"llama-{size}-token": partial(_token, size) for size in ("0.6b", "1b", "8b")},
    "flex": {f"flex-{mask}": partial(_flex, mask, 4096, False) for mask in _MASKS},
    "flex-training": {f"flex-{mask}-train": partial(_flex, mask, 4096, True) for mask in _MASKS},
    "training": {
        **{f"{name}-train": partial(_training, name) for name in ("resnet50", "gpt2")},
        "llama-train": partial(_llama_training, "4-layer", 2048),
    },
    # Small enough to try the harness on a CPU. It runs only if it is named.
    "smoke": {
        "llama-small-token": partial(_token, "small"),
        "flex-small": partial(_flex, "documents", 128, False),
        "llama-small-train": partial(_llama_training, "small", 16),
    },
}
CASES = {name: make for group in GROUPS.values() for name, make in group.items()}
