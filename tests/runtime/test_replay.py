"""CUDA graph replay, which no caller may be able to tell from plain launches."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


def replays():
    from sluice.executable import Executable

    return sum(item.replays for item in gc.get_objects() if type(item) is Executable)


@pytest.fixture
def model():
    torch._dynamo.reset()
    torch.manual_seed(0)
    layers = [m for _ in range(4) for m in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    return torch.nn.Sequential(*layers).cuda().requires_grad_(False)


def sample(rows=8):
    return torch.randn(rows, 64, device="cuda")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_outputs_are_fresh_while_inputs_move_and_weights_change(model):
    compiled = torch.compile(model, backend="sluice")
    before, kept = replays(), []
    for step in range(12):
        if step == 5:
            model[0].weight.mul_(2)
        if step == 8:
            model[2].weight.data = torch.randn(64, 64, device="cuda")
        x = sample()
        kept.append((compiled(compiled(x)), model(model(x)), x))
    for actual, expected, _ in kept:
        assert_same(actual, expected)
    assert replays() - before >= 20


def test_threads_with_streams_of_their_own(model):
    compiled = torch.compile(model, backend="sluice")
    compiled(sample())
    before = replays()

    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [sample() for _ in range(50)]
            for x, y in [(x, compiled(x)) for x in inputs]:
                assert_same(y, model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert replays() > before


def test_a_caller_may_capture_it(model):
    compiled, x = torch.compile(model, backend="sluice"), sample()
    for _ in range(3):
        compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.copy_(sample())
    graph.replay()
    assert_same(y, model(x))


def test_updated_inputs_are_updated_once_a_call(model):
    def step(count, x):
        count.add_(1)
        return model(x)

    compiled, counts = torch.compile(step, backend="sluice"), torch.zeros(2, 4, device="cuda")
    first, second = counts[0].clone(), counts[1].clone()
    for count in [first] * 5 + [second, first] * 2:
        compiled(count, sample())
    assert (first[0], second[0]) == (7, 2)


def test_memory_is_bounded_over_many_shapes(model):
    compiled = torch.compile(model, backend="sluice", dynamic=True)

    def reserved_after(sizes):
        for rows in sizes:
            for _ in range(3):
                x = sample(rows)
                assert_same(compiled(x), model(x))
        return torch.cuda.memory_reserved()

    settled = reserved_after(range(2100, 2080, -1))
    assert reserved_after(range(2080, 1930, -1)) <= settled + (24 << 20)


@pytest.mark.parametrize("keeps_outputs", [False, True])
def test_large_outputs_and_inputs(model, keeps_outputs):
    compiled = torch.compile(model, backend="sluice")
    before, kept = replays(), []
    for _ in range(16):
        x = sample(1 << 14)
        kept = [*(kept if keeps_outputs else []), (compiled(x), x)]
        assert_same(kept[0][0], model(kept[0][1]))
        assert_same(kept[-1][0], model(x))
    assert replays() - before >= 8


def test_training_gives_what_plain_launches_give():
    def block(inputs):
        convolution = torch.nn.Conv2d(inputs, 64, 3, padding=1, bias=False)
        return convolution, torch.nn.BatchNorm2d(64), torch.nn.ReLU()

    def train(model, **options):
        torch._dynamo.reset()
        torch.manual_seed(0)
        compiled = torch.compile(model, backend="sluice", options=options)
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
        before = replays()
        for _ in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(torch.randn(96, 8, 56, 56, device="cuda")).float().square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return [losses, model.state_dict()], replays() - before

    layers = [*block(8), *block(64), torch.nn.MaxPool2d(2), *block(64), *block(64)]
    first = torch.nn.Sequential(*layers).cuda()
    second = copy.deepcopy(first)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        plain, _ = train(first, cuda_graphs=False)
        gc.collect()
        replayed, count = train(second)
    torch.testing.assert_close(replayed, plain, atol=0, rtol=0)
    assert count >= 12
