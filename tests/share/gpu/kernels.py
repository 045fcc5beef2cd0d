"""Programs whose own kernels, and whose attention, are long enough to cut."""

import itertools
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.share.gpu.programs import digest, say

ROUNDS = 8  # A kernel is timed, then copied in the background, and only then cut.
UNARY = """abs acos asin atan ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor frac lgamma
log log1p log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
asinh atanh log10 logit sinc nan_to_num""".split()
BINARY = (
    "add mul div maximum minimum atan2 fmod remainder hypot copysign logaddexp xlogy pow lt".split()
)
ACTIVATIONS = (
    "gelu silu mish softplus hardswish elu leaky_relu logsigmoid hardsigmoid softshrink".split()
)


def fingerprint(result):
    """A sum over all the bits, and a sample that shows their places."""
    tensors = [result] if isinstance(result, torch.Tensor) else result
    flat = [tensor.contiguous().flatten() for tensor in tensors]
    return [(one.view(torch.uint8).sum().item(), digest(one[::509].contiguous())) for one in flat]


def pytorch_cases(dtype):
    x, y = torch.rand(2, 1 << 13, 1 << 13, device="cuda", dtype=dtype)
    images, rows = x.view(64, 64, 128, 128), torch.randperm(len(x), device="cuda")
    heads = x[:2048].view(4, 16, 4096, 64)

    def flash():
        with sdpa_kernel(
            SDPBackend.EFFICIENT_ATTENTION if x.itemsize == 4 else SDPBackend.FLASH_ATTENTION
        ):
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    return {
        **{name: lambda name=name: getattr(torch, name)(x) for name in UNARY},
        **{name: lambda name=name: getattr(torch, name)(x, y) for name in BINARY},
        **{name: lambda name=name: getattr(F, name)(x) for name in ACTIVATIONS},
        "softmax": lambda: x.softmax(-1),
        "softmax down": lambda: images.softmax(1),
        "log_softmax": lambda: x.log_softmax(-1),
        "layer_norm": lambda: F.layer_norm(x, x.shape[1:]),
        "rms_norm": lambda: F.rms_norm(x, x.shape[1:]),
        "group_norm": lambda: F.group_norm(images, 32),
        "cumsum": lambda: x.cumsum(-1),
        "scan": lambda: (x > 0.5).flatten().cumsum(0),
        "sum": lambda: x.view(-1, 256).sum(-1),
        "argmax": lambda: x.view(-1, 256).argmax(-1),
        "sort": lambda: x[:2048].view(-1, 1024).sort(stable=True),
        "transpose": lambda: x.T.contiguous(),
        "gather": lambda: x[rows],
        "cat": lambda: torch.cat([x, y], 1),
        "flip": lambda: x.flip(0),
        "triu": lambda: x.triu(),
        "pool": lambda: F.max_pool2d(images, 3, 2),
        "average": lambda: F.avg_pool2d(images, 3, 2),
        "pad": lambda: F.pad(images, (2, 2, 2, 2), "reflect"),
        "copy": lambda: x.clone(),
        "flash": flash,
    }


def both_ways(cases):
    """The fingerprint of each case in a stream, and in a graph."""
    for _ in range(ROUNDS):
        for call in cases.values():
            call()
        torch.cuda.synchronize()
    results = {}
    for name, call in cases.items():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = call()
        graph.replay()
        results[name] = [fingerprint(call()), fingerprint(captured)]
    return results


def pytorch(dtype):
    torch.manual_seed(0)
    return both_ways(pytorch_cases(getattr(torch, dtype)))


def repeated(call):
    """The different fingerprints that it gives, before and after it is cut."""
    seen = set()
    for _ in range(2 * ROUNDS):
        seen.add(repr(fingerprint(torch.from_dlpack(call()))))
        time.sleep(0.03)
    return sorted(seen)


def inductor():
    torch.manual_seed(0)
    x = torch.rand(1 << 15, 4096, device="cuda")
    # Tuning by timings would have two runs sum in different orders.
    options = {"deterministic": True, "dynamic_scale_rblock": False}
    compiled = torch.compile(
        lambda x: F.gelu(x * 2).softmax(-1).T.contiguous() + 1, options=options
    )
    return repeated(lambda: compiled(x))


def jax():
    import jax

    x = jax.random.uniform(jax.random.key(0), (1 << 14, 4096))
    compiled = jax.jit(lambda x: jax.nn.softmax(jax.numpy.sin(x) * 3).T + 1)
    return repeated(lambda: compiled(x).block_until_ready())


def jax_training():
    """XLA makes the step a graph with children, and updates it as the weights move."""
    import jax

    shapes = [(8192, 1024), (1024, 4096), (4096, 1024), (1024, 16000)]
    x, *weights = (jax.random.normal(jax.random.key(0), one, "bfloat16") / 32 for one in shapes)

    def loss(weights, x):
        up, down, out = weights
        logits = (x + jax.nn.gelu(x @ up) @ down) @ out
        return -jax.nn.log_softmax(logits.astype("float32"))[:, 0].mean()

    @jax.jit
    def updated(weights, x):
        return jax.tree.map(lambda w, slope: w - slope, weights, jax.grad(loss)(weights, x))

    kept = []  # So that no address repeats.
    for _ in range(ROUNDS):
        kept.append(weights := jax.block_until_ready(updated(weights, x)))
    return fingerprint([torch.from_dlpack(weight) for weight in weights])


def cupy():
    import cupy

    source = """extern "C" __global__ void places(unsigned* out) {
      size_t block = blockIdx.x + gridDim.x * (blockIdx.y + size_t{gridDim.y} * blockIdx.z);
      out[block * blockDim.x + threadIdx.x] += blockIdx.x * 7 + blockIdx.y * gridDim.z + blockIdx.z;
    }"""
    places = cupy.RawKernel(source, "places")

    def call():
        out = cupy.zeros(300 * 50 * 37 * 128, cupy.uint32)
        places((300, 50, 37), (128,), (out,))
        return cupy.sin(out.astype(cupy.float32))

    return repeated(call)


def attention():
    """cuDNN's, with its gradients. That of the queries is summed in no fixed order."""
    torch.manual_seed(0)
    results = {}
    shapes = [(1, 32, 8, 8192, 64, True), (6, 16, 16, 2048, 128, False)]
    for (batch, heads, groups, tokens, width, is_causal), is_packed in itertools.product(
        shapes, (True, False)
    ):

        def tensor(count, sizes=(batch, tokens, width), is_packed=is_packed):
            made = (
                torch.randn(*sizes[:2], count, sizes[2], device="cuda").bfloat16().transpose(1, 2)
            )
            return (made.contiguous() if is_packed else made).requires_grad_()

        inputs, gradient = [tensor(count) for count in (heads, groups, groups)], tensor(heads)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(*inputs, is_causal=is_causal, enable_gqa=True)
        of_queries, *of_others = torch.autograd.grad(out, inputs, gradient)
        by_head = of_queries.float().norm(dim=(2, 3)).flatten().tolist()
        results[f"{batch} x {heads} packed={is_packed}"] = [
            fingerprint([out.detach(), *of_others]),
            by_head,
        ]
    return results


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
