"""PyTorch programs whose matmuls and attention are all generated, beside eager.

Without a GPU, each graph's CUDA runs on the emulator, as it is generated for an H100.
"""

import copy
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import flex_attention as flex

from sluice import _native
from sluice.backend.layouts import span
from tests.torch.eager import assert_as_accurate, compiled, in_float64

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

EMULATE = Path(__file__).parents[2] / "build/bin/emulate"


def memory_of(tensor):
    extent = tensor.numel() and span(tensor.shape, tensor.stride())
    return tensor.data.as_strided([extent], [1]).view(torch.uint8).numpy()


def emulated(region, kernels):
    def run(tensors, symbols):
        results = [
            torch.empty_strided(
                *(_native.graph.evaluate(sizes, symbols) for sizes in layout), dtype=dtype
            )
            for dtype, *layout, overwrites in region.outputs
            if overwrites is None
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "graph").write_text(str(region.graph))
            files = {Path(folder, str(i)): memory_of(x) for i, x in enumerate(tensors + results)}
            for path, memory in files.items():
                path.write_bytes(memory)
            command = [EMULATE, folder, *map(str, symbols)]
            kernels[:] = subprocess.check_output(command, text=True, timeout=300).split()
            for path, memory in files.items():
                memory.data[:] = path.read_bytes()
        return results

    return run


class Target:
    def __init__(self, device):
        self.device = device
        self.kernels = []  # Of the last graph that was emulated.

    def compile(self, program, **settings):
        return compiled(program, options={"matmuls": "generated"}, **settings)

    def launches(self, function, *inputs):
        function(*inputs)
        if self.device == "cpu":
            return self.kernels
        with torch.profiler.profile() as profiler:
            function(*inputs)
            torch.cuda.synchronize()
        return [x.name for x in profiler.events() if x.name.startswith("sluice_")]

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    target = Target(request.param)
    if target.device == "cpu":
        if not EMULATE.exists():
            pytest.skip("needs the emulator, which `make build` makes")
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
        monkeypatch.setattr(
            "sluice.backend.program._compiled", lambda x, options: emulated(x, target.kernels)
        )
    return target


def decoder(kind, device, layers=1):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 203, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes, **heads)
    config.initializer_range = 0.1
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to(device).eval()


def decoding(model, prompt):
    """A function that gives the logits after one more token, and the cache that it fills."""
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    model(prompt, past_key_values=cache)
    return lambda token: model(token, past_key_values=cache).logits, cache


@pytest.mark.parametrize(("kind", "batch"), [("llama", 1), ("qwen3", 3)])
@torch.no_grad()
def test_decoding_with_a_static_cache(target, kind, batch):
    model = decoder(kind, target.device)
    prompt, token = torch.randint(203, (batch, 71), device=target.device).split(70, 1)
    outcomes = []
    for each, prepare in [
        (model, target.compile),
        (model, None),
        (copy.deepcopy(model).double(), None),
    ]:
        step, cache = decoding(each, prompt)
        logits = (prepare(step, fullgraph=True) if prepare else step)(token)
        outcomes.append([logits, cache.layers[0].keys, cache.layers[0].values])
    assert_as_accurate(*outcomes)


@torch.no_grad()
def test_a_layer_of_a_decoder_takes_seven_kernels(target):
    tokens = torch.randint(203, (1, 71), device=target.device)
    counts = []
    for layers in (1, 2):
        step, _ = decoding(decoder("llama", target.device, layers), tokens[:, :-1])
        torch._dynamo.reset()
        counts.append(len(target.launches(target.compile(step, fullgraph=True), tokens[:, -1:])))
    assert counts[1] - counts[0] == 7


def unpacked(nibbles, scales):
    steps = torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1).to(scales.dtype) - 8
    return (steps.unflatten(1, (-1, 32)) * scales).flatten(1)


@pytest.mark.parametrize("rows", [1, 40])
def test_quantized_layers_are_one_kernel_each(target, rows):
    def layers(x, nibbles, group_scales, codes, scales):
        hidden = F.silu(F.linear(x, unpacked(nibbles, group_scales)))
        return F.linear(hidden, codes.to(x.dtype)) * scales

    inputs = (
        target.normal(rows, 256),
        torch.randint(256, (128, 128), dtype=torch.uint8, device=target.device),
        target.normal(128, 8, 1) / 64,
        torch.randint(-128, 128, (72, 128), dtype=torch.int8, device=target.device),
        target.normal(72) / 512,
    )
    fast = target.compile(layers, fullgraph=True)
    assert_as_accurate(fast(*inputs), layers(*inputs), layers(*in_float64(inputs)))
    assert [name.split("_")[1] for name in target.launches(fast, *inputs)] == ["matmul"] * 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_and_its_gradient(target):
    documents = torch.arange(200, device=target.device) // 70
    mask = flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
        *(None, None, 200, 200, target.device),
    )

    def attend(q, k, v):
        return flex.flex_attention(
            q, k, v, lambda s, b, h, i, j: s + (j - i) / (8 + h), mask, enable_gqa=True
        )

    def with_gradients(function, *tensors):
        leaves = [x.clone().requires_grad_() for x in tensors[:3]]
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, tensors[3])]

    tensors = [target.normal(1, heads, 200, 32) for heads in (2, 1, 1, 2)]
    assert_as_accurate(
        with_gradients(target.compile(attend, fullgraph=True), *tensors),
        with_gradients(attend, *tensors),
        with_gradients(attend, *in_float64(tensors)),
    )
