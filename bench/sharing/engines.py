"""Real LLM servers: how each is started, and a model of random weights for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODEL_NAME = "bench"
CONTEXT_TOKENS = 1024


@dataclass(frozen=True)
class Shape:
    """By default, Llama 3.2 1B's."""

    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256


def write_folder(folder: Path, shape: Shape) -> None:
    """A configuration and a tokenizer. vLLM makes up the weights."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"t{index}": index for index in range(shape.vocabulary)}, "t0")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), bos_token="t1", eos_token="t2"
    )
    tokenizer.save_pretrained(folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(file: Path, shape: Shape) -> None:
    import gguf

    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    special = ["<unk>", "<s>", "</s>", "<0x0A>"]
    writer.add_token_list(special + [f"▁t{i}" for i in range(len(special), shape.vocabulary)])

    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_width, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (shape.hidden, width)),
        "ffn_down": (width, shape.hidden),
    }
    tensors = {
        **dict.fromkeys(["token_embd", "output"], (shape.vocabulary, width)),
        "output_norm": (width,),
        **{f"blk.{i}.{name}": block[name] for i in range(shape.layers) for name in block},
    }
    # Matrices are windows of one draw, since drawing a billion numbers takes long.
    draw = np.random.default_rng(0)
    noise = draw.standard_normal(max(map(np.prod, tensors.values())) + (1 << 20), np.float32)
    noise = (noise / 50).astype(np.float16)
    for name, sizes in tensors.items():
        window = noise[draw.integers(1 << 20) :][: np.prod(sizes)].reshape(sizes)
        writer.add_tensor(f"{name}.weight", window if sizes[1:] else np.ones(sizes, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def vllm_arguments(model: Path) -> list[str]:
    has_no_weights = model.is_dir() and not [*model.glob("*.safetensors"), *model.glob("*.bin")]
    return [
        *("serve", str(model), "--served-model-name", MODEL_NAME),
        *(("--load-format", "dummy") if has_no_weights else ()),
        *("--max-model-len", str(CONTEXT_TOKENS), "--max-num-seqs", "16"),
        *("--no-enable-prefix-caching", "--shutdown-timeout", "30"),
    ]


def llama_cpp_arguments(model: Path) -> list[str]:
    return [
        *("--model", str(model), "--alias", MODEL_NAME, "--n-gpu-layers", "999"),
        *("--threads", "4"),  # Idle ones spin, and would take the cores of the job.
        *("--parallel", "4", "--ctx-size", str(4 * CONTEXT_TOKENS)),
        *("--no-cache-prompt", "--cache-ram", "0", "--offline", "--no-webui"),
    ]


@dataclass(frozen=True)
class Engine:
    program: str
    arguments: Callable[[Path], list[str]]
    write_model: Callable[[Path, Shape], None]
    # Each mode has a server of its own, and they start together.
    flags_to_leave_room: tuple[str, ...] = ()

    def random_model(self, folder: Path) -> Path:
        model, partial = folder / f"{self.program}-model", folder / f"{self.program}-partial"
        if not model.exists():
            self.write_model(partial, Shape())
            partial.rename(model)
        return model


ENGINES = {
    "vllm": Engine(
        "vllm",
        vllm_arguments,
        write_folder,
        ("--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", str(2 << 30)),
    ),
    "llama-cpp": Engine("llama-server", llama_cpp_arguments, write_gguf),
}
# No usage reports, no downloads, and no socket beyond loopback.
ENVIRONMENT = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
    **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
}
