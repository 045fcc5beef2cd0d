"""The servers and the jobs. Each function builds one, and gives what serves a request or a step."""

import os
from collections.abc import Callable

import torch
import torch.nn.functional as F

from bench.sharing.arrivals import PROMPT_TOKENS, REPLY_TOKENS
from bench.sharing.decoder import VOCABULARY, Decoder

Step = Callable[[], object]
Loss = Callable[[], torch.Tensor]
Prepare = Callable[[Loss], Loss]


def synchronise() -> None:
    torch.cuda.current_stream().synchronize()


def as_graph(work: Step) -> Step:
    for _ in range(3):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay(inputs_kept_alive: Step = work) -> None:
        graph.replay()

    return replay


def bert_eager() -> Step:
    from transformers import BertConfig, BertModel

    encoder = BertModel(BertConfig()).half().eval().encoder
    hidden = torch.randn(4, 128, 768, dtype=torch.half)
    return torch.no_grad()(lambda: encoder(hidden))


def bert_graph() -> Step:
    return as_graph(bert_eager())


def new_decoder(dtype: torch.dtype) -> Decoder:
    """Built in that type from the start: many processes do this at once, and memory is short."""
    torch.set_default_dtype(dtype)
    model = Decoder()
    torch.set_default_dtype(torch.float)
    return model


class Generator:
    """The decoder with one graph that reads a prompt into `slot`, and one that steps all slots."""

    def __init__(self, slots: int) -> None:
        model = new_decoder(torch.half).requires_grad_(False)
        cache = model.new_cache(slots)
        prompt = torch.randint(VOCABULARY, (1, PROMPT_TOKENS))
        tokens, positions = torch.zeros(2, slots, dtype=torch.long)
        self.slot = slot = torch.zeros(1, dtype=torch.long)

        def prefill() -> None:
            last = model(prompt, cache, slot)[:, -1]
            tokens.index_copy_(0, slot, model.logits(last).argmax(-1))
            positions.index_fill_(0, slot, PROMPT_TOKENS)

        def decode() -> None:
            tokens.copy_(model.step(tokens, positions, cache))
            positions.add_(1).clamp_(max=PROMPT_TOKENS + REPLY_TOKENS)

        self.prefill, self.decode = as_graph(prefill), as_graph(decode)


def llm() -> Step:
    generator = Generator(slots=1)

    def reply() -> None:
        generator.prefill()
        for _ in range(REPLY_TOKENS):
            synchronise()
            generator.decode()

    return reply


def as_it_is(loss: Loss) -> Loss:
    return loss


def compiled(loss: Loss) -> Loss:
    return torch.compile(loss, backend="sluice")


def training(optimiser: torch.optim.Optimizer, loss_of_batch: Loss) -> Step:
    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of_batch()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def resnet50_train(prepare: Prepare = as_it_is) -> Step:
    from torchvision.models import resnet50

    model = resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (128,))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    return training(optimiser, prepare(lambda: F.cross_entropy(model(images), labels)))


def gpt2_train(prepare: Prepare = as_it_is) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    tokens = torch.randint(VOCABULARY, (8, 1024))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    return training(optimiser, prepare(lambda: model(tokens, labels=tokens).loss))


def resnet50_compiled() -> Step:
    return resnet50_train(compiled)


def gpt2_compiled() -> Step:
    return gpt2_train(compiled)


def gpt2_inductor() -> Step:
    return gpt2_train(torch.compile)


def llama_train() -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_key_value_heads=8, use_cache=False))
    tokens = torch.randint(model.config.vocab_size, (1, 8192))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True, capturable=True)
    return training(optimiser, lambda: model(tokens, labels=tokens).loss)


def llama_graph() -> Step:
    return as_graph(llama_train())


def jax_train() -> Step:
    """MLP blocks, and a softmax over 32,000 classes for 16,384 rows."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    shapes = [(16384, 1024), *[(1024, 4096), (4096, 1024)] * 4, (1024, 32000)]
    rows, *weights = (jax.random.normal(jax.random.key(0), one, "bfloat16") / 32 for one in shapes)

    def loss(weights: list, x: jax.Array) -> jax.Array:
        for up, down in zip(weights[:-1:2], weights[1::2], strict=True):
            x += jax.nn.gelu(x @ up) @ down
        return -jax.nn.log_softmax((x @ weights[-1]).astype("float32"))[:, 0].mean()

    @jax.jit
    def updated(weights: list, x: jax.Array) -> list:
        return jax.tree.map(lambda w, slope: w - 1e-3 * slope, weights, jax.grad(loss)(weights, x))

    def step() -> None:
        weights[:] = jax.block_until_ready(updated(weights, rows))

    return step


def copies() -> Step:
    """256 MB each way, and 4 GB on the card."""
    host = torch.empty(1 << 28, dtype=torch.uint8, device="cpu", pin_memory=True)
    source, target = torch.empty(2, 1 << 32, dtype=torch.uint8)

    def step() -> None:
        source[: len(host)].copy_(host, non_blocking=True)
        target.copy_(source)
        host.copy_(target[: len(host)], non_blocking=True)

    return step


def lora_train() -> Step:
    model = new_decoder(torch.bfloat16)
    model.add_adapters()
    tokens, targets = torch.randint(VOCABULARY, (2, 4, 512))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    return training(
        torch.optim.AdamW(adapters, lr=1e-5, fused=True),
        lambda: F.cross_entropy(model.logits(model(tokens)).flatten(0, 1), targets.flatten()),
    )


def gemm8k() -> Step:
    a, b, out = torch.randn(3, 8192, 8192, dtype=torch.bfloat16)
    return lambda: [torch.mm(a, b, out=out) for _ in range(10)]


def gemm8k_graph() -> Step:
    return as_graph(gemm8k())


BUILDERS = {
    builder.__name__.replace("_", "-"): builder
    for builder in (
        *(bert_graph, bert_eager, llm),
        *(resnet50_train, gpt2_train, lora_train, gemm8k, gemm8k_graph),
        *(resnet50_compiled, gpt2_compiled, gpt2_inductor),
        *(llama_train, llama_graph, jax_train, copies),
    )
}


def build(name: str) -> Step:
    torch.manual_seed(0)
    with torch.device("cuda"):
        step = BUILDERS[name]()
    for _ in range(5):
        step()
    synchronise()
    torch.cuda.empty_cache()
    return step
