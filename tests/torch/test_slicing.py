"""Library calls give in slices what they give whole."""

import pytest
import torch
import torch.nn.functional as F

from sluice import aten_library, slicing

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def same_cuts_on_any_device(monkeypatch):
    monkeypatch.setattr(slicing, "_sm_count", lambda: 132)


def launches_of(op, run):
    """The result of `run`, and how often it called `op`."""

    class Counter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is op
            return function(*args, **(kwargs or {}))

    with Counter() as counter:
        return run(), counter.count


@pytest.mark.parametrize(("seconds", "slices"), [(0, 1), (1, 1), (3.5e-10, 3), (1e-12, 6)])
def test_attention_and_its_gradient(device, seconds, slices):
    q, k, v = (
        torch.randn(3, 16, heads, 8, device=device).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2)
    )
    arguments = (q, k, v, torch.randn(3, 1, 16, 16, device=device))
    attend = F.scaled_dot_product_attention
    expected = attend(*arguments, enable_gqa=True)
    actual, count = launches_of(
        attend, lambda: slicing.attention(seconds, *arguments, enable_gqa=True)
    )
    assert (count, actual.stride()) == (slices, expected.stride())
    gradients = [torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (actual, expected)]
    torch.testing.assert_close([actual, gradients[0]], [expected, gradients[1]])


@pytest.mark.parametrize("wanted", [[True, True, True], [False, True, False]])
def test_the_gradients_of_a_convolution(device, wanted):
    shapes = (5, 4, 7, 7), (5, 3, 9, 9), (4, 3, 3, 3)
    tensors = [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]
    arguments = (*tensors, [4], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, wanted)
    op = aten.convolution_backward.default
    actual, count = launches_of(op, lambda: slicing.convolution_backward(1.7e-8, *arguments))
    assert count == 3
    for own, whole, is_wanted in zip(actual, op(*arguments), wanted, strict=True):
        assert torch.allclose(own, whole) if is_wanted else own is None


@pytest.mark.parametrize("has_out", [False, True])
def test_a_convolution(device, has_out):
    x, weight, out = (
        torch.randn(shape, device=device, dtype=torch.float64)
        for shape in ((5, 3, 9, 9), (4, 3, 3, 3), (5, 4, 7, 7))
    )
    specs = [aten_library.Spec(tuple(t.shape), t.stride(), t.dtype) for t in (x, weight, out)]
    window = {"strides": [1, 1], "dilations": [1, 1], "pad_before": [0, 0], "pad_after": [0, 0]}
    routine = aten_library.ROUTINES["conv"](
        specs[:2], specs[2], **window, groups=1, slice_seconds=1.7e-8, has_out=has_out
    )
    given, count = launches_of(torch.convolution, lambda: routine([x, weight, out][: 2 + has_out]))
    assert count == 3
    torch.testing.assert_close(out if has_out else given[0], F.conv2d(x, weight))


def test_nothing_is_cut_when_results_must_repeat():
    def cuts():
        shapes = (64, 64, 56, 56), (64, 64, 3, 3), (64, 64, 56, 56)
        images = slicing.images_per_slice(*shapes, torch.float16, 1e-6)
        return images < 64, slicing.pieces_of_depth(4096, 512, 50000, 1e-4) > 1

    assert cuts() == (True, True)
    torch.use_deterministic_algorithms(True)
    try:
        assert cuts() == (False, False)
    finally:
        torch.use_deterministic_algorithms(False)
