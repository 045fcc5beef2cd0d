import pytest
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND

import sluice
from sluice import Pointwise, Reduction, ops
from sluice.backend.lowerings import USER_LOWERINGS
from tests.torch.eager import assert_matches_eager


@pytest.fixture(autouse=True)
def forget_lowerings():
    yield
    USER_LOWERINGS.clear()


def custom_op(function):
    op = torch.library.custom_op(f"sluice_test::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return getattr(torch.ops.sluice_test, function.__name__)


@custom_op
def shifted_relu(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0.5)


@custom_op
def scaled_dot(a: torch.Tensor, b: torch.Tensor, scale: float) -> torch.Tensor:
    return (a * b * scale).sum(-1)


def lower_shifted_relu(x):
    def inner_fn(idx):
        return ops.maximum(ops.load(x, idx), ops.constant(0.5, x.get_dtype()))

    return Pointwise.create(x.get_device(), x.get_dtype(), inner_fn, x.get_size())


def test_a_lowering_replaces_the_fallback_and_fuses(device):
    def function(x):
        return shifted_relu(x * 2) + 1

    x = torch.randn(5, 7, device=device)
    assert sluice.explain(function, x).fallbacks == ["sluice_test.shifted_relu.default"]
    sluice.register_lowering(shifted_relu)(lower_shifted_relu)
    report = sluice.explain(function, x)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    assert_matches_eager(function, x)


def test_a_reduction_with_broadcasting_promotion_and_symbols(device):
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT

    @sluice.register_lowering(scaled_dot, broadcast=True, type_promotion_kind=kind)
    def lower(a, b, scale):
        def inner_fn(idx, reduction_idx):
            at = [*idx, *reduction_idx]
            return ops.mul(
                ops.mul(ops.load(a, at), ops.load(b, at)), ops.constant(scale, a.get_dtype())
            )

        *kept, last = a.get_size()
        return Reduction.create(
            a.get_device(),
            a.get_dtype(),
            inner_fn,
            kept,
            reduction_ranges=[last],
            reduction_type="sum",
        )

    def function(a, b):
        return scaled_dot(a, b, 0.5)

    for length in (6, 9, 40):
        assert_matches_eager(
            function, torch.randn(3, length, device=device), torch.arange(length, device=device)
        )


@pytest.mark.parametrize("name", ["hardswish", "selu"], ids=["decomposed", "composite"])
def test_a_lowering_comes_ahead_of_decompositions(name):
    op, x = getattr(torch.ops.aten, name), torch.randn(9)
    sluice.register_lowering(op.default)(lower_shifted_relu)
    assert torch.equal(torch.compile(lambda x: op(x), backend="sluice")(x), x.clamp(min=0.5))


def test_refuses_what_is_not_an_op():
    with pytest.raises(sluice.InputError, match="wants an op"):
        sluice.register_lowering(torch.relu)
