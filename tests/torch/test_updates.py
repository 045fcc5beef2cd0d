"""Writes into part of an input are made where it lies, in an order that keeps eager's values."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import sluice
from tests.torch.eager import assert_matches_eager, compiled

seen_addresses = []


@torch.library.custom_op("updates::put", mutates_args=("cache",))
def put(cache: torch.Tensor, row: torch.Tensor) -> None:
    seen_addresses.append(cache.data_ptr())
    cache[0] = row


@torch.library.custom_op("updates::trade", mutates_args=("a", "b"))
def trade(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    first = a[0].clone()
    a[0], b[-1] = b[-1], first
    return first


trade.register_fake(lambda a, b: a.new_empty(a.shape[1:]))


def function_of(body):
    namespace = {"torch": torch, "F": F, "put": put, "trade": trade}
    exec(f"def program(cache, k, at):\n    {body}", namespace)
    return namespace["program"]


def cache_and_token(device, dtype=torch.float32):
    cache, k = (torch.randint(-4, 5, (2, 4, length, 8)).to(device, dtype) for length in (512, 1))
    return cache, k, torch.tensor([5], device=device)


def assert_touches_little(function, cache, *others):
    report = sluice.explain(function, cache.clone(), *others)
    assert report.kernels
    assert sum(kernel.bytes for kernel in report.kernels) < cache.nbytes / 16


@pytest.mark.parametrize(
    "body",
    [
        "cache.index_copy_(2, at, k); return F.scaled_dot_product_attention(k, cache, cache)",
        "cache[:, :, at] = k * 2; return k @ cache.mT",
        "cache[:, :, 7] = k[:, :, 0]; return cache",
        "cache[:, :, 3:9:2].copy_(k); cache[:, :, -1:] += k; return cache[:, :, :4]",
        "cache[1, :, at] = k[0]; cache[0, 2, 4:6] = 1; return cache[1] @ k[0].mT",
        "cache[1].view(-1, 8)[at] = k[0, 0]; cache.transpose(0, 2)[3, 1] = k[:, 0, 0]",
        "cache.index_add_(2, at.repeat(3), k.expand(2, 4, 3, 8))",
        "cache.scatter_add_(2, at.expand(k.shape), k); cache.index_fill_(2, at + 1, 3)",
        "cache[0].index_put_((at % 4, at), k[0, 0], accumulate=True)",
        "old = cache[:, :, at] * 2; cache[:, :, at] = k; return old + cache[:, :, 5:6]",
        "cache[:, :, 1:4] = cache[:, :, :3].clone()",
        "put(cache.view(-1, 8), k[0, 0, 0] + 1); return cache[0, 0, 0] * 2",
        "cache[:, :, at] = k; n = k.nonzero().sum(); cache[:, :, 0] = n; return cache[:, :, 5] + n",
    ],
)
def test_a_small_write_stays_small(device, body):
    function, inputs = function_of(body), cache_and_token(device)
    assert_matches_eager(function, *inputs)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_touches_little(function, *inputs)


def test_sums_of_halves_stay_small(device):
    function = function_of("cache[1].index_add_(1, at.repeat(2), k[0].expand(4, 2, 8))")
    inputs = cache_and_token(device, torch.bfloat16)
    assert_matches_eager(function, *inputs)
    assert_touches_little(function, *inputs)


def test_a_position_may_be_a_symbol(device):
    def step(cache, k, at):
        cache[1, :, at : at + 1] = k[0]
        cache[0, :, at] = k[1, :, 0]
        return cache[:, :, : at + 1].sum(2)

    fast = compiled(step, dynamic=True, fullgraph=True)
    cache, k, _ = cache_and_token(device)
    for at in (2, 3, 500):
        assert_matches_eager(step, cache, k, at, run=fast)


def test_an_input_with_gaps_keeps_them(device):
    function = function_of("cache[1, :, at] = k[0]; cache[0, 1] += 1; return cache.sum(2)")
    ours, k, at = cache_and_token(device)
    theirs = ours.clone()
    actual = compiled(function, fullgraph=True)(ours[:, :, 3:40:2], k, at)
    torch.testing.assert_close((ours, actual), (theirs, function(theirs[:, :, 3:40:2], k, at)))


def test_a_custom_op_gets_the_input_itself(device):
    cache, k, at = cache_and_token(device)
    compiled(function_of("put(cache, k[0] + 1); return cache[0] * 2"), fullgraph=True)(cache, k, at)
    assert seen_addresses[-1] == cache.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_op_finds_its_views_in_a_part_of_a_storage(device, dynamic):
    def step(cache, k):
        put(cache[2:], k)
        column = cache[:, 1].add_(1)
        put(column, cache.amax())

    fast, k = compiled(step, fullgraph=True, dynamic=dynamic), torch.randn(4, device=device)
    ours = torch.randn(3, 6, 4, device=device)
    theirs = ours.clone()
    for layer in (1, 2):
        step(theirs[layer], k)
        fast(ours[layer], k)
        torch.testing.assert_close(ours, theirs)
        assert seen_addresses[-1] == ours[layer, :, 1].data_ptr()


def test_a_view_that_tracing_misplaces_is_an_error():
    def step(cache):
        row = cache[1]
        put(row, cache.mul_(2).amax())

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="lost the place of a view"):
        compiled(step, fullgraph=True)(torch.randn(3, 4, 4)[2])


@pytest.mark.parametrize(
    "body",
    [
        "row = cache[1]; n = cache.abs().nonzero().size(0); row.copy_(row.flip(1) + n)",
        "old = cache.mT.mT; n = old.nonzero().size(0); cache.copy_(old.flip(2) + n)",
        "n = at.item(); torch._check(n >= 0); torch._check(n < 9); old = cache.narrow(2, n, 9)"
        "; cache[:, :, 6:15] = old * 2",
    ],
)
def test_a_view_from_an_earlier_region_is_read_before_the_write(device, body):
    assert_matches_eager(function_of(body), *cache_and_token(device))


def test_a_counter_on_the_host_is_read_before_it_moves(device):
    def step(x, count):
        limit = count * 2
        y = x * count
        count += 1
        return y, limit

    assert_matches_eager(step, torch.randn(4, device=device), torch.tensor(3.0))


def test_autograd_sees_an_update_of_what_it_has_saved(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    saved, untouched = (torch.ones(4, device=device) for _ in range(2))
    loss, other_loss = (weight * saved).sum(), (weight * untouched).sum()
    compiled(lambda x, y: x.add_(y).sum(), fullgraph=True)(saved, untouched)
    other_loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_index_leaves_the_input_alone():
    cache, k, at = cache_and_token("cpu")
    before = cache.clone()
    with pytest.raises(sluice.InputError, match="index out of range"):
        compiled(function_of("cache[:, :, at] = k"), fullgraph=True)(cache, k, at + 512)
    assert torch.equal(cache, before)


def test_training_sees_the_cache_as_it_was(device):
    function = function_of("cache[:, :, at] = k.detach(); return (cache.clone() * k).sum()")
    cache, k, at = cache_and_token(device)
    gradients = []
    for run in (function, compiled(function, fullgraph=True)):
        own, token = cache.clone(), k.clone().requires_grad_()
        loss = run(own, token, at)
        gradients.append((own, *torch.autograd.grad(loss, token)))
    torch.testing.assert_close(*gradients)


def test_replays_write_into_whichever_cache_they_get(device):
    function = function_of(
        "for i in range(4): cache[:, :, at + i] = k; k = (k @ cache.mT)[..., 3:11] % 5"
        "\n    return k"
    )
    fast = compiled(function, fullgraph=True)
    ours, k, at = cache_and_token(device)
    caches = [(ours.clone(), ours.clone()) for _ in range(2)]
    for call in range(12):
        ours, theirs = caches[call // 4 % 2]
        actual, expected = fast(ours, k, at + call), function(theirs, k, at + call)
        torch.testing.assert_close((actual, ours), (expected, theirs))


def test_a_static_cache_of_transformers(device):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2)
    model = hf.LlamaForCausalLM(config).to(device).eval()
    ids = torch.randint(50, (1, 6), device=device)
    cache = hf.StaticCache(config, max_cache_len=4096)

    def decode(token):
        return model(token, past_key_values=cache).logits

    with torch.no_grad():
        model(ids[:, :3], past_key_values=cache)
        report = sluice.explain(decode, ids[:, 3:4])
        fast = compiled(decode, fullgraph=True)
        actual = torch.cat([fast(ids[:, i : i + 1]) for i in (4, 5)], 1)
        torch.testing.assert_close(actual, model(ids).logits[:, 4:])
    assert max(kernel.bytes for kernel in report.kernels) < cache.layers[0].keys.nbytes / 8


def test_an_optimizer_step_is_a_pass_over_each_parameter(device):
    shapes = [(96, 64), (64, 80), (5000,)]
    groups = [
        [torch.ones(shape, device=device, requires_grad=True) for shape in shapes] for _ in "ab"
    ]
    optimizers = [torch.optim.AdamW(group, lr=0.1, foreach=True) for group in groups]
    fast = compiled(lambda: optimizers[0].step())
    for _ in range(3):
        for ours, theirs in zip(*groups, strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        fast()
        optimizers[1].step()
    torch.testing.assert_close(*groups)
    report = sluice.explain(lambda: optimizers[0].step())
    # It reads the parameter, its gradient and two moments, and writes three of those.
    moved = sum(kernel.bytes for kernel in report.kernels)
    assert moved < 7.1 * sum(p.nbytes for p in groups[0]) and not report.fallbacks


# Each is Python over tensors a and b, an axis d of a, and two positions i. Exact on whole numbers.
_READS = """
    a.clone() | a * 2 | a + b | a.sum(d) | a.flip(d) | a.index_select(d, i) | a.sort(d).values
    a.select(d, 1) | a.narrow(d, 1, 2) | a[::2] | a.transpose(d, -1) | a.view(-1, 4) | a[None]
    a @ b.mT % 5 | a.select(d, 0).clone() | a.flatten()[:3] + b.nonzero().size(0)
"""
_WRITES = """
    a.select(d, 0).copy_(a.select(d, -1)) | a.narrow(d, 1, 2).add_(1) | a.select(d, 1).fill_(3)
    a[1:].copy_(a[:-1].clone()) | a[-1].copy_(b.clone())
    a.index_copy_(d, i, a.narrow(d, 0, 2) * 2)
    a.index_add_(d, i // 4, a.narrow(d, 0, 2).clone()) | a.index_put_((i,), b.sum() % 3)
    a.index_fill_(d, i, 2) | a.scatter_add_(d, a.long() % 2, a % 3) | a.diagonal().neg_()
    a.copy_(a.index_fill(d, i, 1)) | put(a, b.amax()) | trade(a, b.clone()) | trade(a[:2], a[2:])
"""
STEPS = [x.strip() for line in (_READS + _WRITES).split("\n") if line for x in line.split("|")]


def random_program(generator, inputs, length):
    """Tries random steps in eager, and keeps those that PyTorch accepts."""
    *values, i = (x.cpu().clone() for x in inputs)
    lines = ["def program(v0, v1, i):"]
    while len(lines) <= length:
        step = generator.choice(STEPS)
        m, n = (generator.randrange(generator.choice([2, len(values)])) for _ in "ab")
        d = generator.randrange(max(values[m].ndim, 1))
        names = {"a": values[m], "b": values[n], "d": d, "i": i, "put": put, "trade": trade}
        try:
            value = eval(step, names)
        except (RuntimeError, IndexError):
            continue
        values.append(values[m] if value is None else value)
        result = (
            f"{step}; v{len(values) - 1} = a" if value is None else f"v{len(values) - 1} = {step}"
        )
        lines.append(f"a, b, d = v{m}, v{n}, {d}; {result}")
    results = sorted(generator.sample(range(len(values)), 5))
    return "\n    ".join([*lines, f"return {', '.join(f'v{m}' for m in results)}"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("SLUICE_TEST_SEEDS", 8))))
def test_random_writes_agree_with_eager(device, seed):
    inputs = [torch.randint(-4, 5, shape).float().to(device) for shape in [(4, 4, 4), (4, 4)]]
    inputs.append(torch.tensor([2, 0], device=device))
    source = random_program(random.Random(seed), inputs, 14)
    print(source)
    namespace = {"put": put, "trade": trade}
    exec(source, namespace)
    assert_matches_eager(namespace["program"], *inputs)
