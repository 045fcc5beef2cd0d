"""The ways in which a GPU's library calls are reshaped, judged against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sluice
from sluice import slicing
from tests.torch.eager import assert_as_accurate, assert_matches_eager, compiled, in_float64

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def halves(*shapes, dtype=torch.float16):
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def assert_accurate(function, inputs, run=None):
    actual = (run or compiled(function, fullgraph=True))(*inputs)
    assert_as_accurate(actual, function(*inputs), function(*in_float64(inputs)))


def gelu_spelled_out(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3.0))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "activation", [F.relu, partial(F.gelu, approximate="tanh"), gelu_spelled_out]
)
def test_a_matmul_absorbs_its_activation(activation, dtype):
    def layer(x, weight, bias):
        return activation(F.linear(x, weight, bias))

    x, weight, bias = inputs = halves((4, 64, 256), (512, 256), (512,), dtype=dtype)
    weight /= 16
    assert sluice.explain(layer, *inputs).kernels == []
    assert_accurate(layer, inputs)
    x[0, 0, 0], bias[5] = float("nan"), float("inf")
    assert_matches_eager(layer, *inputs, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(("rows", "columns"), [(2048, 8193), (2051, 8198), (4096, 50257)])
def test_logits_with_unaligned_rows_are_written_in_place(rows, columns):
    inputs = halves((rows, 64), (columns, 64))
    assert sluice.explain(F.linear, *inputs).kernels == []
    assert_matches_eager(F.linear, *inputs, atol=0.02, rtol=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_convolutions_store_into_the_plans_memory(layout, dtype):
    def chain(x, first, second, third):
        y = F.conv2d(F.conv2d(x, first, padding=1), second, stride=2)
        return y, F.conv2d(y, third)

    x, *weights = halves((3, 1, 9, 9), (8, 1, 3, 3), (1, 8, 1, 1), (4, 1, 5, 5), dtype=dtype)
    assert_matches_eager(chain, x.to(memory_format=layout), *weights, atol=0.2, rtol=0.01)


def test_a_matmul_cut_along_its_depth():
    def cut(a, b):
        out = a.new_empty(256, 128)
        slicing.matmul_by_depth(5, a, b, out)
        return out

    assert_accurate(torch.mm, halves((256, 20000), (20000, 128), dtype=torch.bfloat16), cut)


@pytest.mark.parametrize(("size", "stride", "padding"), [(7, 2, 3), (16, 16, 0), (3, 2, 1)])
def test_a_convolution_of_three_colours(size, stride, padding):
    def stem(x, weight, bias):
        return F.conv2d(x, weight, bias, stride, padding).relu()

    assert_accurate(stem, halves((4, 3, 65, 96), (32, 3, size, size), (32,)))
