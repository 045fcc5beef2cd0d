"""Kinds of fault that other compilers have had."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.torch.eager import assert_as_accurate, assert_matches_eager, compiled


def test_a_write_that_overlaps_a_read(device):
    def shuffle(a, b, c):
        a.copy_(a.flip(0))
        b[1:] = b[:-1].clone()
        c.add_(c.t().clone())

    a = torch.arange(1e6, device=device)
    assert_matches_eager(shuffle, a, a.clone(), a.view(1000, 1000).clone())


def test_mutations_keep_their_order(device):
    def swap(source, destination):
        old = destination + 0
        destination.copy_(source)
        source.add_(1)
        return old, source, destination[2:]

    assert_matches_eager(swap, *torch.randn(2, 100, device=device))


def test_mutated_inputs_that_alias(device):
    def bump(a, b):
        a.mul_(2)
        return a + b

    results = []
    for function in (bump, compiled(bump)):
        base = torch.arange(6.0, device=device)
        results.append([function(base[1:5], base[2:]), base])
    torch.testing.assert_close(*results)


def test_outputs_own_their_storage_and_views_do_not(device):
    def outputs(x):
        y = x + 1
        return x / 1.0, x.clone(), x + 1, y, y.t(), y[1:, ::2], y[:1].expand(3, 4), x.view(-1), x

    assert_matches_eager(outputs, torch.randn(3, 4, device=device))


def test_strides_follow_the_inputs(device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    assert_matches_eager(lambda x: (x.relu(), x.contiguous(), x.transpose(0, 3) * 2), x)


def test_narrow_integers_wrap_at_each_step(device):
    def total(x):
        y = -x.abs()
        return torch.cat([y, y]).sum()

    assert compiled(total)(torch.tensor([200, 200], dtype=torch.uint8, device=device)) == 224


def test_division_rounds_as_pytorch_does(device):
    def divide(a, b, m, n):
        return a // b, a % b, m // n, m % n, torch.div(m, n, rounding_mode="trunc")

    a = torch.tensor([1.0, -1.0, 5.0, 0.0, -0.0], device=device)
    b = torch.tensor([0.1, math.inf, 0.0, -3.0, 2.0], device=device)
    m = torch.tensor([7, -7, -(2**31)], dtype=torch.int32, device=device)
    n = torch.tensor([-2, 2, -1], dtype=torch.int32, device=device)
    quotient, remainder, *whole = compiled(divide)(a, b, m, n)
    torch.testing.assert_close([quotient, remainder], [a // b, a % b], equal_nan=True)
    assert quotient[0] == 9 and torch.equal(quotient.signbit(), (a // b).signbit())
    assert [x.tolist() for x in whole] == [[-4, -4, -(2**31)], [-1, 1, 0], [-3, -3, -(2**31)]]


def test_nan_infinity_and_signed_zero(device):
    def extremes(x, y, zero):
        ordered = x.argmax(), x.argmin(), x.max(), x.relu(), x.clamp(0, 1), x * 0
        return ordered, (y * 1e30).softmax(-1), 1 / (zero + 0), 1 / -zero, 1 / zero.abs()

    x = torch.tensor([math.nan, 4.6, -math.inf], device=device)
    zero = torch.tensor([0.0, -0.0], device=device)
    assert_matches_eager(extremes, x, torch.randn(4, 9, device=device), zero)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_clamps_give_a_zero_the_sign_that_eager_does(device, dtype):
    def clamps(zero):
        return [1 / x for x in (zero.relu(), zero.clamp(0, 1), zero.clamp_max(0), F.relu6(zero))]

    assert_matches_eager(clamps, torch.tensor([0.0, -0.0] * 40, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scalar_beside_halves_is_rounded_where_eager_rounds_it(device, dtype):
    def mix(x, *scalars):
        return [(x + s, x - s, s - x, x * s, s * x, x > s) for s in (0.3, *scalars)]

    x = torch.cat([torch.tensor([0.3]), torch.randn(999)]).to(device, dtype)
    on_host = torch.tensor(0.3, dtype=torch.float64)
    assert_matches_eager(mix, x, on_host, on_host.to(device, torch.float32), rtol=0, atol=0)


def test_empty_and_scalar_tensors(device):
    def reduce(empty, scalar):
        folded = empty.argmin(1), empty.sum(0), empty.mean(0), empty.prod(), empty.t() @ empty
        return folded, scalar.mean(0), scalar.softmax(0), scalar.argmax(), empty + scalar

    assert_matches_eager(reduce, torch.ones(0, 3, device=device), torch.tensor(2.5, device=device))


def test_long_reductions_stay_accurate(device):
    def normalize(x):
        return F.layer_norm(x, x.shape)

    x = torch.randn(10**7, device=device) + 1000
    assert_as_accurate(compiled(normalize)(x), normalize(x), normalize(x.double()))


@pytest.mark.parametrize(
    "norm", [torch.nn.BatchNorm1d(8), torch.nn.GroupNorm(2, 8), torch.nn.LayerNorm(64)], ids=str
)
def test_a_norm_of_halves_saves_float32_statistics_as_eager_does(norm):
    def gradient(run, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(run(x), x, x.detach() - 100)

    x = (torch.randn(4, 8, 64) * 2 + 100).bfloat16()
    exact = gradient(norm, x.float())
    assert_as_accurate(gradient(compiled(norm), x), gradient(norm, x), exact)


@pytest.mark.parametrize(
    "settings",
    [
        (3, 1, 1, False, False),
        (3, 2, 1, True, True),
        (4, 3, 2, True, False),
        (7, 1, 3, False, True),
    ],
)
def test_the_gradient_of_a_padded_average_pool_between_convolutions(device, settings):
    def layers(x, first, second):
        return F.conv2d(F.avg_pool2d(F.conv2d(x, first), *settings) * 2, second).square().sum()

    shapes = (2, 3, 10, 12), (4, 3, 1, 1), (5, 4, 1, 1)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    actual, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled(layers), layers))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_casts_round(device):
    def round_trips(x):
        return x.half().float(), x.bfloat16().float(), x.int().float(), x.half() * 1e-3

    assert_matches_eager(round_trips, torch.randn(99, device=device) * 1000, rtol=0, atol=0)


def test_scalars_convert_as_in_eager(device):
    def mix(x, half):
        huge = 10**19  # It fits in a uint64, but not in an int64.
        return x * huge, x < huge, x.clamp(max=huge), half % 0.07, half.fmod(0.07)

    x = torch.tensor([0.3, -2, 6e4], device=device)
    assert_matches_eager(mix, x, x.half())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    twos = torch.tensor([2.0**n for n in range(-60, 60)], dtype=dtype)
    tens = torch.tensor([10.0**n for n in range(11)], dtype=dtype)
    assert_matches_eager(lambda a, b: (a.log2(), b.log10()), twos, tens, rtol=0, atol=0)


def test_a_fused_index_past_32_bits(device):
    def corner(a, b):
        return (a[:, None] + b).view(-1)[2**32 + 5 :: 2**20]

    a, b = torch.randn(2, 70_000, device=device)
    at = torch.arange(2**32 + 5, 70_000**2, 2**20, device=device)
    actual = compiled(lambda a, b: corner(a, b) * 2)(a, b)
    torch.testing.assert_close(actual, (a[at // 70_000] + b[at % 70_000]) * 2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 8, dtype=torch.int8, device="cuda")
    x[-3] = 5
    bumped, position = compiled(lambda x: (x + 1, x.argmax()))(x)
    assert bumped[-4:].tolist() == [1, 6, 1, 1] and position == 2**31 + 5


def test_replay_is_invisible(device):
    def step(x):
        return (x @ x).sin() + 1

    fast = compiled(step)
    inputs = [torch.randn(8, 8, device=device) for _ in range(5)]
    kept = [fast(fast(x)) for x in inputs]
    torch.testing.assert_close(kept, [step(step(x)) for x in inputs], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bad", [5, -1])
def test_an_index_out_of_range_is_an_error(bad):
    with pytest.raises((IndexError, RuntimeError), match="range"):
        compiled(F.embedding)(torch.tensor([1, bad]), torch.randn(5, 2))
