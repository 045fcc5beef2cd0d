"""A seeded slice of the sweep in opinfo.py."""

import random

import pytest
import torch

pytest.importorskip("expecttest", reason="PyTorch's samples need it")

from tests.torch.eager import INTERPRET
from tests.torch.opinfo import OPS, check

pytestmark = pytest.mark.filterwarnings("ignore")

LOWERED = """
    add argmax cat constant_pad_nd cumsum div.floor_rounding gather index_add log_softmax pow
    scatter_reduce.amax var_mean nn.functional.avg_pool2d nn.functional.conv_transpose2d
    nn.functional.cross_entropy nn.functional.group_norm nn.functional.max_pool2d
""".split()
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64]


@pytest.mark.parametrize("name", LOWERED)
def test_is_fully_lowered(device, name):
    assert check(OPS[name], device, torch.float32, 3, INTERPRET) == "lowered"


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(OPS), 20))
def test_gives_no_wrong_result(device, name):
    supported = [dtype for dtype in DTYPES if dtype in OPS[name].supported_dtypes(device)]
    if not supported:
        pytest.skip("PyTorch lacks the op here")
    check(OPS[name], device, random.Random(name).choice(supported), 2, INTERPRET)


@pytest.mark.parametrize("name", ["batch_norm", "cross_entropy", "layer_norm", "max_pool2d"])
def test_gradients_are_fully_lowered(device, name):
    op = OPS[f"nn.functional.{name}"]
    assert check(op, device, torch.float32, 3, INTERPRET, backward=True) == "lowered"
